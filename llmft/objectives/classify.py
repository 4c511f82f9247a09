"""Classification: a new head gives each row a logit for each class, and the loss is their cross-entropy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator

from llmft.objectives.base import Objective, RowKind
from llmft.types.section import Text

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.scores import Scores

MOST_CLASSES = 10_000


def class_name(label: Any) -> Any:
    """Spells a label in one way, whichever kind of file has given it.

    >>> [class_name(label) for label in (1, 1.0, "1.0", " 1 ", True, "TRUE", "007", "1.50", "spam")]
    ['1', '1', '1', '1', 'true', 'true', '007', '1.50', 'spam']
    """
    if not isinstance(label, str | int | float):
        return label
    name = str(label).strip()
    if name.lower() in ("true", "false"):
        return name.lower()
    whole = name.removesuffix(".0")
    return whole if whole.removeprefix("-").isdecimal() else name


class Classify(Objective):
    name: Literal["classify"] = "classify"
    """A classifier of each row's `label`."""
    labels: tuple[Annotated[Text, BeforeValidator(class_name, json_schema_input_type=str | float | bool)], ...] = ()
    """The classes, in the order of the head's outputs. If empty, those of a continued classifier, or of the data."""

    rows = RowKind.CLASS
    train_metrics = eval_metrics = ("loss", "accuracy")

    @field_validator("labels")
    @classmethod
    def _are_distinct(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        if len(labels) == 1 or len(set(labels)) < len(labels) or len(labels) > MOST_CLASSES:
            raise ValueError(f"list from 2 to {MOST_CLASSES:,} classes, each once")
        return labels

    @property
    def title(self) -> str:
        return "classifier"

    @property
    def head_labels(self) -> tuple[str, ...]:
        return self.labels or ("0", "1")  # `plan` and `verify` work without the data

    def for_classes(self, labels: Sequence[str]) -> Self:
        return self if self.labels else self.model_copy(update={"labels": tuple(labels)})

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        import torch

        logits = scores.outputs["logits"]
        indices = [self.labels.index(example.values["label"]) for example in scores.examples]
        classes = torch.tensor(indices).to(logits.device, non_blocking=True)
        loss = torch.nn.functional.cross_entropy(logits, classes, reduction="sum")
        return {"loss": loss, "accuracy": (logits.argmax(1) == classes).sum()}
