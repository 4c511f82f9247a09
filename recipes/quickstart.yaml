# SmolLM2 135M learns to turn reminders into JSON, on a CPU. scripts/quickstart runs this from a checkout.
#
# The 320 rows of quickstart.jsonl are synthetic: model-written phrases, combined at random.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    args: {r: 16, lora_alpha: 32, target_modules: all-linear}

train_loader:
  dataset:
    path: recipes/quickstart.jsonl
    chat: true
    eval_fraction: 0.1

max_duration: 2ep
global_train_batch_size: 8
optimizer: {lr: 1.0e-3}
scheduler: {name: cosine_with_warmup, t_warmup: 3ba, alpha_f: 0.1}
algorithms:
  gradient_clipping: {clipping_threshold: 1.0}
eval_first: true
