"""The hooks, which do everything that happens around a step. `builder/tasks.py` puts them in order."""
