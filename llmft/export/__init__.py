"""Turns a checkpoint into a Hugging Face or PEFT folder, and pushes it."""
