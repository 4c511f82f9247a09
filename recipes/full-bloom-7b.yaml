# BLOOM 7B, all weights, with FSDP.
#
# llmft plan --world-size 8 --memory 40 predicts: fits, from 19 GiB a GPU; checkpoints of 79.0 GiB.

model:
  pretrained_model_name_or_path: bigscience/bloom-7b1   # its ALiBi attention runs on padded rows, not packed ones
train_loader:
  dataset:
    path: train.jsonl   # {"prompt": ..., "response": ...} rows
max_seq_len: 2048

max_duration: 2ep
global_train_batch_size: 64
optimizer: {lr: 1.0e-5}
scheduler: {name: cosine_with_warmup, t_warmup: 0.03dur, alpha_f: 0.1}

fsdp_config: {}
activation_checkpointing: auto
save_num_checkpoints_to_keep: 1   # each takes 12 bytes a parameter
