"""Distillation: the student learns a frozen teacher's whole distribution at each target token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from llmft.objectives.base import Objective, RowKind, Sampling, Teaching
from llmft.types.section import Count, Text

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.examples import Example
    from llmft.types.scores import Scores

_DEFAULT_NEW_TOKENS = 256


class Distill(Objective):
    name: Literal["distill"] = "distill"
    """Learn a larger model's predictions."""
    teacher: Text
    """A Hub id or a local folder of a model with the same vocabulary."""
    teacher_revision: Text | None = None
    """The teacher's branch, tag or commit on the Hub."""
    on_policy: bool = False
    """Minimise the reverse KL on the student's own samples, instead of the KL on the data's answers."""
    max_new_tokens: Count = _DEFAULT_NEW_TOKENS
    """The longest sample, with `on_policy`."""

    @model_validator(mode="after")
    def _samples_if_limited(self) -> Self:
        if self.max_new_tokens != _DEFAULT_NEW_TOKENS and not self.on_policy:
            raise ValueError("max_new_tokens has no effect without on_policy: true; remove it")
        return self

    @property
    def rows(self) -> RowKind:  # type: ignore[override]
        return RowKind.PROMPT if self.on_policy else RowKind.SINGLE

    @property
    def uses_dropout(self) -> bool:  # type: ignore[override]
        return not self.on_policy  # the samples are drawn without dropout

    @property
    def sampling(self) -> Sampling | None:
        return Sampling(1, self.max_new_tokens) if self.on_policy else None

    @property
    def teaching(self) -> Teaching:
        return Teaching(self.teacher, self.teacher_revision, reverses=self.on_policy)

    def weight(self, examples: "Sequence[Example]") -> float:
        return sum(example.target_count for example in examples)

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        return {"loss": scores.outputs["divergences"].double().sum()}
