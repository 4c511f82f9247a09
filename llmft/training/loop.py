"""The training loop: the same for every objective, every layout and every hook, and for one task or many.

Every way out of it saves first. A task ends in `_finish`, whether it is complete, has failed or has had a signal. An
error that is not one task's own, such as running out of memory, goes through `_rescue`.
"""

import signal
from collections.abc import Callable, Sequence
from contextlib import suppress

from llmft.distributed import signals
from llmft.errors import Interrupted, LlmftError, TrainingError
from llmft.io import console, storage
from llmft.io.user_code import describe
from llmft.training.step import Stepper
from llmft.training.task import Task

_SECONDS_TO_MEET = 5.0


Scheduler = Callable[[Sequence[Task]], list[Task]]
"""Chooses which of the running tasks take the next step. It must choose the same on every rank."""


def all_unfinished(tasks: Sequence[Task]) -> list[Task]:
    return [task for task in tasks if not task.is_done]


def train(tasks: Sequence[Task], scheduler: Scheduler = all_unfinished) -> None:
    """Run every task to its end. Raises a solo run's failure, or on a signal `Interrupted`."""
    running, stop_signal = list(tasks), 0
    with signals.deferred(), storage.pinned_working_directory(), Stepper() as stepper:
        try:
            _start(tasks)
            while running and not stop_signal:
                stepping = scheduler(running)
                # What only one rank knows reaches the others as flags, which ride on the step's one message.
                *has_signal, has_news = stepper.step(stepping, lambda: _flags(running))
                stop_signal = signals.first_of(has_signal)
                for task in stepping:
                    task.log_step()
                for task in running:
                    task.stop_signal = stop_signal
                    _save_if_ending(task)
                for task in stepping:
                    _do_what_is_due(task)
                for task in running if has_news else ():
                    task.share_failure()
                    if not task.is_done:
                        task.autosave()
                for task in [task for task in running if task.is_done]:
                    _finish(task)
                    running.remove(task)
            for task in running:
                _finish(task)
        except BaseException as error:
            _rescue(running)
            if isinstance(error, SystemExit):  # its status may be 0
                raise TrainingError(f"training was ended by {describe(error)}.") from error
            raise
    if error_to_raise := _outcome(tasks, running, stop_signal):
        error_to_raise.is_orderly = True
        raise error_to_raise


def _start(tasks: Sequence[Task]) -> None:
    for task in tasks:
        _before_training(task)
        if task.failure and task.failure.kind != "TaskFailure":  # a setting or a file is wrong: refuse the whole start
            raise task.failure.as_error()
    for task in tasks:
        if task.progress.has_work_due:
            _do_what_is_due(task)


def _before_training(task: Task) -> None:
    task.tell_hooks(lambda hook: hook.before_training(task))
    task.share_failure()


def _flags(running: Sequence[Task]) -> list[bool]:
    return [*signals.received(), any(task.has_news for task in running)]


def _save_if_ending(task: Task) -> None:
    """Before any task evaluates or exports, which may fail, or outlast a scheduler's grace period."""
    if (task.stop_signal or task.is_finished) and not task.failure and task.is_worth_saving:
        with task.on_its_own():
            task.save()


def _do_what_is_due(task: Task) -> None:
    task.run_hooks(lambda hook: hook.between_steps(task))


def _finish(task: Task) -> None:
    task.save_for_good()
    task.share_failure()
    task.run_hooks(lambda hook: hook.after_training(task), reversed(task.hooks))
    task.share_failure()
    if task.failure:
        if task.name:
            console.warn(f"{task.name}: {task.failure.message} {task.what_stands()} Any other adapters go on.")
        task.tell_hooks(lambda hook: hook.after_failure(task), reversed(task.hooks))


def _rescue(running: Sequence[Task]) -> None:
    """Saves every task, if all ranks have come here. One that waits in a collective cannot give its shards."""
    for task in running:
        with suppress(Exception):  # its error must not replace the one that has caused it
            task.checkpoints.wait()
    if not any(task.progress.step > task.order.first_step for task in running) or not _do_all_ranks_agree(running):
        return
    with suppress(Exception):
        for task in running:
            task.log_step()
            task.save_for_good()
    for task in running:
        if task.progress.step:
            console.warn(f"{task.name}: {task.what_stands()}" if task.name else task.what_stands())


def _do_all_ranks_agree(running: Sequence[Task]) -> bool:
    """Whether they have all stopped, and with the same steps taken."""
    channel = running[0].checkpoints.saver.channel
    states = [(task.progress.model_dump_json(), task.is_worth_saving, task.unlogged is None) for task in running]
    return channel.do_all_come(_SECONDS_TO_MEET) and len(set(map(str, channel.gather(states)))) == 1


def _outcome(tasks: Sequence[Task], stopped: Sequence[Task], stop_signal: int) -> LlmftError | None:
    """A job's failures are left to its caller, which first ranks the adapters that have finished."""
    first = tasks[0]
    if first.failure and not first.name:
        error = first.failure.as_error()
        error.args = (f"{error} {first.what_stands()}",)
        return error
    if not stopped:
        return None
    if first.name:
        saved = "the job, and every unfinished adapter is saved at its last step"
        if failed := [task.name for task in tasks if task.failure]:
            saved += f", except as said above of {', '.join(failed)}"
    else:
        saved = f"the run after step {first.progress.step}, which is saved in {first.checkpoints.latest_path}"
    advice = "To continue, run the same command with autoresume=true."
    return Interrupted(f"{signal.Signals(stop_signal).name} stopped {saved}. {advice}", stop_signal)
