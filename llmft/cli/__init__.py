"""The command line: parses arguments, launches jobs and prints. `--help` and recipe errors never import torch."""
