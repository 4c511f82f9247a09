"""`llmft plan`: estimates a run's memory and traffic from the model's config alone.

`trace.py` runs one microbatch on fake tensors, and `replay.py` works out a whole step from that. `estimate.py` drives
both. If the run does not fit, `alternatives.py` looks for changes that would.
"""
