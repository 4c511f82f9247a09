"""A reward model: a new head gives each answer a score, and Bradley-Terry's loss puts the chosen one's ahead."""

from typing import TYPE_CHECKING, Literal

from llmft.objectives.base import Objective, RowKind, count_right, log_sigmoid

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.scores import Scores

SCORE = ("score",)
"""The labels of a head that has one output."""


class Reward(Objective):
    name: Literal["reward"] = "reward"
    """A reward model, from pairs."""

    rows = RowKind.RANKED
    learning_rate = 1e-5
    train_metrics = eval_metrics = ("loss", "accuracy", "margin")
    uses_dropout = False  # a pair's two answers must be scored by the same model

    @property
    def title(self) -> str:
        return "reward model"

    @property
    def head_labels(self) -> tuple[str, ...]:
        return SCORE

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        chosen, rejected = scores.outputs["logits"].view(-1, 2).unbind(1)
        margins = chosen - rejected
        return {"loss": -log_sigmoid(margins).sum(), "accuracy": count_right(margins), "margin": margins.sum()}
