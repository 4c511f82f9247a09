# Finds a learning rate and a rank for banking77.yaml: eight settings in one job, in the steps of two and a half runs.
#
# The data is BANKING77 by PolyAI (CC BY 4.0): https://github.com/PolyAI-LDN/task-specific-datasets

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

train_loader:
  dataset:
    path: train.csv
    columns: {prompt: text, response: category}
    system: Name the intent of this bank customer's message.
    eval_fraction: 0.02            # the halvings go by the loss on these rows

sweep:
  grid:
    optimizer.lr: [1.0e-4, 3.0e-4, 1.0e-3, 3.0e-3]
    model.lora.args.r: [8, 32]
  halve_at: [0.125dur, 0.25dur, 0.5dur]

max_duration: 300ba
global_train_batch_size: 16
scheduler: {name: linear_decay_with_warmup, t_warmup: 20ba}

eval_interval: 1dur                # besides at each halving
save_interval: 100ba
save_num_checkpoints_to_keep: 2
autoresume: true
console_log_interval: 25ba
