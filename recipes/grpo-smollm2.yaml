# SmolLM2 135M learns to end its answers with the right number, by GRPO. Each row has a `question` and an `answer`.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

objective:
  name: grpo
  rewards: [llmft.rewards:final_number]   # or your own module:function
  samples_per_prompt: 8
  max_new_tokens: 256

train_loader:
  dataset:
    path: train.jsonl
    columns: {prompt: question}
    eval_fraction: 0.05

max_duration: 200ba
global_train_batch_size: 4         # prompts, so 32 samples a step
optimizer: {lr: 1.0e-4}

eval_first: true
eval_interval: 0.25dur
save_interval: 50ba
save_num_checkpoints_to_keep: 2
autoresume: true
