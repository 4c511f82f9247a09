"""`metrics.jsonl`: one line per step and per evaluation, with each step once however often the run was resumed."""

import json
import math
from collections.abc import Callable
from typing import Any

from llmft import stalls, storage
from llmft.checkpoint.run_folder import RunFolder
from llmft.errors import StorageError
from llmft.training.hooks import loss_plot
from llmft.training.task import EvalResults, Hook, Metrics, Task

METRICS_FILE = "metrics.jsonl"


def evaluation_lines(step: int, results: EvalResults) -> list[Metrics]:
    """One for each eval set. The set without a label of its own has no `eval_label`."""
    return [
        {"step": step}
        | ({} if label == "eval" else {"eval_label": label})
        | {f"eval_{name}": value for name, value in metrics.items()}
        for label, metrics in results.items()
    ]


def require_no_foreign_files(folder: RunFolder) -> None:
    """A run overwrites these two files, which other programs write too."""
    for name, is_ours in ((METRICS_FILE, _is_ours), (loss_plot.NAME, loss_plot.is_ours)):
        if (data := folder.read_file(name)) and not is_ours(data):
            raise folder.foreign_file(name)


class MetricsFile(Hook):
    def __init__(self, folder: RunFolder, kept_until_step: int, plot_title: str) -> None:
        self._folder, self._kept_until_step, self._plot_title = folder, kept_until_step, plot_title
        self._is_writing = False
        self.lines: list[Metrics] = []

    def before_training(self, task: Task) -> None:
        if self._kept_until_step:  # later lines belong to steps that are about to be done again
            earlier = _parse(self._folder.read_file(METRICS_FILE) or b"")
            self.lines = [line for line in earlier if line["step"] <= self._kept_until_step]

    def start_writing(self) -> None:
        """Replaces the folder's file. Until now, the lines were only collected."""
        self._is_writing = True
        self._write(len(self.lines))

    def after_step(self, task: Task, metrics: Metrics) -> None:
        self._add(metrics)

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        for line in evaluation_lines(task.progress.step, results):
            self._add(line)

    def after_training(self, task: Task) -> None:
        self.plot()

    def after_failure(self, task: Task) -> None:
        if self._is_writing:
            self.plot()

    def plot(self) -> None:
        if self.lines:
            self._folder.write_file(loss_plot.NAME, loss_plot.draw(self.lines, self._plot_title))

    def _add(self, line: Metrics) -> None:
        self.lines.append({key: None if _is_not_finite(value) else value for key, value in line.items()})
        if self._is_writing and self._folder.is_local:
            path = storage.join(self._folder.path, METRICS_FILE)
            try:
                with stalls.watched(f"writing {path}"), open(path, "ab") as file:
                    file.write(_encode(self.lines[-1:]))
            except OSError as error:
                raise StorageError(f"cannot write {path}: {error.strerror}.") from None

    def before_save(self, task: Task) -> Callable[[], None]:
        """The lines so far become durable before the checkpoint does, so a resume finds all of its steps' lines."""
        if self._folder.is_local:
            return lambda: storage.sync(storage.join(self._folder.path, METRICS_FILE))
        count = len(self.lines)
        return lambda: self._write(count)

    def _write(self, count: int) -> None:
        self._folder.write_file(METRICS_FILE, _encode(self.lines[:count]))


def _is_ours(data: bytes) -> bool:
    if lines := _parse(data):
        return any({"target_tokens", "step_seconds"} <= line.keys() or "eval_examples" in line for line in lines)
    text = data.strip(b"\0")  # a kill may have torn the first line, and a power cut may have zeroed it
    return b"}" not in text and b'{"step": '.startswith(text[:9])


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _encode(lines: list[Metrics]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _parse(data: bytes) -> list[Metrics]:
    lines = []
    for text in data.splitlines():
        try:
            line = json.loads(text)
        except ValueError:  # cut short by a kill
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
    return lines
