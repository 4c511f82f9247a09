"""The laid-out model. It takes examples, and nothing above it sees a microbatch, a packed row or a rank."""

from llmft.engine.batches import Batch
from llmft.engine.engine import Engine

__all__ = ["Batch", "Engine"]
