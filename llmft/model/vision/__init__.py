"""Runs a model's image tower, keeps its features, and gives them to the language model with their positions."""
