"""Turns a checkpoint into a Hugging Face or PEFT folder, and pushes it to the Hub. Start reading at `exporter.py`."""
