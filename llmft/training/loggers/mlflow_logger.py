"""MLflow. A thread does all the talking, since its client tries for minutes to reach a server that is down."""

import fnmatch
import math
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from llmft.config.environment import leaves
from llmft.config.monitoring import Mlflow
from llmft.training.loggers.base import Logger, numbers_in
from llmft.training.task import Metrics, Task

_RUN_TAG = "llmft.run_id"
_SECONDS_FOR_A_SAVE, _SECONDS_AT_THE_END = 10, 60
_ONLY_ROUNDING = 1e-4
_CONNECTING = threading.Lock()  # a job's adapters would all create the database, and the experiment

_Message = tuple[Metrics, int] | threading.Event | str
"""A line with its time in milliseconds; an event to set once all before it is sent; or the run's last status."""


class MlflowLogger(Logger):
    title = "MLflow"

    def __init__(self, settings: Mlflow, recipe_keys: dict[str, Any], run_name: str) -> None:
        self._settings, self._recipe_keys, self._run_name = settings, recipe_keys, run_name
        self._messages: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._status = "KILLED"  # by a signal

    def start(self, task: Task) -> None:
        settings = self._settings
        name = "-".join(filter(None, [settings.run_name or self._run_name, task.name]))
        group = settings.run_group or (self._run_name if task.name else None)
        tags = settings.tags | ({"run_group": group} if group else {}) | {_RUN_TAG: task.checkpoints.identity.run_id}
        self._thread = threading.Thread(target=self._send_all, args=(name, tags), name="llmft-mlflow", daemon=True)
        self._thread.start()

    def log(self, line: Metrics) -> None:
        self._messages.put((line, int(time.time() * 1000)))

    def before_save(self, task: Task) -> Callable[[], None] | None:
        """A resume does not repeat the steps up to its checkpoint, so they should have arrived."""
        if self._has_failed:
            return None
        self._messages.put(is_sent := threading.Event())

        def wait() -> None:
            is_sent.wait(_SECONDS_FOR_A_SAVE)

        return wait

    def after_training(self, task: Task) -> None:
        if task.is_done:
            self._status = "FINISHED"

    def finish(self, has_failed: bool) -> None:
        if self._thread:
            self._messages.put("FAILED" if has_failed else self._status)
            self._thread.join(_SECONDS_AT_THE_END if self._status == "FINISHED" else _SECONDS_FOR_A_SAVE)
            if self._thread.is_alive():
                raise TimeoutError("it does not answer")

    def _send_all(self, name: str, tags: dict[str, Any]) -> None:
        with self.guarded():
            with _CONNECTING:
                run = _Run(self._settings, name, tags, self._recipe_keys)
            while not isinstance(message := self._messages.get(), str):
                if isinstance(message, threading.Event):
                    run.send()
                    message.set()
                else:
                    run.add(*message)
                    if self._messages.empty():
                        run.send()
            run.end(message)
        with suppress(queue.Empty):  # after a failure, no save is kept waiting
            while True:
                if isinstance(message := self._messages.get_nowait(), threading.Event):
                    message.set()


class _Run:
    """The one with these tags' `llmft.run_id`, or a new one."""

    def __init__(self, settings: Mlflow, name: str, tags: dict[str, Any], recipe_keys: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # whoever names a folder means it
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._settings, self._client = settings, MlflowClient(settings.tracking_uri)
        client, title = self._client, settings.experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME", "llmft")
        experiment = client.get_experiment_by_name(title)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(title)
        earlier = client.search_runs([experiment_id], f"tags.`{_RUN_TAG}` = '{tags[_RUN_TAG]}'")
        self._pending: list[Any] = []
        self._sent_before: dict[tuple[str, int], float] = {}
        if earlier:
            self._id = earlier[0].info.run_id
            client.update_run(self._id, status="RUNNING")
            for key in filter(_is_a_loss, earlier[0].data.metrics):
                self._sent_before |= {(key, own.step): own.value for own in client.get_metric_history(self._id, key)}
        else:
            self._id = client.create_run(
                experiment_id, tags={k: str(v) for k, v in tags.items()}, run_name=name
            ).info.run_id
            keys = [
                (key, value) for key, value in leaves(recipe_keys) if not _matches(key, settings.ignore_hyperparameters)
            ]
            client.log_batch(self._id, params=[Param(_as_a_key(key), str(value)[:500]) for key, value in keys])

    def add(self, line: Metrics, time_ms: int) -> None:
        from mlflow.entities import Metric

        settings, step = self._settings, line["step"]
        kept = {name: own for name, own in numbers_in(line).items() if not _matches(name, settings.ignore_metrics)}
        numbers = {_as_a_key(settings.rename_metrics.get(name, name)): own for name, own in kept.items()}
        # MLflow cannot take a value back, so a step that a resume repeats is sent again only if it came out otherwise.
        before = [(self._sent_before.get((key, step)), own) for key, own in numbers.items() if _is_a_loss(key)]
        if not any(then is not None and math.isclose(then, now, rel_tol=_ONLY_ROUNDING) for then, now in before):
            self._pending += [Metric(key, own, time_ms, step) for key, own in numbers.items()]

    def send(self) -> None:
        if self._pending:
            self._client.log_batch(self._id, metrics=self._pending, synchronous=True)
            self._pending = []

    def end(self, status: str) -> None:
        self.send()
        self._client.set_terminated(self._id, status)


def _is_a_loss(key: str) -> bool:
    return key.endswith("loss")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _as_a_key(name: str) -> str:
    """MLflow allows few other characters, and a data set's label may have any."""
    return re.sub(r"[^\w\-. /]|\.\.|(?<![^/])[./]", "_", name)[:250]
