"""Turns conversations, completions and documents into token ids and their targets."""
