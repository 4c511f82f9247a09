"""`llmft verify`: the layout of a recipe against a plain loop, on a tiny copy of its model."""
