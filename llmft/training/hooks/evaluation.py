"""The hooks that evaluate during training, and that act on the eval loss.

`Evaluation` evaluates when that is due, and tells the task's other hooks. `BestCheckpoint` notes the lowest eval loss
and, with `save_best` or early stopping, saves the step that reached it. `EarlyStopping` ends a task whose eval loss no
longer falls. With `best_by`, that metric stands in for the loss throughout.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from llmft.config.durations import Duration
from llmft.config.environment import public_labels
from llmft.config.monitoring import EarlyStopper
from llmft.data.store.example_source import ExampleSource
from llmft.io import console
from llmft.training.evaluator import Measured
from llmft.training.non_finite import name_rows, rows_to_blame
from llmft.training.task import EvalResults, Hook, Metrics, Task


@dataclass
class Evaluation(Hook):
    interval: Duration
    also_first: bool

    def before_training(self, task: Task) -> None:
        if self.also_first and task.progress.step == 0:
            self.evaluate(task, task.hooks)

    def after_step(self, task: Task, metrics: Metrics) -> None:
        # Checkpoints hold this flag, so an evaluation that fails or is killed is done when the run resumes.
        task.record(eval_is_due=bool(task.eval_sources) and task.is_due(self.interval))

    def between_steps(self, task: Task) -> None:
        if task.progress.eval_is_due:
            self.evaluate(task, task.hooks)
        elif task.ranked_at is not None and (task.is_done or task.progress.step in task.ranked_at):
            self.evaluate(task, [hook for hook in task.hooks if hook.sees_extra_evaluations])

    def evaluate(self, task: Task, listeners: Iterable[Hook]) -> None:
        task.last_evaluation = {label: _measure(task, source) for label, source in task.eval_sources.items()}
        results = {
            label: measured.metrics | {"examples": len(measured.examples)}
            for label, measured in task.last_evaluation.items()
        }
        task.record(eval_is_due=False)
        if results:
            losses = {label: metrics["loss"] for label, metrics in results.items()}
            names = public_labels(losses, task.checkpoints.recipe_keys)
            by_name = {names[label]: loss for label, loss in losses.items()}
            task.record(eval_loss=task.as_eval_loss(results), eval_step=task.progress.step, eval_losses=by_name)
            task.tell_hooks(lambda hook: hook.after_evaluation(task, results), listeners)
        task.last_evaluation = {}


def _measure(task: Task, source: ExampleSource) -> Measured:
    measured = task.evaluator.evaluate(source, task.progress.step)
    if not math.isfinite(measured.figures["loss"].value):
        parts = source.in_parts(task.evaluator.indices_of(source))
        culprits = [index for part in parts for index in rows_to_blame(task.engine, source, part.tolist())]
        cause = f", because of {name_rows(source, culprits)}" if culprits else ""
        console.warn(f"the eval loss is not finite at step {task.progress.step}{cause}")
    return measured


@dataclass
class BestCheckpoint(Hook):
    """Its state is the `best_` fields of the task's progress. The checkpoint of `best_step` is never removed."""

    saves: bool

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        progress = task.progress
        loss = progress.eval_loss
        best_loss = math.inf if progress.best_eval_loss is None else progress.best_eval_loss
        if loss is not None and loss < best_loss:
            task.record(best_eval_loss=loss)
            if self.saves and progress.step:
                task.record(best_step=progress.step, best_epoch=progress.epoch)

    def between_steps(self, task: Task) -> None:
        if self.saves and task.progress.best_step == task.progress.step:
            task.save()


@dataclass
class EarlyStopping(Hook):
    """Its state is `eval_loss_to_beat` and `evals_since_best` of the task's progress."""

    settings: EarlyStopper | None
    """Without settings the hook only counts, so that a resumed run can turn early stopping on."""

    sees_extra_evaluations = False  # a solo run has no such evaluations, so they must not use up the patience

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        loss = task.progress.eval_loss
        to_beat = task.progress.eval_loss_to_beat
        smallest_gain = self.settings.min_delta if self.settings else 0.0
        if loss is not None and math.isfinite(loss) and (to_beat is None or loss < to_beat - smallest_gain):
            task.record(eval_loss_to_beat=loss, evals_since_best=0)
        else:
            task.record(evals_since_best=task.progress.evals_since_best + 1)

    def reason_to_stop(self, task: Task) -> str | None:
        has_stalled = self.settings is not None and task.progress.evals_since_best >= self.settings.patience
        if not has_stalled:
            return None
        criterion = task.checkpoints.identity.criterion
        change = "falls" if criterion.is_lower_better else "rises"
        return f"the {criterion.title} no longer {change}. To go on anyway, raise callbacks.early_stopper.patience"
