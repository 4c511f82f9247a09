"""`llmft verify` and `llmft doctor`: both train a tiny random model, and compare the result with a plain loop's."""
