# Gemma 4 E2B's language model with LoRA on chats. Its vision and audio towers are not loaded.
#
# llmft plan --world-size 1 --memory 24 predicts: fits, from 11 GiB a GPU; checkpoints of 301.4 MiB.

model:
  pretrained_model_name_or_path: google/gemma-4-E2B-it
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
