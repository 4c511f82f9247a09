"""The laid-out model. It takes examples, and nothing above it sees a microbatch, a packed row or a rank."""

from llmft.engine.engine import Engine, Gradients, Loss

__all__ = ["Engine", "Gradients", "Loss"]
