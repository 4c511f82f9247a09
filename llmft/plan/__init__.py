"""What a run will need, from the model's config alone: one pass is traced, and a step is replayed in arithmetic."""
