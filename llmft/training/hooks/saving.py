"""Saves at an interval, and at the end."""

from dataclasses import dataclass

from llmft.config.durations import Duration
from llmft.training.task import Hook, Metrics, Task


@dataclass
class Saving(Hook):
    interval: Duration

    def after_step(self, task: Task, metrics: Metrics) -> None:
        if task.is_due(self.interval):
            task.save()

    def after_training(self, task: Task) -> None:
        task.save()
        task.checkpoints.saver.wait()
