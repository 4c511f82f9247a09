model:
  pretrained_model_name_or_path: base
train_loader:
  dataset: {path: train.jsonl, chat: true}
max_seq_len: 64
max_duration: 6ba
global_train_batch_size: 3
optimizer: {name: adamw, lr: 0.01, eps: 0.001}
precision: fp32
save_interval: 2ba
save_num_checkpoints_to_keep: -1
autoresume: true
save_folder: full
