# SmolLM2 135M learns to turn reminders into JSON, on a CPU. Start here: it comes with its data.
#
# The 128 rows of quickstart.jsonl are synthetic: model-written phrases, combined at random. Each has a task of its
# own, so a held-out row cannot be answered from memory.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

train_loader:
  dataset:
    path: recipes/quickstart.jsonl
    eval_fraction: 0.25

eval_metrics: [llmft.metrics:json_fields]

max_duration: 16ba
global_train_batch_size: 4
optimizer: {lr: 1.5e-3}
scheduler: {name: cosine_with_warmup, t_warmup: 2ba, alpha_f: 0.1}
kernels: portable   # compiling the fast ones would take longer than they save in so short a run
