"""A run's progress for a person: a bar on a terminal, plain lines anywhere else."""

import sys
from collections import deque
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from llmft import console
from llmft.config.recipe import Recipe


class Display:
    def __init__(self, recipe: Recipe, start_step: int, total_steps: int) -> None:
        self._total_steps, self._prints_lines = total_steps, recipe.log_to_console
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._bar: Progress | None = None
        if recipe.progress_bar and sys.stdout.isatty() and start_step < total_steps:
            columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}"))
            self._bar = Progress(*columns, console=Console(), refresh_per_second=2)
            self._task = self._bar.add_task("", total=total_steps, completed=start_step)
            self._bar.start()

    def step(self, line: dict[str, Any], is_due: bool) -> None:
        self._recent.append((line["tokens"], line["step_seconds"]))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        left = timedelta(seconds=round(seconds / len(self._recent) * (self._total_steps - line["step"])))
        loss = f"loss {line['loss']:.4f}"
        if "reward_accuracy" in line:
            loss += f"  reward accuracy {line['reward_accuracy']:.2f}"
        speed = f"{tokens / seconds:,.0f} tokens/s  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=line["step"], description=f"{loss}  {speed}")
        elif is_due and self._prints_lines:
            details = f"grad norm {line['grad_norm']:.3f}  lr {line['lr']:.2e}"
            console.say(f"step {line['step']}/{self._total_steps}  {loss}  {details}  {speed}")

    def say(self, text: str) -> None:
        if self._bar or self._prints_lines:
            console.say(text)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
