model:
  pretrained_model_name_or_path: base
train_loader:
  dataset: {path: train.jsonl}
optimizer: {name: adamw}
eval_loader:
  dataset: {path: held.jsonl}
max_duration: 4ba
save_interval: 2ba
save_folder: 072a212-named
autoresume: true
