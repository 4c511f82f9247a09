"""Writes `metrics.jsonl` and `samples.jsonl`. They hold each step once, however often the run was resumed."""

from collections.abc import Callable, Iterable
from typing import ClassVar

from llmft.checkpoint.run_folder import METRICS, SAMPLES, WRITTEN_BY, RunFolder
from llmft.checkpoint.state import Progress
from llmft.io import console
from llmft.io.logs import Log, Values, without_nan
from llmft.io.records import ForeignFile
from llmft.training.hooks import loss_plot
from llmft.training.task import EvalResults, Hook, Metrics, Task


def evaluation_lines(step: int, results: EvalResults) -> list[Metrics]:
    """Returns a line for each eval set. The set that has no label of its own gets no `eval_label`."""
    lines = []
    for label, metrics in results.items():
        line: Metrics = {"step": step}
        if label != "eval":
            line["eval_label"] = label
        lines.append(line | {f"eval_{name}": value for name, value in metrics.items()})
    return lines


class RunLog(Hook):
    """A log in the run folder. It changes only after the first step, since a start that fails must change nothing."""

    is_local = True
    name: ClassVar[str]
    telling_keys: ClassVar[tuple[str, ...]]

    def __init__(self, folder: RunFolder, run_id: str, resumed: Progress | None) -> None:
        """`resumed` is the progress that the run continues from, if the folder's history belongs to this run."""
        self._folder = folder
        self._resumed = resumed
        self._log = Log(folder.record, self.name, {WRITTEN_BY: run_id}, self.telling_keys)
        self._waiting: list[Values] = []

    def require_own(self) -> None:
        """Refuses an existing file that this run may not continue or replace. It is called before the weights load."""
        try:
            with self._folder.refusing_foreign_files():
                if self._resumed:
                    self._log.require_continuable()
                else:
                    self._log.require_replaceable()
        finally:
            self._log.close()

    def before_save(self, task: Task) -> Callable[[], None]:
        """The lines so far become durable before the checkpoint does, so a resume finds all of its steps' lines."""
        self._write([])
        return self._log.sync()

    def close(self, has_failed: bool) -> None:
        self._log.close()

    def _write(self, lines: Iterable[Values]) -> None:
        self._waiting += lines
        self._folder.require_claim()
        if not self._log.is_open:
            self._log.open(self._stays if self._resumed else None)
        waiting = self._waiting
        self._waiting = []
        self._log.append(waiting)

    def _stays(self, line: Values) -> bool:
        """Whether a resume keeps this line. It drops those of the steps and the evaluation that it will repeat."""
        assert self._resumed is not None
        if not isinstance(step := line.get("step"), int):
            return True
        is_done_again = step == self._resumed.step and self._resumed.eval_is_due and "eval_examples" in line
        return step <= self._resumed.step and not is_done_again


class MetricsFile(RunLog):
    """Writes a line for each step and each evaluation. It also draws `loss.png`."""

    name = METRICS
    telling_keys = ("step", "loss")

    def __init__(self, folder: RunFolder, run_id: str, resumed: Progress | None, plot_title: str = "") -> None:
        super().__init__(folder, run_id, resumed)
        self._plot_title = plot_title
        self.lines: list[Metrics] = []

    def before_training(self, task: Task) -> None:
        if self._resumed:
            earlier = (line.values for line in self._log.lines() if line.values)
            self.lines += [line for line in earlier if isinstance(line.get("step"), int) and self._stays(line)]

    def after_step(self, task: Task, metrics: Metrics) -> None:
        self.lines.append(without_nan(metrics))
        self._write(self.lines[-1:])

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        lines = without_nan(evaluation_lines(task.progress.step, results))
        self.lines += lines
        self._waiting += lines
        if self._log.is_open:
            self._write([])

    def after_training(self, task: Task) -> None:
        if not self._log.is_open:  # the run had no step left to take
            self.before_save(task)()
        self.plot()

    def after_failure(self, task: Task) -> None:
        if self._log.is_open:
            self.plot()

    def plot(self) -> None:
        try:
            if self.lines:
                self._folder.write_file(loss_plot.NAME, loss_plot.draw(self.lines, self._plot_title))
        except ForeignFile as error:
            console.notice(f"{error} It stays, and the losses are not plotted")


class SamplesFile(RunLog):
    """Writes a line for each sample that was trained on. The file can grow large, so it is never held in memory."""

    name = SAMPLES
    telling_keys = ("step", "completion_ids")

    def after_step(self, task: Task, metrics: Metrics) -> None:
        self._write(task.last_samples)
