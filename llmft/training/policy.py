"""The model that a task trains, as its objective may use it: with today's weights, or with those of step 0."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from llmft.device import synchronize
from llmft.engine import Engine
from llmft.examples import Example
from llmft.model.forward.heads import Head
from llmft.scores import Scores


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
