"""Starts the ranks, and gives a job one outcome however its ranks end."""
