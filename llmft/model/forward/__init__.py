"""Runs a model on a microbatch: packed attention, the head in chunks, experts, and where the kernels go in."""
