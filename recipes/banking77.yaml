# SmolLM2 135M learns to name a bank customer's intent, from a CSV, on a CPU. TUTORIAL.md walks through it.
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
    eval_fraction: 0.02            # to watch during training; test.csv stays unseen until the end

max_duration: 300ba                # about half of the rows; 1ep takes them all
global_train_batch_size: 16
optimizer: {lr: 1.0e-3}
scheduler: {name: linear_decay_with_warmup, t_warmup: 20ba}

eval_first: true
eval_interval: 0.2dur
save_interval: 100ba
save_num_checkpoints_to_keep: 2
autoresume: true
console_log_interval: 25ba
callbacks:
  generate_callback: {max_new_tokens: 16}
