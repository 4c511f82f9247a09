"""The commands `llmft eval`, `generate` and `export-gguf`. They run the model in the engine that trained it."""
