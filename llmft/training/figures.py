"""A metric's value with its 95% interval, and the paired interval of a difference between two models.

A figure is a ratio of sums, such as right calls over all calls. The eval set's rows are independent draws, but the
tokens or turns within one row are not. So the variance comes from the delta method: a figure keeps each row's
influence, which is how far that row moves the ratio, and the variance is the sum of the influences' squares. For a
difference, two models' influences are subtracted row by row. That removes what they share, such as how hard a row is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Z = 1.959964  # the 97.5% quantile of the normal distribution


@dataclass(frozen=True)
class Figure:
    value: float
    influences: NDArray[np.float64] | None = None
    """The influence of each row of the eval set. Without them there is no interval."""
    rows: int = 0
    """How many rows count towards the value."""
    kind: Literal["mean", "share", "difference of shares", "exponential"] = "mean"
    units: float = 1.0
    """The denominator of a share, such as the number of turns or of tokens."""
    least: float = -math.inf
    """The lowest value that is possible, where the interval stops."""

    @classmethod
    def of_ratio(cls, sums: ArrayLike, weights: ArrayLike, rows: ArrayLike, is_share: bool = False) -> "Figure":
        """Each argument has an entry for each example. `rows` are the numbers of their rows."""
        by_row = np.bincount(np.asarray(rows), np.asarray(sums, float))
        weight_by_row = np.bincount(np.asarray(rows), np.asarray(weights, float))
        if not (total := weight_by_row.sum()):
            return cls(math.nan)
        with np.errstate(invalid="ignore"):
            value = float(by_row.sum() / total)
            influences = (by_row - value * weight_by_row) / total
        return cls(value, influences, int(np.count_nonzero(weight_by_row)), "share" if is_share else "mean", total)

    @classmethod
    def of_values(cls, values: Sequence[float | None], rows: ArrayLike) -> "Figure":
        """Returns the mean of the values that are not None. It is a share if they all lie between 0 and 1."""
        is_share = all(0 <= value <= 1 for value in values if value is not None)
        return cls.of_ratio([value or 0.0 for value in values], [value is not None for value in values], rows, is_share)

    def exponential(self) -> "Figure":
        value = math.exp(min(self.value, 300))
        influences = None if self.influences is None else value * self.influences
        return Figure(value, influences, self.rows, "exponential", least=math.exp(self.least))

    def __sub__(self, other: "Figure") -> "Figure":
        """Returns the paired difference. Both figures must have been measured on the same rows."""
        if self.influences is None or other.influences is None:
            return Figure(self.value - other.value)
        kind: Any = "difference of shares" if self.kind == other.kind == "share" else "mean"
        return Figure(
            self.value - other.value, self.influences - other.influences, min(self.rows, other.rows), kind, self.units
        )

    @property
    def is_percentage(self) -> bool:
        return self.kind in ("share", "difference of shares")

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.influences is None or self.rows < 2 or not math.isfinite(self.value):
            return None
        variance = float(np.square(self.influences).sum())
        if self.kind == "share":
            return _wilson(self.value, variance, self.rows)
        if self.kind == "difference of shares":
            # This counts one more unit as differing. Otherwise a few rows on which both models agree would give an
            # interval of zero width.
            variance += 1 / self.units**2
        margin = _students_t(self.rows - 1) * math.sqrt(variance * self.rows / (self.rows - 1))
        if self.kind == "exponential":
            factor = math.exp(min(margin / self.value, 300))
            return max(self.value / factor, self.least), self.value * factor
        if self.kind == "difference of shares":
            return max(self.value - margin, -1.0), min(self.value + margin, 1.0)
        return max(self.value - margin, self.least), self.value + margin

    def as_json(self) -> dict[str, Any]:
        low, high = self.interval or (None, None)
        return {"value": self.value, "low": low, "high": high, "is_percentage": self.is_percentage}


def macro_f1(expected: Sequence[str], predicted: Sequence[str]) -> Figure:
    """The mean F1 of the classes that occur, as a label or as a prediction. Each example is a row of its own."""
    names, indices = np.unique([*expected, *predicted], return_inverse=True)
    wanted, found = indices.reshape(2, -1)
    is_right = wanted == found
    # A class's F1 is twice its hits over its labels plus its predictions, so it is a ratio of sums too.
    counts = np.bincount(indices)
    scores = 2 * np.bincount(wanted, is_right, len(names)) / counts
    influences = (2 * is_right - scores[wanted]) / counts[wanted] - scores[found] / counts[found]
    return Figure(float(scores.mean()), influences / len(names), len(expected), "share", len(expected))


def _wilson(share: float, variance: float, rows: int) -> tuple[float, float]:
    """Wilson's interval, for as many independent draws as would give this variance. It also holds near 0 and 1."""
    draws = share * (1 - share) / variance if variance > 1e-20 else rows
    prior = _Z**2 / draws
    margin = math.sqrt(prior * share * (1 - share) + prior**2 / 4)
    low, high = ((share + prior / 2 + side * margin) / (1 + prior) for side in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def _students_t(degrees: int) -> float:
    """Returns the 97.5% quantile of Student's t. From 3 degrees of freedom on, this series is within 1% of it."""
    if degrees < 3:
        return (12.706, 4.303)[degrees - 1]
    return _Z + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5558 / degrees**3
