"""The eval metric that decides which checkpoint, or which adapter, is best.

Checkpoints, early stopping and sweeps all look for the lowest `eval_loss` of a run's progress. With another criterion
than the loss, that field holds the metric, negated if higher is better.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Criterion:
    name: str = "loss"
    is_lower_better: bool = True

    @classmethod
    def of(cls, best_by: str) -> "Criterion":
        """Reads the recipe's `best_by`.

        >>> [Criterion.of(text).is_lower_better for text in ("eval_loss", "eval_accuracy", "accuracy", "-eval_errors")]
        [True, False, False, True]
        """
        name = best_by.removeprefix("-").removeprefix("eval_")
        return cls(name, best_by.startswith("-") or name.rpartition("_")[2] in ("loss", "kl"))

    def as_loss(self, value: float) -> float:
        return value if self.is_lower_better else -value

    def value_of(self, loss: float) -> float:
        return loss if self.is_lower_better else 0.0 - loss

    def shown(self, loss: float) -> str:
        return f"{self.value_of(loss):.4f}"

    @property
    def title(self) -> str:
        return f"eval {self.name.replace('_', ' ')}"
