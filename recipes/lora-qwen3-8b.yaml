# Qwen3 8B with LoRA on chats, on one GPU or with DDP on several.
#
# llmft plan --world-size 1 --memory 40 predicts: fits, from 18 GiB a GPU; checkpoints of 499.5 MiB.

model:
  pretrained_model_name_or_path: Qwen/Qwen3-8B
  lora: {}
train_loader:
  dataset:
    path: train.jsonl   # {"messages": [...]} rows, or prompts and responses
max_seq_len: 4096

max_duration: 2ep
global_train_batch_size: 32
optimizer: {lr: 3.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 0.03dur, alpha_f: 0.1}
activation_checkpointing: auto
