"""Ranks and devices: this process's place in the job, how ranks agree, and where a model's parts go."""
