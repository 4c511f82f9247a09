"""What the user's own callbacks and objectives are written against. It is public; see docs/reference/plugins.md."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Callback", "Objective", "Run", "Scores"]


class Run(Protocol):
    """The run, as a callback sees it."""

    @property
    def step(self) -> int:
        """The steps taken so far."""

    @property
    def total_steps(self) -> int: ...

    @property
    def folder(self) -> str:
        """The run folder: a local path, or an `s3://` address."""

    @property
    def is_first_rank(self) -> bool:
        """Write files and send messages only where this is true."""

    def stop(self, reason: str) -> None:
        """End the run after this step, with a checkpoint. One rank's call is enough."""


class Callback:
    """The keys under its name in the recipe are its constructor's arguments. Every rank has one, and calls it."""

    def before_training(self, run: Run) -> None:
        """Called before the first step. A run that resumes calls it too, after `load_state_dict`."""

    def after_step(self, run: Run, metrics: dict[str, Any]) -> None:
        """`metrics` is the step's line of `metrics.jsonl`. What is added to it is logged too."""

    def after_evaluation(self, run: Run, results: dict[str, dict[str, float]]) -> None:
        """`results` has each eval set's metrics, by the set's label."""

    def after_training(self, run: Run) -> None:
        """Called when the run ends or a signal stops it, once the checkpoint is saved."""

    def state_dict(self) -> dict[str, Any]:
        """Returns plain JSON values, which each checkpoint saves from the first rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what `state_dict` returned, on every rank. By default each key becomes an attribute."""
        vars(self).update(state)


class Scores(Protocol):
    """What the model makes of some whole examples. An example has one sequence, or a chosen and a rejected one."""

    @property
    def log_probs(self) -> "Tensor":
        """The log-probability of each target token of all the examples, as one flat tensor in fp32."""

    @property
    def labels(self) -> "Tensor":
        """The target tokens themselves."""

    @property
    def sequence_log_probs(self) -> "Tensor":
        """The sum over each sequence's targets, as (examples, sequences), in float64."""

    @property
    def target_counts(self) -> "Tensor":
        """The number of targets in each sequence, as (examples, sequences)."""

    def value(self, name: Literal["reference", "label"]) -> "Tensor":
        """Returns a value that travels with the examples.

        `reference` is `sequence_log_probs` as they were at step 0, and needs `uses_reference`. `label` is each row's
        label, and needs labelled rows.
        """


class Objective(Callback):
    """The other keys of the recipe's `objective` are its constructor's arguments. It is also called as a callback."""

    rows: ClassVar[Literal["single", "pair", "labelled"]] = "single"
    """What a row of data holds: an answer, a chosen and a rejected one, or an answer with a true or false `label`."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """The keys that `sums` returns besides `loss`."""
    uses_reference: ClassVar[bool] = False
    """Gives `scores.value("reference")`. It turns dropout off, as pairs do."""

    def sums(self, scores: Scores) -> "dict[str, Tensor]":
        """`loss` and each of `metrics`, summed over these examples. They are any part of a step, so never average."""
        raise NotImplementedError("an objective needs a method `sums`")

    def weight(self, target_counts: Sequence[int]) -> float:
        """Returns the divisor of a step's sums, given each example's targets. By default it counts the examples."""
        return len(target_counts)
