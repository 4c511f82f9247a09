"""What all loggers share: the lines that they get, and that a failure is only a warning."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from llmft.errors import RecipeError
from llmft.io import console
from llmft.training.hooks.run_logs import evaluation_lines
from llmft.training.task import Answer, EvalResults, Hook, Metrics, Task


class Logger(Hook):
    """A subclass has `start`, `log` and `finish`. An outage may end, so each line is tried whatever went before."""

    is_local = True
    title: ClassVar[str]
    _has_warned = False

    def start(self, task: Task) -> None:
        """It may still refuse the run, with a `RecipeError`."""

    def log(self, line: Metrics) -> None:
        """A line of `metrics.jsonl`, or sample answers. It has `step`."""

    def finish(self, has_failed: bool) -> None:
        pass

    def before_training(self, task: Task) -> None:
        with self.guarded():
            self.start(task)

    def after_step(self, task: Task, metrics: Metrics) -> None:
        self._log(dict(metrics))

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        for line in evaluation_lines(task.progress.step, results):
            self._log(with_label_in_names(line))

    def after_samples(self, task: Task, samples: list[Answer]) -> None:
        line: Metrics = {"step": task.progress.step}
        for index, sample in enumerate(samples):
            line[f"samples/{index}"] = sample.text
            if sample.expected is not None:
                line[f"samples/{index}_expected"] = sample.expected
        self._log(line)

    def close(self, has_failed: bool) -> None:
        with self.guarded():
            self.finish(has_failed)

    def _log(self, line: Metrics) -> None:
        with self.guarded():
            self.log(line)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except RecipeError:
            raise
        except (Exception, SystemExit) as error:
            if not self._has_warned:
                reason = console.without_secrets(str(error))
                console.warn(
                    f"{self.title} failed ({reason:.200}); the run is not harmed, and metrics.jsonl has every step"
                )
            self._has_warned = True


def with_label_in_names(line: Metrics) -> Metrics:
    """So that each eval set has curves of its own."""
    prefix = f"{line['eval_label']}/" if "eval_label" in line else ""
    return {name if name == "step" else prefix + name: value for name, value in line.items()}


def numbers_in(line: Metrics) -> dict[str, float]:
    """Without the step. A map becomes several, as in `examples_by_source/chat`."""
    flat: dict[str, float] = {}
    for name, value in line.items():
        items = {f"{name}/{key}": own for key, own in value.items()} if isinstance(value, dict) else {name: value}
        flat |= {key: float(own) for key, own in items.items() if isinstance(own, int | float) and key != "step"}
    return flat
