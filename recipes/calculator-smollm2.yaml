# SmolLM2 135M learns how to call a calculator, by SFT. agent-smollm2 goes on from it.
#
# First write the data with: python recipes/calculator/make_data.py

model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {}

tokenizer:
  chat_template: chatml-tools   # the model's own has no tools

train_loader:
  dataset: {path: calculator-calls.jsonl}

max_duration: 24ba
global_train_batch_size: 8
optimizer: {lr: 1.0e-3}
