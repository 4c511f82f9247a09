"""Writes, finds, checks and reads checkpoints."""
