model:
  pretrained_model_name_or_path: base
  lora:
    args: {r: 2, lora_alpha: 4, target_modules: [q_proj, down_proj]}
train_loader:
  dataset: {path: train.jsonl, chat: true}
eval_loader:
  dataset: {path: train.jsonl, chat: true}
eval_interval: 1ba
callbacks:
  early_stopper: {patience: 3, min_delta: 10}
max_seq_len: 64
max_duration: 6ba
global_train_batch_size: 3
optimizer: {name: adamw, lr: 0.01, eps: 0.001}
precision: fp32
save_interval: 2ba
save_num_checkpoints_to_keep: -1
autoresume: true
save_folder: early-stopping
