"""Direct preference optimisation (Rafailov et al., 2023). The reference is the policy at step 0."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from llmft.objectives.base import Objective, RowKind, count_right, log_sigmoid
from llmft.types.section import Fraction, NonNegative, Positive

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.scores import Scores


class Dpo(Objective):
    name: Literal["dpo"] = "dpo"
    """Direct preference optimisation."""
    beta: Positive = 0.1
    """How strongly the policy is held to its reference."""
    loss_type: Literal["sigmoid", "ipo"] = "sigmoid"
    """`ipo` aims for a fixed margin of the mean log-ratios, which is harder to overfit (Azar et al., 2023)."""
    label_smoothing: Fraction = 0.0
    """The assumed share of wrongly ordered pairs, below 0.5."""
    sft_weight: NonNegative = 0.0
    """The weight of an added SFT loss on the chosen answers."""

    rows = RowKind.PAIR
    learning_rate = 1e-6
    train_metrics = eval_metrics = ("loss", "reward_accuracy", "reward_margin")
    uses_reference = True
    uses_dropout = False  # the reference has no dropout, so the policy would differ from it before any update

    @model_validator(mode="after")
    def _keeps_the_preferences(self) -> Self:
        if self.label_smoothing >= 0.5:
            raise ValueError("label_smoothing of 0.5 or more would erase or reverse the preferences")
        if self.label_smoothing and self.loss_type == "ipo":
            raise ValueError("label_smoothing has no effect with loss_type: ipo; remove it")
        return self

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        policy = scores.sequence_log_probs
        log_ratios = policy - scores.value("reference")
        margins = self.beta * (log_ratios[:, 0] - log_ratios[:, 1])
        if self.loss_type == "ipo":
            chosen, rejected = (log_ratios / scores.target_counts).unbind(1)
            losses = (chosen - rejected - 1 / (2 * self.beta)).square()
        else:
            losses = -log_sigmoid(margins).lerp(log_sigmoid(-margins), self.label_smoothing)
        if self.sft_weight:
            losses = losses - self.sft_weight * policy[:, 0] / scores.target_counts[:, 0]
        return {"loss": losses.sum(), "reward_accuracy": count_right(margins), "reward_margin": margins.sum()}
