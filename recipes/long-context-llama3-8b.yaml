# Llama 3.1 8B with LoRA on documents of up to 131,072 tokens, each split over eight GPUs.
#
# llmft plan --world-size 8 --memory 80 predicts: fits, from 23 GiB a GPU; checkpoints of 480.0 MiB.

model:
  pretrained_model_name_or_path: meta-llama/Llama-3.1-8B
  lora: {}

train_loader:
  dataset:
    path: train.jsonl

max_seq_len: 131072                # all of the model's positions; a longer document is split
max_duration: 1ep
global_train_batch_size: 4
optimizer: {lr: 3.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 0.03dur}

precision: amp_bf16
cp_config: {context_parallel_degree: 8}
fsdp_config: {}                    # shards the weights over the same eight GPUs

save_interval: 50ba
save_num_checkpoints_to_keep: 2
autoresume: true
