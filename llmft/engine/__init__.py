"""The model as it is laid out over the ranks. It scores examples, finds gradients and samples answers."""

from llmft.engine.engine import Engine, Gradients, Loss

__all__ = ["Engine", "Gradients", "Loss"]
