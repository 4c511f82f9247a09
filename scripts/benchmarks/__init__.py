"""The parts of `scripts/benchmark.py`.

`workloads` says what is trained and by whom, `trainers` runs llmft or TRL on it, and `comparison` prints the table.
torch and the libraries built on it are imported inside functions, so that `--help` answers at once and a trainer's
peak memory includes only what that trainer imports.
"""
