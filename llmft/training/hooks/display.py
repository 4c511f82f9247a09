"""Shows a run's progress to the user: as a bar on a terminal or in a notebook, and as plain lines anywhere else."""

import sys
from collections import deque
from datetime import timedelta
from typing import Any

from rich.progress import Progress, TaskID

from llmft.config.durations import Duration
from llmft.io import console
from llmft.io.progress import can_show_bars, make_bars
from llmft.training.task import Answer, EvalResults, Hook, Metrics, Task

_PROMPT_CHARACTERS_SHOWN = 120
_COMPLETION_CHARACTERS_SHOWN = 600
_STEPS_BETWEEN_ROLLOUTS = 25


class Bars:
    """The terminal's progress bars, one line for each task."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_shown = is_wanted and can_show_bars(sys.stdout)
        self._progress: Progress | None = None
        self._rows: dict[Task, TaskID] = {}
        self._unfinished: set[Task] = set()

    def add(self, task: Task) -> None:
        if self._progress is None:
            self._progress = make_bars(is_result=True)
            self._progress.start()
        step = task.progress.step
        title = task.name or "step"
        self._rows[task] = self._progress.add_task("", total=task.total_steps, completed=step, title=title)
        self._unfinished.add(task)

    def show(self, task: Task, text: str) -> None:
        if self._progress and task in self._rows:
            self._progress.update(self._rows[task], completed=task.progress.step, description=text)

    def finish(self, task: Task) -> None:
        self._unfinished.discard(task)
        if not self._unfinished:
            self.close()

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None


class Display(Hook):
    is_local = True

    def __init__(self, bars: Bars, prints_lines: bool, line_interval: Duration) -> None:
        self._bars = bars
        self._prints_lines = prints_lines
        self._line_interval = line_interval
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)  # the tokens and seconds of the last steps
        self._steps_seen = 0
        self._quality = ""
        self._last_eval = ""
        self._next_rollout_at = 0

    def before_training(self, task: Task) -> None:
        if self._bars.is_shown and (task.name or task.progress.step < task.total_steps):
            self._bars.add(task)

    def after_step(self, task: Task, metrics: Metrics) -> None:
        if self._steps_seen == 1:  # the first step also compiles and allocates, so it says little about the others
            self._recent.clear()
        self._steps_seen += 1
        self._recent.append((metrics["tokens"], metrics["step_seconds"]))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        step = metrics["step"]
        left = timedelta(seconds=round(seconds / len(self._recent) * (task.total_steps - step)))
        quality = f"loss {metrics['loss']:.4f}"
        second_metric = ["reward"] if "reward" in metrics else task.objective.train_metrics[1:2]
        for name in second_metric:
            if metrics[name] is not None:
                quality += f"  {_in_words(name)} {metrics[name]:.3f}"
        self._quality = quality
        speed = f"{tokens / seconds:,.0f} tokens/s  {left} left"
        if self._bars.is_shown:
            self._bars.show(task, f"{quality}  {self._last_eval}{left} left" if task.name else f"{quality}  {speed}")
        if task.is_due(self._line_interval):
            details = f"grad norm {metrics['grad_norm']:.3f}  lr {metrics['lr']:.2e}"
            line = f"step {step}/{task.total_steps}  {quality}  {details}  {speed}"
            self._say(task, line, is_in_a_bar=self._bars.is_shown)
        if task.last_samples and "reward" in metrics and step >= self._next_rollout_at:
            self._next_rollout_at = step + _STEPS_BETWEEN_ROLLOUTS
            self._show_rollout(task, task.last_samples[0])

    def _show_rollout(self, task: Task, line: dict[str, Any]) -> None:
        reward = "no reward" if line["reward"] is None else f"reward {line['reward']:.3f}"
        prompt = _last_characters(line["prompt"], _PROMPT_CHARACTERS_SHOWN)
        completion = _last_characters(line["completion"], _COMPLETION_CHARACTERS_SHOWN)
        ending = " (cut off)" if line["is_cut_off"] else ""
        self._show_sample(task, f"rollout at step {line['step']}  {reward}  {prompt}\n  -> {completion}{ending}")

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        criterion = task.checkpoints.identity.criterion
        mean = criterion.shown(task.as_eval_loss(results))
        self._last_eval = f"eval {mean}  "
        is_in_a_bar = bool(task.name) and self._bars.is_shown  # each adapter keeps to its one line
        if is_in_a_bar:
            self._bars.show(task, f"{self._quality}  {self._last_eval}".strip())
        step = task.progress.step
        for label, metrics in results.items():
            title = "eval" if label == "eval" else f"eval {label}"
            figures = task.last_evaluation[label].figures
            shown = [name for name in figures if "/" not in name and (name != "cut_off_share" or metrics[name])]
            if "reward" in shown:  # the loss is then only minus the reward
                shown = [name for name in shown if name != "loss"]
            values = "  ".join(f"{_in_words(name)} {_with_interval(name, metrics)}" for name in shown)
            count = console.counted(metrics["examples"], "example")
            self._say(task, f"{title} at step {step}  {values}  ({count})", is_in_a_bar)
        if len(task.eval_weights) > 1:
            self._say(task, f"eval at step {step}  weighted mean {_in_words(criterion.name)} {mean}", is_in_a_bar)

    def after_samples(self, task: Task, samples: list[Answer]) -> None:
        for prompt, answer, expected in samples:
            shown = _last_characters(prompt, _PROMPT_CHARACTERS_SHOWN)
            text = f"sample at step {task.progress.step}  {shown}\n  -> {answer.strip()}"
            self._show_sample(task, text if expected is None else f"{text}\n  expected: {expected.strip()}")

    def after_training(self, task: Task) -> None:
        if task.name:
            ending = "finished" if task.progress.step >= task.total_steps else "stopped"
            self._bars.show(task, f"{self._quality}  {self._last_eval}{ending}".strip())
        self._bars.finish(task)

    def after_failure(self, task: Task) -> None:
        self._bars.show(task, "failed")
        self._bars.finish(task)

    def close(self, has_failed: bool) -> None:
        self._bars.close()

    def _say(self, task: Task, text: str, is_in_a_bar: bool) -> None:
        """The console log gets the line even if the screen does not."""
        is_printed = not is_in_a_bar and (self._bars.is_shown or self._prints_lines)
        (console.say if is_printed else console.log)(f"{task.name}  {text}" if task.name else text)

    def _show_sample(self, task: Task, text: str) -> None:
        """A sample stays out of the console log, since it may quote a part of a private system message."""
        if self._bars.is_shown or self._prints_lines:
            console.say(f"{task.name}  {text}" if task.name else text, is_logged=False)


def _last_characters(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else f"...{line[-most:]}"


def _with_interval(name: str, metrics: dict[str, float]) -> str:
    interval = f" [{metrics[f'{name}_low']:.2f}, {metrics[f'{name}_high']:.2f}]" if f"{name}_low" in metrics else ""
    return f"{metrics[name]:.4f}{interval}"


def _in_words(metric: str) -> str:
    return metric.replace("_", " ")
