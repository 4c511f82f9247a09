"""Ranks and devices: who this process is, how ranks agree, and where a model's parts go."""
