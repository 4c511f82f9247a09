"""What `llmft eval` has found: as a table, as JSON, and example by example."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from llmft.inference.metrics import Measured
from llmft.logs import without_nan

_STYLES = {"loss": ".4f", "reward": ".4f", "perplexity": ".3f"}


@dataclass(frozen=True)
class SetResults:
    places: list[str]
    """Of its examples."""
    by_model: dict[str, Measured] = field(default_factory=dict)
    """`trained`, and before that `base` if it is known."""


@dataclass(frozen=True)
class Report:
    model: str
    """The checkpoint or the export."""
    sets: dict[str, SetResults]

    def as_text(self) -> str:
        lines = []
        for label, results in self.sets.items():
            title = f"{label}: {len(results.places):,} examples"
            lines.append(f"{title:<26}" + "".join(f"{name:>12}" for name in results.by_model))
            for metric in results.by_model["trained"].metrics:
                values = (f"{own.metrics[metric]:>12{_STYLES.get(metric, '.1%')}}" for own in results.by_model.values())
                lines.append(f"{metric.replace('_', ' '):<26}" + "".join(values))
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        sets = {
            label: {"examples": len(results.places), "base": None}
            | {name: without_nan(own.metrics) for name, own in results.by_model.items()}
            for label, results in self.sets.items()
        }
        return {"model": self.model, "sets": sets}

    def examples(self) -> Iterator[dict[str, Any]]:
        """The trained model's, set by set, the worst first."""
        for label, results in self.sets.items():
            rows = zip(results.places, results.by_model["trained"].examples, strict=True)
            for place, own in sorted(rows, key=lambda row: _badness(row[1]), reverse=True):
                yield {"set": label, "row": place, **own}


def _badness(example: dict[str, Any]) -> float:
    if "reward" in example:
        return -math.inf if example["reward"] is None else -float(example["reward"])
    return math.inf if math.isnan(example["loss"]) else float(example["loss"])
