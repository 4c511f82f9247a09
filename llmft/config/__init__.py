"""Reads a recipe's YAML and overrides into a validated, frozen `Recipe`. Nothing here imports torch."""
