model:
  pretrained_model_name_or_path: base
  lora: {}
train_loader:
  dataset: {path: labelled.jsonl}
objective: {name: kto}
max_duration: 4ba
save_interval: 2ba
save_folder: 2e90dc9-kto
autoresume: true
