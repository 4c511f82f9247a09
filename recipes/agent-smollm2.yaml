# SmolLM2 135M learns to solve word problems with a calculator, by GRPO. Train calculator-smollm2 first.

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

load_path: runs/calculator-smollm2   # its weights, and its chat template with tools
load_weights_only: true

objective:
  name: grpo
  rewards: [llmft.rewards:final_number]
  tools: [recipes.calculator.tools:calculate]
  max_turns: 2                       # a call, and the answer
  max_new_tokens: 64
  samples_per_prompt: 4

train_loader:
  dataset: {path: calculator-stories.jsonl}
eval_loader:
  dataset: {path: calculator-stories-test.jsonl}

max_duration: 30ba
global_train_batch_size: 8           # prompts
optimizer: {lr: 2.0e-4}

eval_first: true
eval_interval: 15ba
autoresume: true
