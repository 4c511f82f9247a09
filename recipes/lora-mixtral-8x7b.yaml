# Mixtral 8x7B with LoRA, and tensor and sequence parallelism over 4 GPUs.
#
# llmft plan --world-size 4 --memory 40 predicts: fits, from 23 GiB a GPU; checkpoints of 156.0 MiB.

model:
  pretrained_model_name_or_path: mistralai/Mixtral-8x7B-v0.1
  lora:
    args:
      target_modules: [q_proj, k_proj, v_proj, o_proj]   # add w1, w2, w3 to adapt the experts
train_loader:
  dataset:
    path: train.jsonl   # {"prompt": ..., "response": ...} rows
max_seq_len: 4096

max_duration: 1ep
global_train_batch_size: 16
optimizer: {lr: 3.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 0.03dur, alpha_f: 0.1}

tp_config:
  tensor_parallel_degree: 4   # splits the heads and every expert
  sequence_parallel: true     # and the tokens between the layers
fsdp_config: {}               # on 8 or more GPUs, also shards across the groups of 4
activation_checkpointing: auto
