"""All that happens around a step, one hook to a file. `builder/tasks.py` puts them in order."""
