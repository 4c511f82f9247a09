"""`metrics.jsonl` and `samples.jsonl`, which have each step once however often the run was resumed."""

from collections.abc import Callable, Iterable
from typing import ClassVar

from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.state import Progress
from llmft.io import console
from llmft.io.logs import Log, Values, without_nan
from llmft.io.records import ForeignFile
from llmft.training.hooks import loss_plot
from llmft.training.task import EvalResults, Hook, Metrics, Task

_RUN = "the run"


def logged_run(folder: RunFolder) -> str | None:
    """Returns the id of the run whose metrics the folder holds, if the record knows it."""
    return folder.record.details(MetricsFile.name).settings.get(_RUN)


def evaluation_lines(step: int, results: EvalResults) -> list[Metrics]:
    """One for each eval set. The set without a label of its own has no `eval_label`."""
    return [
        {"step": step}
        | ({} if label == "eval" else {"eval_label": label})
        | {f"eval_{name}": value for name, value in metrics.items()}
        for label, metrics in results.items()
    ]


class RunLog(Hook):
    """The file changes only once the first step has worked, since a start that fails must change nothing."""

    is_local = True
    name: ClassVar[str]
    telling_keys: ClassVar[tuple[str, ...]]

    def __init__(self, folder: RunFolder, run_id: str, resumed: Progress | None) -> None:
        """`resumed` is where the run goes on from, if the folder's past is this run's."""
        self._folder, self._resumed = folder, resumed
        self._log = Log(folder.record, self.name, {_RUN: run_id}, self.telling_keys)
        self._waiting: list[Values] = []

    def require_own(self) -> None:
        """Before the weights load."""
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
        waiting, self._waiting = self._waiting, []
        self._log.append(waiting)

    def _stays(self, line: Values) -> bool:
        """The lines that go are those of the steps, and of an evaluation, that are about to be done again."""
        assert self._resumed is not None
        if not isinstance(step := line.get("step"), int):
            return True
        is_done_again = step == self._resumed.step and self._resumed.eval_is_due and "eval_examples" in line
        return step <= self._resumed.step and not is_done_again


class MetricsFile(RunLog):
    """One line for each step and each evaluation. It also draws `loss.png`."""

    name = "metrics.jsonl"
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
    """One line for each sample that was trained on. It can grow large, so it is never held in memory."""

    name = "samples.jsonl"
    telling_keys = ("step", "completion_ids")

    def after_step(self, task: Task, metrics: Metrics) -> None:
        self._write(task.last_samples)
