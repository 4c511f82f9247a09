"""Shows what `llmft eval` has measured: as a table, as JSON, example by example, and in short for `llmft report`."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from llmft.checkpoint import catalog
from llmft.checkpoint.reader import Checkpoint
from llmft.checkpoint.run_folder import EVAL_SUMMARY, METRICS
from llmft.config.environment import public_labels
from llmft.data.showing import shortened
from llmft.data.store.example_set import ExampleSet
from llmft.errors import StorageError
from llmft.inference.predictions_file import EVAL_SETTINGS, require_replaceable
from llmft.inference.server import diagnosis
from llmft.io import console, storage
from llmft.io.logs import json_line, without_nan
from llmft.io.records import Record
from llmft.training.evaluator import Measured
from llmft.training.summaries import Summariser, figures_as_json, worst_first

_FEW_EXAMPLES = 10
_CHARACTERS_BESIDE_A_SCORE = 200


@dataclass(frozen=True)
class SetResults:
    examples: ExampleSet
    by_model: dict[str, Measured] = field(default_factory=dict)
    """The results of `base`, if it was evaluated, then those of `trained`, and those of any `server`."""

    @property
    def count(self) -> int:
        return len(self.by_model["trained"].examples)


@dataclass(frozen=True)
class Results:
    model: str
    """The checkpoint or the export."""
    sets: dict[str, SetResults]
    summariser: Summariser

    def as_text(self) -> str:
        rows = []
        for label, results in self.sets.items():
            figures = figures_as_json(results.by_model)
            rows.append(
                [
                    f"{label}: {console.counted(results.count, 'example')}",
                    *(cell for model in figures for cell in (model, "")),
                ]
            )
            for name in figures["trained"] | figures.get("server", {}):
                cells = (_cells(by_name.get(name), model == "difference") for model, by_name in figures.items())
                rows.append([name.replace("_", " "), *(cell for pair in cells for cell in pair)])
        note = "In brackets are 95% intervals."
        if "base" in figures:
            note += " A difference whose interval holds 0 may be noise."
        if min(results.count for results in self.sets.values()) < _FEW_EXAMPLES:
            note += f"\nWith fewer than {_FEW_EXAMPLES} examples, even the intervals are rough. Hold out more rows."
        for label, results in self.sets.items():
            if "server" in results.by_model:
                prefix = f"{label}: " if len(self.sets) > 1 else ""
                note += f"\n{prefix}{diagnosis(results.by_model).sentence}"
        return f"{console.table(rows, 'l' + 'rl' * len(figures))}\n{note}"

    def as_json(self) -> dict[str, Any]:
        sets: dict[str, Any] = {}
        for label, results in self.sets.items():
            values = {}
            intervals = {}
            for model, figures in figures_as_json(results.by_model).items():
                values[model] = {name: figure["value"] for name, figure in figures.items()}
                intervals[model] = {
                    name: [figure["low"], figure["high"]]
                    for name, figure in figures.items()
                    if figure["low"] is not None
                }
            sets[label] = {"examples": results.count, "base": None} | values | {"intervals": intervals}
            if "server" in results.by_model:
                sets[label]["server_agrees"], sets[label]["diagnosis"] = diagnosis(results.by_model)
        return {"model": self.model, "sets": without_nan(sets)}

    def write_examples(self, path: str, shortens_texts: bool) -> None:
        require_replaceable(path)  # checked again, since the evaluation may have taken long
        record, name = Record.beside(path)
        shown = partial(shortened, most=_CHARACTERS_BESIDE_A_SCORE) if shortens_texts else str
        record.write(name, b"".join(map(json_line, self._examples(shown))), EVAL_SETTINGS)

    def _examples(self, shown: Callable[[str], str]) -> Iterator[dict[str, Any]]:
        for label, results in self.sets.items():
            for index in worst_first(results.by_model["trained"]):
                yield {"set": label} | self.summariser.example(results.examples, index, results.by_model, shown)

    def leave_for_reports(self, checkpoint: Checkpoint, written: dict[str, Any]) -> None:
        """Writes a summary into the checkpoint's run folder, if it lies in one. `written` is the command's recipe.

        The file gets a `Record` of its own, because a run that is still training may be changing the folder's record.
        """
        folder, name = posixpath.split(checkpoint.path)
        try:
            if not (catalog.is_checkpoint_name(name) and storage.exists(storage.join(folder or ".", METRICS))):
                return
            names = public_labels(self.sets, written)
            sets = {
                names[label]: self.summariser.evaluation(results.examples, results.by_model)
                for label, results in self.sets.items()
            }
            summary = {"run_id": checkpoint.identity.run_id, "step": checkpoint.progress.step, "sets": sets}
            record, name = Record.beside(storage.join(folder or ".", EVAL_SUMMARY))
            record.write(name, json_line(summary))
        except StorageError as error:
            console.notice(f"`llmft report` will lack these results: {error}")


def _cells(figure: dict[str, Any] | None, is_difference: bool) -> tuple[str, str]:
    """Returns the value and the interval as text."""
    if figure is None:
        return "", ""
    sign = "+" if is_difference else ""
    style = sign + (".1%" if figure["is_percentage"] else ".4f" if abs(figure["value"]) < 100 else ".1f")
    if figure["low"] is None:
        return format(figure["value"], style), ""
    brief = style.replace("4", "2" if abs(figure["value"]) >= 1 else "3")
    low, high = (format(figure[end], brief).removesuffix("%") for end in ("low", "high"))
    return format(figure["value"], style), f"[{low}, {high}]"
