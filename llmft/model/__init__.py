"""Builds the model on the meta device, fills it, and runs it on a microbatch."""
