# Qwen3.5 9B's language model with LoRA on chats. Install flash-linear-attention and causal-conv1d for speed.
#
# llmft plan --world-size 1 --memory 40 predicts: fits, from 21 GiB a GPU; checkpoints of 495.3 MiB.

model:
  pretrained_model_name_or_path: Qwen/Qwen3.5-9B
  lora: {}
train_loader:
  dataset:
    path: train.jsonl   # {"messages": [...]} rows, or prompts and responses
max_seq_len: 4096

max_duration: 2ep
global_train_batch_size: 32
device_train_microbatch_size: 1
optimizer: {lr: 3.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 0.03dur, alpha_f: 0.1}
activation_checkpointing: auto
