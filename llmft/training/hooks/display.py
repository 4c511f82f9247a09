"""A run's progress for a person: a bar on a terminal, plain lines anywhere else."""

import sys
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from llmft import console
from llmft.config.durations import Duration
from llmft.training.task import EvalResults, Hook, Metrics, Task

_PROMPT_CHARACTERS_SHOWN = 120


class Display(Hook):
    def __init__(self, wants_bar: bool, prints_lines: bool, line_interval: Duration) -> None:
        self._wants_bar, self._prints_lines, self._line_interval = wants_bar, prints_lines, line_interval
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._bar: Progress | None = None

    def before_training(self, task: Task) -> None:
        if self._wants_bar and sys.stdout.isatty() and task.progress.step < task.total_steps:
            columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=Console(), refresh_per_second=2)
            self._row = self._bar.add_task("", total=task.total_steps, completed=task.progress.step)
            self._bar.start()

    def after_step(self, task: Task, metrics: Metrics) -> None:
        self._recent.append((metrics["tokens"], metrics["step_seconds"]))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        step = metrics["step"]
        left = timedelta(seconds=round(seconds / len(self._recent) * (task.total_steps - step)))
        quality = f"loss {metrics['loss']:.4f}"
        for name in task.objective.train_metrics[1:2]:
            quality += f"  {_in_words(name)} {metrics[name]:.2f}"
        speed = f"{tokens / seconds:,.0f} tokens/s  {left} left"
        if self._bar:
            self._bar.update(self._row, completed=step, description=f"{quality}  {speed}")
        elif self._prints_lines and task.is_due(self._line_interval):
            details = f"grad norm {metrics['grad_norm']:.3f}  lr {metrics['lr']:.2e}"
            console.say(f"step {step}/{task.total_steps}  {quality}  {details}  {speed}")

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        for label, metrics in results.items():
            title = "eval" if label == "eval" else f"eval {label}"
            values = "  ".join(f"{_in_words(name)} {metrics[name]:.4f}" for name in task.objective.eval_metrics)
            self._say(f"{title} at step {task.progress.step}  {values}  ({metrics['examples']:,} examples)")

    def after_samples(self, task: Task, samples: list[tuple[str, str]]) -> None:
        for prompt, answer in samples:
            shown = " ".join(prompt.split())
            if len(shown) > _PROMPT_CHARACTERS_SHOWN:
                shown = f"...{shown[-_PROMPT_CHARACTERS_SHOWN:]}"
            self._say(f"sample at step {task.progress.step}  {shown}\n  -> {answer.strip()}")

    def after_training(self, task: Task) -> None:
        self.close(has_failed=False)

    def close(self, has_failed: bool) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _say(self, text: str) -> None:
        if self._bar or self._prints_lines:
            console.say(text)


def _in_words(metric: str) -> str:
    return metric.replace("_", " ")
