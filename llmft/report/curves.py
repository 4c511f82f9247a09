"""Turns a run's `metrics.jsonl` into curves that a browser can draw at once, however long the run is."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_ENDS = ("_low", "_high")
_FEWEST_TO_SMOOTH = 40


@dataclass
class Series:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


Curves = dict[tuple[str, str], Series]
"""The key is a metric's name and its eval set's label. The label is empty in training, and for an unlabelled set."""


def read_curves(lines: Iterable[dict[str, Any]]) -> Curves:
    curves: Curves = defaultdict(Series)
    for line in lines:
        label = str(line.get("eval_label", ""))
        for name, value in line.items():
            if name != "step" and type(value) in (int, float) and abs(value) < 1e300:
                series = curves[name, label]
                series.steps.append(line["step"])
                series.values.append(value)
    return dict(curves)


def as_json(curves: Curves, most_points: int) -> list[dict[str, Any]]:
    """Returns the curves to draw. A metric's `_low` and `_high` become its curve's interval."""
    drawn = []
    for (name, label), series in curves.items():
        if name.endswith(_ENDS) and (name.rpartition("_")[0], label) in curves:
            continue
        steps = np.asarray(series.steps)
        values = np.asarray(series.values)
        kept = _extremes(values, most_points)
        curve = {"name": name, "label": label, "x": steps[kept].tolist(), "y": _rounded(values[kept])}
        for end in _ENDS:
            if ends := curves.get((name + end, label)):
                by_step = dict(zip(ends.steps, _rounded(ends.values), strict=True))
                curve[end[1:]] = list(map(by_step.get, steps[kept].tolist()))
        if len(values) >= _FEWEST_TO_SMOOTH and not name.startswith("eval_") and name != "lr":
            curve["smooth"] = _rounded(_moving_mean(values)[kept])
        drawn.append(curve)
    return drawn


def _extremes(values: np.ndarray, most: int) -> np.ndarray:
    """Returns the indices of the lowest and the highest value of each stretch, so that no spike is lost.

    >>> _extremes(np.array([5, 4, 9, 4, 3, 1, 2, 3]), 4).tolist()
    [0, 1, 2, 4, 5, 7]
    """
    if len(values) <= most:
        return np.arange(len(values))
    stretches = np.array_split(np.arange(len(values)), most // 2)
    extremes = [stretch[pick(values[stretch])] for stretch in stretches for pick in (np.argmin, np.argmax)]
    return np.unique([0, *extremes, len(values) - 1])


def _moving_mean(values: np.ndarray) -> np.ndarray:
    """Averages over a fiftieth of the run on each side. The window narrows at the start, where a loss falls fast."""
    places = np.arange(len(values))
    reach = np.minimum(places, max(len(values) // 50, 2))
    starts = places - reach
    stops = np.minimum(places + reach + 1, len(values))
    sums = np.concatenate([[0.0], np.cumsum(values)])
    return np.asarray((sums[stops] - sums[starts]) / (stops - starts))


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
