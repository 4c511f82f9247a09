"""Notes the lowest eval loss and, with `save_best` or early stopping, saves the step that reached it."""

import math
from dataclasses import dataclass

from llmft.training.task import EvalResults, Hook, Task


@dataclass
class BestCheckpoint(Hook):
    """Its state is the `best_` fields of the task's progress. The checkpoint of `best_step` is never removed."""

    saves: bool

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        loss, progress = task.progress.eval_loss, task.progress
        if loss is not None and loss < (math.inf if progress.best_eval_loss is None else progress.best_eval_loss):
            task.record(best_eval_loss=loss)
            if self.saves and progress.step:
                task.record(best_step=progress.step, best_epoch=progress.epoch)

    def between_steps(self, task: Task) -> None:
        if self.saves and task.progress.best_step == task.progress.step:
            task.save()
