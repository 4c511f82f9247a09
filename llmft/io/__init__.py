"""Files, the terminal, the Hub and the user's code: all that llmft reads from or writes to the outside."""
