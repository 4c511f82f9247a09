"""Ends a task whose eval loss no longer falls."""

import math
from dataclasses import dataclass

from llmft.config.monitoring import EarlyStopper
from llmft.training.task import EvalResults, Hook, Task


@dataclass
class EarlyStopping(Hook):
    """Its state is `eval_loss_to_beat` and `evals_since_best` of the task's progress."""

    settings: EarlyStopper | None
    """Without settings it only counts, so that a resumed run can turn it on."""

    sees_extra_evaluations = False  # a solo run has none of them, so they must not use up any patience

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        loss, to_beat = task.progress.eval_loss, task.progress.eval_loss_to_beat
        smallest_gain = self.settings.min_delta if self.settings else 0.0
        if loss is not None and math.isfinite(loss) and (to_beat is None or loss < to_beat - smallest_gain):
            task.record(eval_loss_to_beat=loss, evals_since_best=0)
        else:
            task.record(evals_since_best=task.progress.evals_since_best + 1)

    def reason_to_stop(self, task: Task) -> str | None:
        has_stalled = self.settings is not None and task.progress.evals_since_best >= self.settings.patience
        if not has_stalled:
            return None
        return "the eval loss no longer falls. To go on anyway, raise callbacks.early_stopper.patience"
