# Llama 2 7B with LoRA, sharded with FSDP. Every section is explained.
#
#   llmft data  lora-llama2-7b.yaml    # check what the model will see
#   llmft train lora-llama2-7b.yaml    # on every visible GPU
#
# llmft plan --world-size 4 --memory 24 predicts: fits, from 6 GiB a GPU; checkpoints of 457.5 MiB.

max_seq_len: 2048                  # leave out to cut nothing; no answer is ever cut short

model:
  # Gated: accept its terms on the Hub, then run `hf auth login`.
  pretrained_model_name_or_path: meta-llama/Llama-2-7b-hf
  # quantization: nf4              # a 4-bit base (QLoRA), if memory is short
  lora:                            # leave out for a full fine-tune
    args:                          # the arguments of peft.LoraConfig
      lora_dropout: 0.05           # by default: r 16, lora_alpha 32, and all linear layers

train_loader:
  dataset:
    path: train.jsonl              # one {"prompt": ..., "response": ...} a line
    eval_fraction: 0.05            # held out; or add an eval_loader with its own file

max_duration: 2ep
global_train_batch_size: 64        # examples in a step, over all GPUs
device_train_microbatch_size: auto # as large as fits; it never changes the result
precision: amp_bf16
activation_checkpointing: auto     # recompute only as many blocks as memory demands

optimizer:
  lr: 3.0e-4                       # for AdamW, with gradients clipped at 1.0
scheduler:
  name: cosine_with_warmup
  t_warmup: 0.03dur
  alpha_f: 0.1

# For DDP, delete this section or pass fsdp_config=null. Each GPU then holds the whole base, and the result is the same.
fsdp_config:
  sharding_strategy: FULL_SHARD
  keep_base_gathered: auto         # where the frozen base clearly fits, gather it only once

eval_interval: 1ep
save_folder: runs/{run_name}       # or s3://bucket/{run_name}
save_interval: 500ba
save_num_checkpoints_to_keep: 2
autoresume: true                   # the same command continues after an interruption

callbacks:
  speed_monitor: {window_size: 10}
  memory_monitor: {}
# loggers:
#   wandb: {project: llmft}
