# SmolLM2 135M learns the predictions of SmolLM2 360M on your data's answers.
#
# With objective.on_policy=true it learns on its own samples instead, and the rows need only a prompt.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

objective:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct

train_loader:
  dataset: {path: train.jsonl, eval_fraction: 0.05}

max_duration: 1ep
global_train_batch_size: 16
optimizer: {lr: 5.0e-4}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.05dur}

eval_first: true
eval_interval: 0.25dur
save_num_checkpoints_to_keep: 2
autoresume: true
