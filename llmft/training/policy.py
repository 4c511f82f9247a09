"""The policy, which is the model being trained, and its reference, which is the same model at step 0.

Objectives compare the two in one of two ways, and neither needs a second model under any layout:

- Examples that are known in advance, as in DPO, get their reference scores once, before training. The scores are saved
  with the run, so later epochs make no reference passes. See `find_unscored` and `fill_in_reference`.
- For new sequences, as in KTO and GRPO, `Policy.score_at_start` swaps in a copy of the trainable weights of step 0.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmft.data.store.example_source import ExampleSource
from llmft.distributed.device import synchronize
from llmft.engine import Engine
from llmft.errors import CheckpointError
from llmft.io import console
from llmft.model.forward.heads import Head
from llmft.types.examples import Example
from llmft.types.scores import Scores

_EXAMPLES_RESCORED = 4

Unscored = dict[ExampleSource, NDArray[np.int64]]
"""The indices of the examples that have no reference score yet, by data set."""


@dataclass(frozen=True)
class Policy:
    """Scores examples for an objective, with the current weights or with those of step 0."""

    engine: Engine
    most_tokens: int
    start_weights: dict[str, Tensor]
    """This rank's shards of the trainable weights of step 0, if the objective uses them. Frozen ones need no copy."""
    head: Head

    def score(self, examples: Sequence[Example]) -> Scores:
        return self.engine.score(examples, self.head)

    def score_at_start(self, examples: Sequence[Example]) -> Scores:
        return self.score_with(self.start_weights, examples)

    def score_with(self, weights: dict[str, Tensor], examples: Sequence[Example]) -> Scores:
        """Scores with other values of this rank's shards of the trainable weights."""
        self._swap_weights(weights)
        try:
            return self.engine.score(examples, self.head)
        finally:
            self._swap_weights(weights)

    def keep_as_start(self) -> None:
        weights = self.engine.parameters.weights
        for name, kept in self.start_weights.items():
            kept.copy_(weights[name])

    def _swap_weights(self, others: dict[str, Tensor]) -> None:
        """This is safe between passes, when FSDP holds no gathered copy of a trainable weight that could go stale."""
        synchronize(self.engine.topology.device)  # FSDP may still be reading the weights on a stream of its own
        with self.engine.changing_weights():
            for name, weight in self.engine.parameters.weights.items():
                current = weight.clone()
                weight.copy_(others[name])
                others[name].copy_(current)


def find_unscored(train: ExampleSource, evals: Iterable[ExampleSource], steps: Iterable[NDArray[np.int64]]) -> Unscored:
    """Returns the examples of these training steps, and of the eval sets, that still need a reference score."""
    if train.reference is None:
        return {}
    is_used = {train: np.zeros(len(train), bool)}
    is_used |= {source: np.ones(len(source), bool) for source in evals}
    for indices in steps:
        is_used[train][indices] = True
    unscored = {source: np.flatnonzero(used & ~_is_scored(source)) for source, used in is_used.items()}
    return {source: indices for source, indices in unscored.items() if len(indices)}


def fill_in_reference(engine: Engine, train: ExampleSource, unscored: Unscored) -> None:
    """Computes the missing reference scores. The engine must hold the weights of step 0. Collective."""
    noun = "pairs" if len(train.data[0]) == 2 else "examples"
    console.say(f"Scoring {sum(map(len, unscored.values())):,} {noun} with the reference model")
    # A resumed run that needs more scores must get them from the weights that gave it the earlier ones.
    # Scoring a few known examples again shows whether these are those weights.
    known = np.flatnonzero(_is_scored(train))[:_EXAMPLES_RESCORED]
    tolerance = 1e-3 if engine.placement.dtype == torch.float32 else 2e-2
    if len(known) and not torch.allclose(_score(engine, train, known), _reference(train)[known], tolerance):
        raise CheckpointError(
            f"this run needs reference scores for more {noun}, but the recipe no longer gives the weights that it "
            "started from. Continue it in its own folder with autoresume: true, and with the first run's "
            "load_path or model.pretrained_lora_id_or_path; or keep its max_duration and eval set."
        )
    for source, indices in unscored.items():
        for part in source.in_parts(indices):
            _reference(source)[part] = _score(engine, source, part)


def _score(engine: Engine, source: ExampleSource, indices: NDArray[np.int64]) -> Tensor:
    return engine.score(source.take(indices)).sequence_log_probs.float().cpu()


def _reference(source: ExampleSource) -> Tensor:
    assert source.reference is not None
    return source.reference


def _is_scored(source: ExampleSource) -> NDArray[np.bool_]:
    return ~_reference(source)[:, 0].isnan().numpy()
