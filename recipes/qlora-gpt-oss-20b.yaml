# gpt-oss 20B with QLoRA on one GPU. Its MXFP4 experts are decoded into NF4 as they load.
#
# llmft plan --world-size 1 --memory 24 predicts: fits, from 15 GiB a GPU; checkpoints of 91.1 MiB.

model:
  pretrained_model_name_or_path: openai/gpt-oss-20b
  quantization: nf4
  lora:
    experts: false   # true adapts them too
train_loader:
  dataset:
    path: train.jsonl   # {"messages": [...]} rows, or prompts and responses
max_seq_len: 4096

max_duration: 2ep
global_train_batch_size: 32
optimizer: {lr: 3.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 0.03dur, alpha_f: 0.1}
activation_checkpointing: auto
