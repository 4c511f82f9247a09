# SmolLM2 135M learns from thumbs up and down, by KTO. Each row has a prompt, a completion, and a true or false label.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

objective:
  name: kto
  beta: 0.1

train_loader:
  dataset: {path: labelled.jsonl, eval_fraction: 0.05}

max_duration: 1ep
global_train_batch_size: 32        # the baseline is a mean over the step, so keep that large
optimizer: {lr: 5.0e-5}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.1dur}

eval_interval: 0.25dur
save_num_checkpoints_to_keep: 2
autoresume: true
