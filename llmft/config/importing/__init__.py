"""Turns the configs of axolotl, LLaMA-Factory and TRL into recipes."""
