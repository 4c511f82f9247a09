"""What is minimised. An objective turns a microbatch's log-probabilities into sums; the step divides them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llmft.data.stream import Batch
from llmft.microbatch import Microbatch, Scores

TRAIN = "train"
Needed = dict[str, NDArray[np.int64]]


class Objective(ABC):
    train_metrics: tuple[str, ...]
    """The keys of `sums`, `loss` first."""
    eval_metrics: tuple[str, ...]
    uses_dropout = True

    def __init__(self) -> None:
        self.state: dict[str, Tensor] = {}
        """Saved with each checkpoint, and the same on every rank."""

    @abstractmethod
    def weight(self, batch: Batch) -> int:
        """What the sums over a step are divided by."""

    @abstractmethod
    def sums(self, microbatch: Microbatch, scores: Scores, data: str) -> dict[str, Tensor]:
        """`data` is `TRAIN` or an eval set's fingerprint. With no examples, the loss is a zero that has a graph."""

    def unprepared(self, steps: Iterable[NDArray[np.int64]]) -> Needed:
        """The examples, of these steps and of evaluation, that `prepare` must still see."""
        return {}

    def prepare(self, needed: Needed) -> None:  # noqa: B027
        """Called with the weights of step 0. Collective."""


class Sft(Objective):
    """Cross-entropy on the target tokens."""

    train_metrics = ("loss",)
    eval_metrics = ("loss", "token_accuracy")

    def __init__(self, balance_weight: float = 0.0) -> None:
        super().__init__()
        self._balance_weight = balance_weight

    def weight(self, batch: Batch) -> int:
        return batch.target_tokens

    def sums(self, microbatch: Microbatch, scores: Scores, data: str) -> dict[str, Tensor]:
        loss = -scores.log_probs[microbatch.target_prediction].sum()
        if data != TRAIN:
            is_right = scores.likeliest == microbatch.labels
            return {"loss": loss, "token_accuracy": is_right[microbatch.target_prediction].sum()}
        if scores.balance_losses is not None:
            loss = loss + self._balance_weight * scores.balance_losses[microbatch.target_sequence].sum()
        return {"loss": loss}
