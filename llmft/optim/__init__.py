"""Optimizers, schedules and loss scaling, all on plain local tensors."""
