"""Simple preference optimisation (Meng et al., 2024). An answer's reward is its mean log-probability."""

from typing import TYPE_CHECKING, Literal

from llmft.objectives.base import Objective, RowKind, log_sigmoid
from llmft.types.section import NonNegative, Positive

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.scores import Scores


class Simpo(Objective):
    name: Literal["simpo"] = "simpo"
    """Preference optimisation with no reference model."""
    beta: Positive = 2.0
    """What an answer's mean log-probability is multiplied by, to give its reward."""
    gamma: NonNegative = 0.5
    """The margin by which the chosen answer's reward should lead."""

    rows = RowKind.PAIR
    learning_rate = 1e-6
    train_metrics = eval_metrics = ("loss", "reward_accuracy", "reward_margin")
    uses_dropout = False  # a pair's two answers must be scored by the same model

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        chosen, rejected = (self.beta * scores.sequence_log_probs / scores.target_counts).unbind(1)
        margins = chosen - rejected
        losses = -log_sigmoid(margins - self.gamma)
        return {"loss": losses.sum(), "reward_accuracy": (margins > 0).sum(), "reward_margin": margins.sum()}
