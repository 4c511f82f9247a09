# SmolLM2 135M learns the chosen answers and avoids the rejected ones in one run, by ORPO.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

objective:
  name: orpo                       # simpo takes the same rows, and so does dpo, also with loss_type: ipo
  beta: 0.1

train_loader:
  dataset: {path: pairs.jsonl, eval_fraction: 0.05}

max_duration: 1ep
global_train_batch_size: 16
optimizer: {lr: 1.0e-4}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.1dur}

eval_interval: 0.25dur
save_num_checkpoints_to_keep: 2
autoresume: true
