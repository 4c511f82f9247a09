"""Finds the runs that a command names, and reads what their folders hold. It takes no lock, so a run may be live."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llmft.checkpoint import catalog
from llmft.checkpoint.reader import read_state
from llmft.checkpoint.run_folder import EVAL_SUMMARY, METRICS, RUN_SUMMARY, SAMPLES, WRITTEN_BY
from llmft.config.loader import load_recipe
from llmft.config.settings import public_settings
from llmft.errors import CheckpointError, StorageError
from llmft.io import storage
from llmft.io.records import Record

MOST_RUNS = 200
_STEP = re.compile(rb'\{"step": (\d+)')


@dataclass(frozen=True)
class Run:
    folder: str
    name: str

    def metrics(self) -> Iterator[dict[str, Any]]:
        return self._lines(METRICS, lambda step: True)

    def samples(self, is_wanted: Callable[[int], bool]) -> Iterator[dict[str, Any]]:
        """Only the lines of the wanted steps are parsed, since the file may have gigabytes."""
        return self._lines(SAMPLES, is_wanted)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of `run.json`. A run that has none gets its settings from its newest checkpoint."""
        if summary := self._of_this_run(RUN_SUMMARY):
            return summary
        for slot in catalog.current_slots(self.folder):
            with suppress(CheckpointError, StorageError):
                state = read_state(slot.path)
                settings = public_settings(state.recipe, state.identity.settings)
                return {"settings": {"objective.name": state.identity.objective} | settings}
        return {"settings": {}}

    def evaluations(self, last_step: int) -> list[dict[str, Any]]:
        """Returns the last results of `llmft eval` and of training, but none that a rollback has undone."""
        by_origin = {"llmft eval": self._of_this_run(EVAL_SUMMARY), "training": self.summary.get("evaluation")}
        return [{"origin": origin} | one for origin, one in by_origin.items() if one and one["step"] <= last_step]

    def _of_this_run(self, name: str) -> dict[str, Any] | None:
        """Reads a summary, or returns None if the file is missing, is the user's, or is left from an earlier run."""
        with suppress(storage.MissingFile, ValueError, TypeError, KeyError):
            content = json.loads(storage.read_bytes(storage.join(self.folder, name)))
            logged_run = Record(self.folder).details(METRICS).settings.get(WRITTEN_BY)
            if logged_run in (None, content["run_id"]):
                return dict(content)
        return None

    def _lines(self, name: str, is_wanted: Callable[[int], bool]) -> Iterator[dict[str, Any]]:
        with suppress(storage.MissingFile), storage.open_file(storage.join(self.folder, name)) as file:
            for text in file:
                if (start := _STEP.match(text)) and not is_wanted(int(start[1])):
                    continue
                with suppress(ValueError):  # a live run may be in the middle of its last line
                    line = json.loads(text)
                    if isinstance(line, dict) and isinstance(line.get("step"), int):
                        yield line


def find_runs(sources: Sequence[str]) -> list[Run]:
    folders = list(dict.fromkeys(folder for source in sources for folder in _folders_of(source)))
    if len(folders) > MOST_RUNS:
        raise StorageError(f"these are {len(folders):,} runs, and a report takes up to {MOST_RUNS}. Name fewer.")
    # A run is named by the end of its path, so that the page does not show whose folders they are.
    paths = [(folder if storage.is_remote(folder) else os.path.abspath(folder)).split("/") for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    depth = next((depth for depth in depths if len({tuple(path[-depth:]) for path in paths}) == len(paths)), 1)
    return [Run(folder, "/".join(path[-depth:])) for folder, path in zip(folders, paths, strict=True)]


def _folders_of(source: str) -> list[str]:
    """Returns a run's own folder, or those of the runs inside a folder, such as a sweep's."""
    path = storage.normalize(source)
    if path.endswith((".yaml", ".yml")) and not storage.is_folder(path):
        path = storage.normalize(load_recipe(path).save_folder)
    elif catalog.is_checkpoint_name(posixpath.basename(path)):
        path = posixpath.dirname(path) or "."
    if not storage.is_folder(path):
        raise StorageError(
            f"{path} is not a folder. Name a run's save_folder, or its recipe once it has begun to train."
        )
    inside = [storage.join(path, entry.name) for entry in storage.list_folder(path) if entry.is_folder]
    for candidates in ([path], sorted(inside)):
        if folders := [folder for folder in candidates if storage.exists(storage.join(folder, METRICS))]:
            return folders
    raise StorageError(
        f"{path} has no {METRICS}, and nor has any folder in it. A run writes that after its first step."
    )
