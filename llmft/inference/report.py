"""What `llmft eval` has found: as a table, as JSON, and example by example."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from llmft import console
from llmft.inference.metrics import Measured
from llmft.inference.predictions_file import EVAL_SETTINGS, require_replaceable
from llmft.logs import json_line, without_nan
from llmft.records import Record

_SHARES = ("accuracy", "prefers_chosen", "exact_match")


@dataclass(frozen=True)
class SetResults:
    place_of: Callable[[int], str]
    """Gives an example's file and line."""
    by_model: dict[str, Measured] = field(default_factory=dict)
    """`trained`, and before that `base` if it is known."""

    @property
    def examples(self) -> dict[int, dict[str, Any]]:
        return self.by_model["trained"].examples


@dataclass(frozen=True)
class Report:
    model: str
    """The checkpoint or the export."""
    sets: dict[str, SetResults]

    def as_text(self) -> str:
        rows = []
        for label, results in self.sets.items():
            rows.append([f"{label}: {len(results.examples):,} examples", *results.by_model])
            for metric in results.by_model["trained"].metrics:
                values = [format(model.metrics[metric], _style_of(metric)) for model in results.by_model.values()]
                rows.append([metric.replace("_", " "), *values])
        return console.table(rows, "lrr")

    def as_json(self) -> dict[str, Any]:
        sets = {
            label: {"examples": len(results.examples), "base": None}
            | {name: without_nan(own.metrics) for name, own in results.by_model.items()}
            for label, results in self.sets.items()
        }
        return {"model": self.model, "sets": sets}

    def examples(self) -> Iterator[dict[str, Any]]:
        """The trained model's, set by set, the worst first."""
        for label, results in self.sets.items():
            for index, example in sorted(results.examples.items(), key=lambda item: _badness(item[1]), reverse=True):
                yield {"set": label, "row": results.place_of(index), **example}


def write_examples(report: Report, path: str) -> None:
    require_replaceable(path)  # once more, since much time may have passed
    record, name = Record.beside(path)
    record.write(name, b"".join(map(json_line, report.examples())), EVAL_SETTINGS)


def _style_of(metric: str) -> str:
    if metric.endswith(_SHARES):
        return ".1%"
    return ".3f" if metric == "perplexity" else ".4f"


def _badness(example: dict[str, Any]) -> float:
    if "reward" in example:
        return -math.inf if example["reward"] is None else -float(example["reward"])
    return math.inf if math.isnan(example["loss"]) else float(example["loss"])
