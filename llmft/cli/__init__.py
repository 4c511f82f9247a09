"""Parses arguments, launches and prints. `--help` and recipe errors never import torch."""
