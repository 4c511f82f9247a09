"""Runs the model as it is laid out over the ranks, to score examples, compute gradients and sample answers."""

from llmft.engine.engine import Engine, Gradients, Loss

__all__ = ["Engine", "Gradients", "Loss"]
