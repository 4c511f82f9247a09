"""Supervised fine-tuning: the cross-entropy of the target tokens, averaged over all the targets of a step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from llmft.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.examples import Example
    from llmft.types.scores import Scores


class Sft(Objective):
    name: Literal["sft"] = "sft"
    """Supervised fine-tuning."""

    eval_metrics = ("loss", "token_accuracy")
    uses_router_losses = True

    def weight(self, examples: "Sequence[Example]") -> float:
        return sum(example.target_count for example in examples)

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        if scores.likeliest is not None:  # an evaluation, which sums many microbatches at once, and so uses float64
            is_right = scores.likeliest == scores.labels
            return {"loss": -scores.log_probs.double().sum(), "token_accuracy": is_right.sum()}
        loss = -scores.log_probs.sum()
        if "router_losses" in scores.outputs:
            loss = loss + scores.outputs["router_losses"].sum()
        return {"loss": loss}
