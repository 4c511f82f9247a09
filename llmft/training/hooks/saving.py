"""Saves at an interval. The loop itself saves at the end, and when too much time has passed."""

from dataclasses import dataclass

from llmft.config.durations import Duration
from llmft.training.task import Hook, Task


@dataclass
class Saving(Hook):
    interval: Duration

    def between_steps(self, task: Task) -> None:
        if task.is_due(self.interval):
            task.save()
