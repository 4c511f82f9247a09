"""llmft."""
