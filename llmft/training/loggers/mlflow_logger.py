"""Logs to MLflow. A background thread makes every request, since the client retries a dead server for minutes."""

import fnmatch
import math
import os
import queue
import re
import threading
import time
from typing import Any

from llmft.config.environment import leaves
from llmft.config.monitoring import Mlflow
from llmft.training.loggers.base import Logger, numbers_in, with_label_in_names
from llmft.training.task import Metrics, Task

_RUN_TAG = "llmft.run_id"
_SECONDS_AT_THE_END = 60  # how long a finished run waits for its last lines to be sent
_SECONDS_AFTER_A_STOP = 10  # the same wait after a failure or a signal
_LONGEST_PAUSE = 60  # in seconds, between tries during an outage
_ROUNDING_TOLERANCE = 1e-4
_CONNECTING = threading.Lock()  # without it, each adapter of a job would create the database and the experiment


class MlflowLogger(Logger):
    """Training waits for the server only at the end. Lines that an outage or a kill has held back are sent later."""

    title = "MLflow"

    def __init__(self, settings: Mlflow, recipe_keys: dict[str, Any], run_name: str, earlier: list[Metrics]) -> None:
        self._settings = settings
        self._recipe_keys = recipe_keys
        self._run_name = run_name
        self._earlier = earlier
        self._lines: queue.SimpleQueue[tuple[Metrics, int] | None] = queue.SimpleQueue()
        """The lines to send, each with its time in milliseconds. None only wakes the thread."""
        self._thread: threading.Thread | None = None
        self._status = "KILLED"  # this stays if a signal stops the run
        self._is_ending = threading.Event()

    def start(self, task: Task) -> None:
        settings = self._settings
        name = "-".join(filter(None, [settings.run_name or self._run_name, task.name]))
        group = settings.run_group or (self._run_name if task.name else None)
        tags = settings.tags | ({"run_group": group} if group else {}) | {_RUN_TAG: task.checkpoints.identity.run_id}
        run = _Run(settings, name, tags, self._recipe_keys, task.progress.step, is_adapter=bool(task.name))
        run.earlier = [with_label_in_names(line) for line in self._earlier if line["step"] <= task.progress.step]
        self._thread = threading.Thread(target=self._send_all, args=(run,), name="llmft-mlflow", daemon=True)
        self._thread.start()

    def log(self, line: Metrics) -> None:
        self._lines.put((line, int(time.time() * 1000)))

    def after_training(self, task: Task) -> None:
        if task.is_done:
            self._status = "FINISHED"

    def finish(self, has_failed: bool) -> None:
        if self._thread:
            self._status = "FAILED" if has_failed else self._status
            self._is_ending.set()
            self._lines.put(None)
            self._thread.join(_SECONDS_AT_THE_END if self._status == "FINISHED" else _SECONDS_AFTER_A_STOP)
            if self._thread.is_alive():
                raise TimeoutError("it does not answer")

    def _send_all(self, run: "_Run") -> None:
        pause = 0.0
        while True:
            is_last = self._is_ending.is_set()
            has_worked = False
            with self.guarded():
                run.connect()
                while not self._lines.empty():
                    if timed := self._lines.get():
                        run.add(*timed)
                run.send()
                if is_last:
                    run.end(self._status)
                has_worked = True
            if is_last:
                return
            pause = 0.0 if has_worked else min(2 * pause or 1, _LONGEST_PAUSE)
            if pause:
                self._is_ending.wait(pause)
            elif not self._is_ending.is_set() and (timed := self._lines.get()):
                run.add(*timed)


