"""The training loop: the same for every objective, every layout and every hook."""

import signal
from collections.abc import Sequence

from llmft.errors import Interrupted
from llmft.training import signals
from llmft.training.task import Task


def train(tasks: Sequence[Task]) -> None:
    """Run every task to its end. On a signal, save them and raise `Interrupted`."""
    with signals.deferred():
        try:
            for task in tasks:
                for hook in task.hooks:
                    hook.before_training(task)
            while (unfinished := [task for task in tasks if not task.is_done]) and not _interrupted(tasks):
                for task in unfinished:
                    metrics = task.step()
                    for hook in task.hooks:
                        hook.after_step(task, metrics)
        except Exception:
            for task in tasks:
                task.checkpoints.let_save_finish()
            raise
        for task in tasks:
            for hook in reversed(task.hooks):
                hook.after_training(task)
    if stopped := _interrupted(tasks):
        raise Interrupted(
            f"{signal.Signals(stopped.stop_signal).name} stopped the run after step {stopped.progress.step}, which is "
            f"saved in {stopped.checkpoints.latest}. To continue, run the same command with autoresume=true.",
            stopped.stop_signal,
        )


def _interrupted(tasks: Sequence[Task]) -> Task | None:
    return next((task for task in tasks if task.is_interrupted), None)
