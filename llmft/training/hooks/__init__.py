"""All that happens around a step, one hook to a file. `builder/hooks.py` puts them in order."""
