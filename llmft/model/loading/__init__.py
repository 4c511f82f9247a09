"""Finds a base model, builds it on the meta device, and reads or computes each rank's part of its weights."""
