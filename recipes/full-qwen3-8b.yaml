# Qwen3 8B, all weights, with FSDP.
#
# llmft plan --world-size 8 --memory 40 predicts: fits, from 23 GiB a GPU; checkpoints of 91.5 GiB.

model:
  pretrained_model_name_or_path: Qwen/Qwen3-8B
train_loader:
  dataset:
    path: train.jsonl   # {"messages": [...]} rows, or prompts and responses
max_seq_len: 4096

max_duration: 2ep
global_train_batch_size: 64
optimizer: {lr: 1.0e-5}
scheduler: {name: cosine_with_warmup, t_warmup: 0.03dur, alpha_f: 0.1}

fsdp_config: {}         # weights, gradients and AdamW take 16 bytes a parameter, split over the GPUs
activation_checkpointing: auto
save_num_checkpoints_to_keep: 1   # each takes 12 bytes a parameter
