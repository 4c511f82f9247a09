"""What an objective is.

Objectives are also the recipe's `objective` section, and a recipe is checked before torch is imported, which takes
seconds. So their files use the methods of tensors, or import torch inside a function.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, final

from llmft.config.section import Section

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.examples import Example
    from llmft.scores import Scores


class RowKind(Enum):
    """What a row of data must hold. The value is the number of sequences that it becomes."""

    SINGLE = 1
    """A prompt and its answer, a conversation, or a text."""
    PAIR = 2
    """A prompt with a chosen and a rejected answer."""


class Scoring(Protocol):
    """What an objective may ask of the engine."""

    def score(self, examples: "Sequence[Example]") -> "Scores":
        """With the weights as they are now, without gradients or dropout. Every rank gets the same answer."""


class Objective(Section):
    """A subclass's fields are its keys in the recipe, and `name` must have a default."""

    name: str

    rows: ClassVar[RowKind] = RowKind.SINGLE
    train_metrics: ClassVar[tuple[str, ...]] = ("loss",)
    """The keys of `sums` that are logged for a step, `loss` first. The second, if any, is also shown on screen."""
    eval_metrics: ClassVar[tuple[str, ...]] = ("loss",)
    uses_dropout: ClassVar[bool] = True
    """False turns all dropout off, as a comparison with the reference, or between two answers, needs."""
    uses_reference: ClassVar[bool] = False
    """Each example gets the value `reference`: its sequences' log-probabilities under the weights of step 0."""
    uses_router_losses: ClassVar[bool] = False
    """`sums` adds `scores.router_losses`. Otherwise `model.router_aux_loss_coef` is refused."""

    def annotate(self, examples: "Sequence[Example]", engine: Scoring) -> list[dict[str, Any]]:
        """More values for each example, for `scores.value`. Every rank calls this with all of a step's examples.

        A statistic over the step belongs here, since `sums` sees only a part of it.
        """
        return [{} for _ in examples]

    @final
    def annotated(self, examples: "Sequence[Example]", engine: Scoring) -> "list[Example]":
        added = zip(examples, self.annotate(examples, engine), strict=True)
        return [replace(example, values={**example.values, **values}) for example, values in added]

    def weight(self, examples: "Sequence[Example]") -> int:
        """What the sums over these examples are divided by."""
        return len(examples)

    @abstractmethod
    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        """Each metric summed, not averaged, over these examples: one or more of a step's, however it was laid out."""


def log_sigmoid(x: "Tensor") -> "Tensor":
    from torch.nn.functional import logsigmoid

    return logsigmoid(x)
