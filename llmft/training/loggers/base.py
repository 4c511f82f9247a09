"""The base class of the loggers. It hands them their lines, and turns their failures into a warning."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from llmft.errors import RecipeError
from llmft.io import console
from llmft.training.hooks.run_logs import evaluation_lines
from llmft.training.task import Answer, EvalResults, Hook, Metrics, Task


class Logger(Hook):
    """A subclass defines `start`, `log` and `finish`. Each line is tried even after a failure, since outages end."""

    is_local = True
    title: ClassVar[str]
    _has_warned = False

    def start(self, task: Task) -> None:
        """Runs before training. It may still refuse the run by raising a `RecipeError`."""

    def log(self, line: Metrics) -> None:
        """Sends a line of `metrics.jsonl`, or a line of sample answers. Every line has the key `step`."""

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
    """Prefixes the metrics' names with the eval set's label, so that each eval set gets its own curves."""
    prefix = f"{line['eval_label']}/" if "eval_label" in line else ""
    return {name if name == "step" else prefix + name: value for name, value in line.items()}


def numbers_in(line: Metrics) -> dict[str, float]:
    """Returns the line's numbers, except the step. A dict is flattened, as in `examples_by_source/chat`."""
    flat: dict[str, float] = {}
    for name, value in line.items():
        items = {f"{name}/{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
        flat |= {key: float(item) for key, item in items.items() if isinstance(item, int | float) and key != "step"}
    return flat
