# Qwen3.5 9B learns to turn scans or screenshots into JSON, with LoRA. Needs the `hybrid` extra to be fast.
#
# The tower is frozen, so each page goes through it once, however many epochs there are.

model:
  pretrained_model_name_or_path: Qwen/Qwen3.5-9B
  lora: {}
  processor_kwargs: {max_pixels: 1638400}   # at most 1,600 tokens a page

train_loader:
  dataset:
    path: train.jsonl   # {"images": ["page.png"], "prompt": ..., "response": "{...}"} rows
    eval_fraction: 0.05

max_duration: 2ep
global_train_batch_size: 16
scheduler: {name: cosine_with_warmup, t_warmup: 0.03dur, alpha_f: 0.1}

fsdp_config: {}
