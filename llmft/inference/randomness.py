"""`--temperature`, `--top-p` and `--seed`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from llmft.engine.sampling import draw
from llmft.model.loading.initial_values import seed_of


@dataclass(frozen=True)
class Randomness:
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0

    def chooser(self, numbers: Sequence[int]) -> Callable[[Tensor, Tensor], Tensor] | None:
        """A logits processor that leaves one token in each row, drawn by the seed and that row's number alone.

        transformers' own sampling has one generator for a batch, so a row's answer would depend on its neighbours.
        """
        if not self.temperature:
            return None
        generators = [np.random.PCG64(seed_of(self.seed, number)) for number in numbers]

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            scaled = logits.float().log_softmax(-1) / self.temperature
            if self.top_p < 1:
                scaled = TopPLogitsWarper(self.top_p)(ids, scaled)
            return torch.full_like(logits, -math.inf).scatter(1, draw(scaled, generators)[:, None], 0.0)

        return choose


GREEDY = Randomness()
