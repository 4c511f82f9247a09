"""`llmft eval` and `llmft generate`. Both run the model through stock transformers and PEFT."""