class _Run:
    """A run on the server: the one that `MLFLOW_RUN_ID` names, or the one with our `llmft.run_id` tag, or a new one."""

    def __init__(
        self, settings: Mlflow, name: str, tags: dict[str, Any], keys: dict[str, Any], step: int, is_adapter: bool
    ) -> None:
        self._settings = settings
        self._name = name
        self._step = step
        self._is_adapter = is_adapter
        self._tags = {key: str(value) for key, value in tags.items()}
        chosen = [(key, value) for key, value in leaves(keys) if not _matches(key, settings.ignore_hyperparameters)]
        self._parameters = {_as_a_key(key): str(value)[:500] for key, value in chosen}
        self._client: Any = None
        self._id = ""
        self._pending: list[Any] = []
        self._sent_before: dict[tuple[str, int], float] = {}
        self.earlier: list[Metrics] = []
        """The lines of the steps before a resume."""

    def connect(self) -> None:
        if self._id:
            return
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # whoever names a folder means it
        from mlflow import MlflowClient

        with _CONNECTING:
            self._client = MlflowClient(self._settings.tracking_uri)
            server_run = self._find_or_create()
        run_id = server_run.info.run_id
        self._client.update_run(run_id, status="RUNNING")
        self._log_settings(server_run)
        for key in filter(_is_a_loss, server_run.data.metrics):
            history = self._client.get_metric_history(run_id, key)
            self._sent_before |= {(key, metric.step): metric.value for metric in history}
        # If the server has metrics but no losses, there is no telling which of the earlier lines have arrived.
        if self._sent_before or not server_run.data.metrics:
            for line in self.earlier:
                self.add(line, int(time.time() * 1000))
        self._id = run_id

    def _find_or_create(self) -> Any:
        client = self._client
        tags = self._tags
        given = client.get_run(os.environ["MLFLOW_RUN_ID"]) if os.environ.get("MLFLOW_RUN_ID") else None
        if given and not self._is_adapter:
            return given
        if given:  # a job's adapters become its children
            tags = tags | {"mlflow.parentRunId": given.info.run_id}
        experiment_id = given.info.experiment_id if given else self._experiment_id()
        earlier = client.search_runs([experiment_id], f"tags.`{_RUN_TAG}` = '{tags[_RUN_TAG]}'")
        return earlier[0] if earlier else client.create_run(experiment_id, tags=tags, run_name=self._name)

    def _experiment_id(self) -> str:
        title = self._settings.experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not title and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        title = title or "llmft"
        if self._client.tracking_uri.startswith("databricks") and not title.startswith("/"):  # it takes only paths
            from databricks.sdk import WorkspaceClient

            profile = self._client.tracking_uri.partition("://")[2] or None
            title = f"/Users/{WorkspaceClient(profile=profile).current_user.me().user_name}/{title}"
        experiment = self._client.get_experiment_by_name(title)
        return str(experiment.experiment_id if experiment else self._client.create_experiment(title))

    def _log_settings(self, server_run: Any) -> None:
        """MLflow cannot change a parameter, so one that a resume changes is logged again, as `KEY.from_step_N`."""
        from mlflow.entities import Param, RunTag

        logged = server_run.data.params
        new = {}
        for key, value in self._parameters.items():
            later = [name for name in logged if re.fullmatch(rf"{re.escape(key)}\.from_step_\d+", name)]
            current = max(later, key=lambda name: int(name.rpartition("_")[2]), default=key)
            name = f"{key}.from_step_{self._step + 1}" if key in logged else key
            if logged.get(current) != value and name not in logged:
                new[name] = value
        tags = [RunTag(*tag) for tag in self._tags.items()]
        params = [Param(*parameter) for parameter in new.items()]
        self._client.log_batch(server_run.info.run_id, params=params, tags=tags, synchronous=True)

    def add(self, line: Metrics, time_ms: int) -> None:
        from mlflow.entities import Metric

        settings = self._settings
        step = line["step"]
        kept = {name: value for name, value in numbers_in(line).items() if not _matches(name, settings.ignore_metrics)}
        numbers = {_as_a_key(settings.rename_metrics.get(name, name)): value for name, value in kept.items()}
        # MLflow cannot take a value back, so a step that a resume repeats is sent again only if its loss differs.
        before = [(self._sent_before.get((key, step)), value) for key, value in numbers.items() if _is_a_loss(key)]
        if not any(then is not None and math.isclose(then, now, rel_tol=_ROUNDING_TOLERANCE) for then, now in before):
            self._pending += [Metric(key, value, time_ms, step) for key, value in numbers.items()]

    def send(self) -> None:
        """Sends the pending metrics. They are kept for another try, unless the server refuses them as invalid."""
        from mlflow.exceptions import MlflowException

        try:
            if self._pending:
                self._client.log_batch(self._id, metrics=self._pending, synchronous=True)
        except MlflowException as error:
            if error.error_code == "INVALID_PARAMETER_VALUE":
                self._pending = []
            raise
        self._pending = []

    def end(self, status: str) -> None:
        self._client.set_terminated(self._id, status)


def _is_a_loss(key: str) -> bool:
    return key.endswith("loss")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _as_a_key(name: str) -> str:
    """Replaces the characters that MLflow forbids in a key, since a data set's label may contain any."""
    return re.sub(r"[^\w\-. /]|\.\.|(?<![^/])[./]", "_", name)[:250]
