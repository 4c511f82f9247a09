"""Generates text for reinforcement learning, for samples during training, and for `eval` and `generate`."""

from llmft.engine.sampling.sampler import CacheUse, Sampler, Sizes
from llmft.engine.sampling.samples import Decoding, Generation, KeptCache, Request

__all__ = ["CacheUse", "Decoding", "Generation", "KeptCache", "Request", "Sampler", "Sizes"]
