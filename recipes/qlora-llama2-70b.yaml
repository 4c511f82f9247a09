# Llama 2 70B with QLoRA and FSDP. Needs the `qlora` extra.
#
# llmft plan --world-size 2 --memory 48 predicts: fits, from 27 GiB a GPU; checkpoints of 2.3 GiB.

model:
  pretrained_model_name_or_path: meta-llama/Llama-2-70b-hf   # gated: run `hf auth login`
  quantization: nf4     # each GPU quantises its own slice as it loads
  lora:
    args: {lora_dropout: 0.05}
train_loader:
  dataset:
    path: train.jsonl   # {"prompt": ..., "response": ...} rows
max_seq_len: 2048

max_duration: 1ep
global_train_batch_size: 16
optimizer: {lr: 3.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 0.03dur, alpha_f: 0.1}

fsdp_config: {}
activation_checkpointing: auto
