"""Odds ratio preference optimisation (Hong et al., 2024): SFT on the chosen answer, plus a penalty on the rejected."""

from typing import TYPE_CHECKING, Literal

from llmft.objectives.base import Objective, RowKind, log_sigmoid
from llmft.types.section import Positive

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.scores import Scores

_HIGHEST_LOG_PROB = -1e-8  # a mean log-probability of exactly 0 would have infinite odds


class Orpo(Objective):
    name: Literal["orpo"] = "orpo"
    """SFT and preference optimisation in one, with no reference model."""
    beta: Positive = 0.1
    """The weight of the odds ratio's loss beside the SFT loss."""

    rows = RowKind.PAIR
    learning_rate = 8e-6  # the paper's value; it is above DPO's because ORPO also has to learn the chosen answers
    train_metrics = eval_metrics = ("loss", "reward_accuracy", "reward_margin")
    uses_dropout = False  # a pair's two answers must be scored by the same model

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        means = scores.sequence_log_probs / scores.target_counts
        log_odds = means - (-means.clamp(max=_HIGHEST_LOG_PROB).expm1()).log()
        losses = -means[:, 0] - self.beta * log_sigmoid(log_odds[:, 0] - log_odds[:, 1])
        margins = self.beta * (means[:, 0] - means[:, 1])
        return {"loss": losses.sum(), "reward_accuracy": (margins > 0).sum(), "reward_margin": margins.sum()}
