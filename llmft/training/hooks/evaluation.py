"""The objective over each eval set, with every example counted once on any layout."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from llmft import console
from llmft.checkpoint.agreement import on_every_rank
from llmft.config.durations import Duration
from llmft.config.environment import public_labels
from llmft.errors import TaskFailure
from llmft.training.example_source import ExampleSource
from llmft.training.non_finite import name_rows, rows_to_blame
from llmft.training.task import Hook, Metrics, Task


@dataclass
class Evaluation(Hook):
    interval: Duration
    also_first: bool
    most_examples: int | None

    def before_training(self, task: Task) -> None:
        if self.also_first and task.progress.step == 0:
            self.evaluate(task, task.hooks)

    def after_step(self, task: Task, metrics: Metrics) -> None:
        # Checkpoints hold this, so an evaluation that fails or is killed is done when the run resumes.
        task.record(eval_is_due=bool(task.eval_sources) and task.is_due(self.interval))

    def between_steps(self, task: Task) -> None:
        if task.progress.eval_is_due:
            self.evaluate(task, task.hooks)

    def evaluate(self, task: Task, listeners: Iterable[Hook]) -> None:
        results = {label: self.metrics_of(task, source) for label, source in task.eval_sources.items()}
        task.record(eval_is_due=False)
        if results:
            losses = {label: metrics["loss"] for label, metrics in results.items()}
            mean = sum(weight * losses[label] for label, weight in task.eval_weights.items())
            names = public_labels(losses, task.checkpoints.recipe_keys)
            by_name = {names[label]: loss for label, loss in losses.items()}
            task.record(eval_loss=mean, eval_step=task.progress.step, eval_losses=by_name)
            task.tell_hooks(lambda hook: hook.after_evaluation(task, results), listeners)

    def metrics_of(self, task: Task, source: ExampleSource) -> dict[str, float]:
        objective, indices = task.objective, np.arange(len(source))[: self.most_examples]
        totals, weight = dict.fromkeys(objective.eval_metrics, 0.0), 0.0
        for part in source.in_parts(indices):
            if task.rollouts:  # its greedy answers
                examples = task.rollouts.roll_out(source, part.tolist(), task.progress.step, seed=None).examples
            else:
                examples = source.take(part)
            evaluate = partial(objective.evaluate, examples, task.policy)
            # A plug-in is called once the examples are scored, and may fail on one rank only.
            sums, part_weight = on_every_rank(task.engine.topology.channel, evaluate, catching=TaskFailure)[0]
            if not math.isfinite(sums["loss"]) and math.isfinite(totals["loss"]):
                culprits = rows_to_blame(task.engine, source, part.tolist())
                cause = f", because of {name_rows(source, culprits)}" if culprits else ""
                console.warn(f"the eval loss is not finite at step {task.progress.step}{cause}")
            totals = {name: total + sums[name] for name, total in totals.items()}
            weight += part_weight
        return {name: total / weight if weight else math.nan for name, total in totals.items()} | {
            "examples": len(indices)
        }
