model:
  pretrained_model_name_or_path: base
  lora: {}
train_loader:
  dataset: {path: train.jsonl, eval_fraction: 0.2}
max_duration: 4ba
save_interval: 2ba
save_folder: 072a212-lora
autoresume: true
