"""Builds the tasks of a job from its recipe. `job.py` holds the order in which that is done."""
