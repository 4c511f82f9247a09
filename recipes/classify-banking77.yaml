# SmolLM2 135M becomes a classifier of a bank customer's intent, from a CSV, on a CPU.
#
# The data is BANKING77 by PolyAI (CC BY 4.0): https://github.com/PolyAI-LDN/task-specific-datasets

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

objective: {name: classify}

train_loader:
  dataset: {path: train.csv, columns: {label: category}, eval_fraction: 0.05}

max_duration: 1ep
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.03dur}

eval_interval: 0.2dur
best_by: eval_accuracy
save_best: true
