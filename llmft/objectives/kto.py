"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), for single answers that are labelled good or bad."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from llmft.errors import DataError
from llmft.objectives.base import Objective, RowKind, Scoring, count_right
from llmft.types.section import Positive

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.examples import Example
    from llmft.types.scores import Scores


class Kto(Objective):
    name: Literal["kto"] = "kto"
    """Preference optimisation from answers with a true or false `label`, in place of pairs."""
    beta: Positive = 0.1
    """How strongly the policy is held to its reference."""
    desirable_weight: Positive = 1.0
    """The weight of the rows labelled true. If neither weight is given, the rarer label's balances the two."""
    undesirable_weight: Positive = 1.0
    """The weight of the rows labelled false."""

    rows = RowKind.LABELLED
    learning_rate = 1e-6
    train_metrics = eval_metrics = ("loss", "reward_accuracy", "kl")
    uses_dropout = False
    uses_start_weights = True
    smallest_step = 2

    def for_labels(self, true: float, false: float) -> Self:
        if self.model_fields_set & {"desirable_weight", "undesirable_weight"}:
            return self
        if not (true and false):
            raise DataError(
                f"train_loader.dataset: every row is labelled {'true' if true else 'false'}, and KTO learns from the "
                "difference between good and bad answers. Add rows of the other label; good answers alone are for "
                "objective.name: sft."
            )
        most = max(true, false)
        return self.model_copy(update={"desirable_weight": most / true, "undesirable_weight": most / false})

    def annotate(self, examples: "Sequence[Example]", policy: Scoring) -> list[dict[str, Any]]:
        """Gives each example its reference score and the step's baseline, which is KTO's estimate of the KL.

        The baseline is the mean log-ratio of each prompt with the next example's answer, over the whole step.
        """
        following = [*examples[1:], examples[0]]
        pairs = zip(examples, following, strict=True)
        mismatched = [example.with_answer_of(other, policy.most_tokens) for example, other in pairs]
        references = policy.score_at_start([*examples, *mismatched]).sequence_log_probs[:, 0]
        log_ratios = policy.score(mismatched).sequence_log_probs[:, 0] - references[len(examples) :]
        baseline = log_ratios.mean().clamp(min=0).item() if len(examples) > 1 else 0.0  # one row has no other answer
        return [{"reference": reference, "baseline": baseline} for reference in references[: len(examples)].tolist()]

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        log_ratios = scores.sequence_log_probs[:, 0] - scores.value("reference")
        is_good = scores.value("label")
        baseline = scores.value("baseline")
        gains = self.beta * (log_ratios - baseline).where(is_good, baseline - log_ratios)
        shortfalls = 1 - gains.sigmoid()
        losses = (self.desirable_weight * shortfalls).where(is_good, self.undesirable_weight * shortfalls)
        return {"loss": losses.sum(), "reward_accuracy": count_right(gains), "kl": baseline.sum()}
