"""The training loop. It is the same for every objective, layout and hook, and for one task or many.

Every way out of the loop saves first. A task ends in `_finish`, whether it has completed, failed or been stopped by a
signal. An error that belongs to no single task, such as running out of memory, goes through `_rescue`.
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

_SECONDS_TO_MEET = 5.0  # how long a rank that has crashed waits for the others, so that they can save together
Scheduler = Callable[[Sequence[Task]], list[Task]]
"""Chooses which of the running tasks take the next step. It must choose the same on every rank."""


def all_unfinished(tasks: Sequence[Task]) -> list[Task]:
    return [task for task in tasks if not task.is_done]


def train(tasks: Sequence[Task], scheduler: Scheduler = all_unfinished) -> None:
    """Runs every task to its end. Raises the failure of a solo run, or `Interrupted` after a signal."""
    running = list(tasks)
    stop_signal = 0
    with signals.deferred(), storage.pinned_working_directory(), Stepper() as stepper:
        try:
            _start(tasks)
            while running and not stop_signal:
                stepping = scheduler(running)
                # A signal, a local failure or a due autosave may be known to one rank only. The others learn of it
                # through flags, which are sent with the one message that a step needs anyway.
                *has_signal, has_news = stepper.step(stepping, lambda: _flags(running))
                stop_signal = signals.first_of(has_signal)
                for task in stepping:
                    task.log_step()
                for task in running:
                    task.stop_signal = stop_signal
                    _save_if_ending(task)
                for task in stepping:
                    _run_due_work(task)
                if has_news:
                    for task in running:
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
            if isinstance(error, SystemExit):  # its status may be 0, which would look like success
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
            _run_due_work(task)


def _before_training(task: Task) -> None:
    task.tell_hooks(lambda hook: hook.before_training(task))
    task.share_failure()


def _flags(running: Sequence[Task]) -> list[bool]:
    return [*signals.received(), any(task.has_news for task in running)]


def _save_if_ending(task: Task) -> None:
    """Starts the last save before any task evaluates or exports, which may fail or outlast a SIGTERM's grace period."""
    if (task.stop_signal or task.is_finished) and not task.failure and task.is_worth_saving:
        with task.on_its_own():
            task.save()


def _run_due_work(task: Task) -> None:
    """Lets the hooks evaluate, save or export, if that is due."""
    task.run_hooks(lambda hook: hook.between_steps(task))


def _finish(task: Task) -> None:
    task.save_on_exit()
    task.share_failure()
    task.run_hooks(lambda hook: hook.after_training(task), reversed(task.hooks))
    task.share_failure()
    if task.failure:
        if task.name:
            console.warn(f"{task.name}: {task.failure.message} {task.describe_saved_state()} Any other adapters go on.")
        task.tell_hooks(lambda hook: hook.after_failure(task), reversed(task.hooks))


def _rescue(running: Sequence[Task]) -> None:
    """Saves every task after a crash, if all ranks get here. A rank stuck in a collective cannot give its shards."""
    for task in running:
        with suppress(Exception):  # a failed save must not hide the error that ended training
            task.checkpoints.wait()
    has_trained = any(task.progress.step > task.order.first_step for task in running)
    if not has_trained or not _do_all_ranks_agree(running):
        return
    with suppress(Exception):
        for task in running:
            task.log_step()
            task.save_on_exit()
    for task in running:
        if task.progress.step:
            console.warn(f"{task.name}: {task.describe_saved_state()}" if task.name else task.describe_saved_state())


def _do_all_ranks_agree(running: Sequence[Task]) -> bool:
    """Whether every rank has left the loop, and has taken the same steps."""
    channel = running[0].checkpoints.saver.channel
    states = [(task.progress.model_dump_json(), task.is_worth_saving, task.unlogged is None) for task in running]
    return channel.do_all_come(_SECONDS_TO_MEET) and len(set(map(str, channel.gather(states)))) == 1


def _outcome(tasks: Sequence[Task], stopped: Sequence[Task], stop_signal: int) -> LlmftError | None:
    """Returns the error that `train` should raise, if any.

    The failures of a job's adapters are left to the caller, which first ranks the adapters that have finished.
    """
    first = tasks[0]
    if first.failure and not first.name:
        error = first.failure.as_error()
        error.args = (f"{error} {first.describe_saved_state()}",)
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
