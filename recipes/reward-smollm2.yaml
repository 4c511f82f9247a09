# SmolLM2 135M becomes a reward model. Each row has a prompt, and a chosen and a rejected answer.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

objective: {name: reward}

train_loader:
  dataset: {path: pairs.jsonl, eval_fraction: 0.05}

max_duration: 1ep                  # a reward model soon overfits in a second one
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.03dur}

eval_interval: 0.25dur
