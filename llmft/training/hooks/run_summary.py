"""Writes `run.json`: the run's settings, its data and its latest evaluation, which `llmft report` shows."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any

from llmft.checkpoint.run_folder import RUN_SUMMARY, RunFolder
from llmft.config.environment import public_labels
from llmft.config.settings import public_settings
from llmft.data.preparation import Data
from llmft.io import console
from llmft.io.logs import json_line
from llmft.io.records import ForeignFile
from llmft.training.summaries import Summariser
from llmft.training.task import EvalResults, Hook, Metrics, Task


class RunSummary(Hook):
    """Like the logs, it changes only after the first step, since a start that fails must change nothing."""

    is_local = True

    def __init__(self, folder: RunFolder, summariser: Summariser, data: Data) -> None:
        self._folder = folder
        self._summariser = summariser
        self._data = data
        self._evaluation: dict[str, Any] | None = None
        self._has_begun = False
        self._is_foreign = False

    def before_training(self, task: Task) -> None:
        """A resumed run keeps its last evaluation until it has a new one."""
        with suppress(ValueError, TypeError, KeyError):
            earlier = json.loads(self._folder.read_file(RUN_SUMMARY) or "{}")
            if (
                earlier["run_id"] == task.checkpoints.identity.run_id
                and earlier["evaluation"]["step"] <= task.progress.step
            ):
                self._evaluation = earlier["evaluation"]

    def after_step(self, task: Task, metrics: Metrics) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._write(task)

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        names = public_labels(results, task.checkpoints.recipe_keys)
        sets = {
            names[label]: self._summariser.evaluation(task.eval_sources[label].data, {"trained": measured})
            for label, measured in task.last_evaluation.items()
        }
        self._evaluation = {"step": task.progress.step, "sets": sets}
        if task.progress.step:
            self._write(task)

    @cached_property
    def _data_summary(self) -> dict[str, Any]:
        return self._summariser.data(self._data)

    def _write(self, task: Task) -> None:
        identity = task.checkpoints.identity
        summary = {
            "run_id": identity.run_id,
            "total_steps": task.total_steps,
            "settings": public_settings(task.checkpoints.recipe_keys, identity.settings),
            "data": self._data_summary,
            "evaluation": self._evaluation,
        }
        try:
            if not self._is_foreign:
                self._folder.write_file(RUN_SUMMARY, json_line(summary))
        except ForeignFile as error:
            self._is_foreign = True
            console.notice(f"{error} It stays, and `llmft report` will lack this run's examples")
