# DPO on top of the adapter that lora-qwen3-8b.yaml trains.
#
# First: llmft export-hf runs/lora-qwen3-8b sft-adapter --adapter, or name that run below.
#
# llmft plan --world-size 1 --memory 40 predicts: fits, from 18 GiB a GPU; checkpoints of 499.5 MiB.

model:
  pretrained_model_name_or_path: Qwen/Qwen3-8B
  pretrained_lora_id_or_path: sft-adapter   # trained further; as it starts, it is also the reference
objective: {name: dpo, beta: 0.1}
train_loader:
  dataset:
    path: pairs.jsonl   # {"prompt": ..., "chosen": ..., "rejected": ...} rows
max_seq_len: 2048

max_duration: 1ep
global_train_batch_size: 32   # pairs
optimizer: {lr: 5.0e-6}
scheduler: {name: cosine_with_warmup, t_warmup: 0.1dur, alpha_f: 0.1}
activation_checkpointing: auto
