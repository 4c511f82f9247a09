"""`llmft eval` and `llmft generate`. Both load the model through stock transformers and PEFT, as its users will."""
