"""The training loop: the same for every objective, every layout and every hook, and for one task or many."""

import signal
from collections.abc import Sequence

from llmft.errors import Interrupted
from llmft.training import signals
from llmft.training.stepping import Stepper
from llmft.training.task import Task


def train(tasks: Sequence[Task]) -> None:
    """Run every task to its end. On a signal, save them and raise `Interrupted`."""
    running, stop_signal = list(tasks), 0
    with signals.deferred(), Stepper() as stepper:
        try:
            for task in tasks:
                with task.on_its_own():
                    for hook in task.hooks:
                        hook.before_training(task)
            while running and not stop_signal:
                for task, metrics in stepper.step([task for task in running if task.is_ready]).items():
                    with task.on_its_own():
                        for hook in task.hooks:
                            hook.after_step(task, metrics)
                stop_signal = max(task.stop_signal for task in running)
                for task in [task for task in running if task.is_done]:
                    running.remove(task)
                    _finish(task)
            for task in running:
                _finish(task)
        except Exception:
            for task in tasks:
                task.checkpoints.let_save_finish()
            raise
    if running:
        raise Interrupted(f"{signal.Signals(stop_signal).name} stopped {_what_is_saved(running)}", stop_signal)


def _finish(task: Task) -> None:
    with task.on_its_own():
        for hook in () if task.failure else reversed(task.hooks):
            hook.after_training(task)
    if task.failure:
        task.checkpoints.saver.wait()
        for hook in reversed(task.hooks):
            hook.after_failure(task)


def _what_is_saved(stopped: list[Task]) -> str:
    if stopped[0].name:
        saved = "the job, and every unfinished adapter is saved at its last step"
    else:
        saved = f"the run after step {stopped[0].progress.step}, which is saved in {stopped[0].checkpoints.latest}"
    return f"{saved}. To continue, run the same command with autoresume=true."
