"""The commands `llmft eval` and `llmft generate`. Both run the model in the engine that trained it."""
