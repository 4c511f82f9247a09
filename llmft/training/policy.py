"""The model that a task trains, as its objective may use it: with today's weights, or with those of step 0.

Scores the examples with the weights of step 0, for an objective that compares the policy with them.

That happens once, before training, and the scores are saved with the run. So there is no second model under any layout,
and later epochs make no reference passes.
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


@dataclass(frozen=True)
class Policy:
    engine: Engine
    most_tokens: int
    start_weights: dict[str, Tensor]
    """This rank's parts of the trainable weights of step 0, if the objective uses them. The frozen ones are shared."""
    head: Head

    def score(self, examples: Sequence[Example]) -> Scores:
        return self.engine.score(examples, self.head)

    def score_at_start(self, examples: Sequence[Example]) -> Scores:
        self._swap_weights()
        try:
            return self.engine.score(examples, self.head)
        finally:
            self._swap_weights()

    def keep_as_start(self) -> None:
        weights = self.engine.parameters.weights
        for name, kept in self.start_weights.items():
            kept.copy_(weights[name])

    def _swap_weights(self) -> None:
        """Between passes, FSDP holds no gathered copy of a trainable weight that this could leave stale."""
        synchronize(self.engine.topology.device)  # FSDP may still be reading the weights on a stream of its own
        with self.engine.changing_weights():
            for name, weight in self.engine.parameters.weights.items():
                current = weight.clone()
                weight.copy_(self.start_weights[name])
                self.start_weights[name].copy_(current)


Unscored = dict[ExampleSource, NDArray[np.int64]]
_EXAMPLES_RESCORED = 4


def find_unscored(train: ExampleSource, evals: Iterable[ExampleSource], steps: Iterable[NDArray[np.int64]]) -> Unscored:
    """The examples, of these steps and of evaluation, that still need a reference score."""
    if train.reference is None:
        return {}
    is_used = {train: np.zeros(len(train), bool)} | {held: np.ones(len(held), bool) for held in evals}
    for indices in steps:
        is_used[train][indices] = True
    unscored = {source: np.flatnonzero(used & ~_is_scored(source)) for source, used in is_used.items()}
    return {source: indices for source, indices in unscored.items() if len(indices)}


def fill_in(engine: Engine, train: ExampleSource, unscored: Unscored) -> None:
    """The engine must hold the weights of step 0. Collective."""
    noun = "pairs" if len(train.data[0]) == 2 else "examples"
    console.say(f"Scoring {sum(map(len, unscored.values())):,} {noun} with the reference model")
    # A resumed run that needs more scores must get them from the weights that gave it the earlier ones.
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
