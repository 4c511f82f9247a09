"""Fast kernels, one to a file. Each is used only once it has matched the portable path on the real device and dtype."""

from llmft.model.kernels.selection import FUSED, MIXERS, Kernel, Kernels

__all__ = ["FUSED", "MIXERS", "Kernel", "Kernels"]
