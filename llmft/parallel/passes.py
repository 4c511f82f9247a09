"""Runs a rank's microbatches forward, and in training backward, one after the other."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from llmft import device as devices
from llmft.microbatch import Microbatch, Scores
from llmft.parallel.fsdp import Sharding
from llmft.topology import Topology

LossOf = Callable[[Microbatch, Scores], Tensor]


class Passes:
    def __init__(self, scorer: nn.Module, topology: Topology, dtype: torch.dtype, sharding: Sharding) -> None:
        self.scorer, self.topology, self.dtype, self.sharding = scorer, topology, dtype, sharding

    @property
    def reports(self) -> bool:
        """True on exactly one of the ranks that work on the same microbatches: the one whose scores are counted."""
        is_last_stage = self.topology.index("pipeline") == self.topology.degrees.pipeline - 1
        return is_last_stage and self.topology.index("tensor") == 0

    @property
    def held_bytes_per_token(self) -> int:
        """What stays allocated for each token of the whole step, however the step is cut."""
        return 0

    def train(
        self, microbatches: Sequence[Microbatch], loss_of: LossOf, seeds: Sequence[int], dropout: bool = True
    ) -> None:
        """Add the gradient of the summed losses. Each microbatch's dropout starts from its seed."""
        self._set_training(dropout)
        self._train(microbatches, lambda *scored: loss_of(*scored) / self.topology.degrees.tensor, seeds)

    def infer(self, microbatches: Sequence[Microbatch], consume: Callable[[Microbatch, Scores], object]) -> None:
        self._set_training(False)
        with torch.no_grad():
            self._infer(microbatches, consume)
        self.sharding.after_inference()

    def _train(self, microbatches: Sequence[Microbatch], loss_of: LossOf, seeds: Sequence[int]) -> None:
        for index, microbatch in enumerate(microbatches):
            loss = loss_of(*self._score(microbatch, seeds[index]))
            self.sharding.before_backward(is_last=index == len(microbatches) - 1)
            loss.backward()

    def _infer(self, microbatches: Sequence[Microbatch], consume: Callable[[Microbatch, Scores], object]) -> None:
        for microbatch in microbatches:
            consume(*self._score(microbatch))

    def _score(self, microbatch: Microbatch, seed: int | None = None) -> tuple[Microbatch, Scores]:
        if seed is not None:
            devices.seed(self.topology.device, seed)
        microbatch = microbatch.to(self.topology.device)
        with devices.autocast(self.topology.device, self.dtype):
            return microbatch, Scores(*self.scorer(microbatch))

    def _set_training(self, is_training: bool) -> None:
        if self.scorer.training != is_training:
            self.scorer.train(is_training)
