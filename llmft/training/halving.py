"""Successive halving for a sweep: at each time in `sweep.halve_at`, the worse half of the adapters stops.

An adapter that reaches such a time waits until all the others have. The verdicts are then written to `sweep.json`
before any adapter goes on, so a resumed job follows them, whichever checkpoint each adapter comes back from. An adapter
that has failed gets no verdict. It is judged once a resumed job has brought it that far.
"""

import math
from collections.abc import Sequence

from pydantic import BaseModel, ValidationError

from llmft.checkpoint.run_folder import RunFolder
from llmft.config.durations import Duration
from llmft.distributed.agreement import on_first_rank
from llmft.distributed.topology import Channel
from llmft.errors import CheckpointError
from llmft.io import console
from llmft.training.task import Cutoff, Task

NAME = "sweep.json"
_ROUNDING_TOLERANCE = 2e-5


class Verdict(BaseModel):
    name: str
    step: int
    eval_loss: float | None
    """This is None if the loss was not finite."""
    goes_on: bool
    eval_fingerprint: str | None = None
    """The fingerprint of the eval data that gave the loss. Only losses on the same data are compared."""


class Verdicts(BaseModel):
    halvings: list[dict[str, Verdict]]
    """Each halving's verdicts. The key is `run_id`, so that none applies to an adapter that has started anew."""


def read_verdicts(folder: RunFolder) -> Verdicts:
    try:
        verdicts = Verdicts.model_validate_json(folder.read_file(NAME) or b'{"halvings": []}')
    except ValidationError:
        raise CheckpointError(f"{folder.record.path_of(NAME)} is damaged. Restore it, or remove it.") from None
    # An adapter that was stopped without a loss may only have failed, so it is judged again.
    for halving in verdicts.halvings:
        for run_id, verdict in list(halving.items()):
            if verdict.eval_loss is None and not verdict.goes_on:
                del halving[run_id]
    return verdicts


def best_first(losses: Sequence[float | None]) -> list[int]:
    """Returns the losses' indices, lowest loss first. Missing and non-finite losses come last.

    Losses that differ only by rounding keep their order, so that the ranking does not depend on the layout.
    """
    finite = {index: loss for index, loss in enumerate(losses) if loss is not None and math.isfinite(loss)}
    ties: list[list[int]] = []
    for index in sorted(finite, key=finite.__getitem__):
        if ties and math.isclose(finite[index], finite[ties[-1][-1]], rel_tol=_ROUNDING_TOLERANCE):
            ties[-1].append(index)
        else:
            ties.append([index])
    ranked = [index for tied in ties for index in sorted(tied)]
    return ranked + [index for index in range(len(losses)) if index not in finite]


class Halving:
    """The scheduler of a sweep."""

    def __init__(self, times: Sequence[Duration], folder: RunFolder, channel: Channel) -> None:
        self._times = times
        self._folder = folder
        self._channel = channel
        saved = Verdicts.model_validate(on_first_rank(channel, lambda: read_verdicts(folder).model_dump()))
        self._halvings = [*saved.halvings, *({} for _ in times)][: len(times)]
        self._steps: dict[Task, list[int]] = {}
        """For each task, the step of each halving."""

    def enter(self, task: Task, earlier_fingerprint: str | None) -> None:
        """Adds a task to the sweep, and applies the verdicts that it already has.

        `earlier_fingerprint` is that of the eval data in the task's checkpoint. It is used for verdicts without one.
        """
        steps = sorted(max(task.order.steps_in(time, task.total_steps), 1) for time in self._times)
        if steps and steps[-1] >= task.total_steps:
            console.notice(f"sweep.halve_at: step {steps[-1]:,} is not before the end, so that halving stops nothing")
        for verdicts, step in zip(self._halvings, steps, strict=True):
            if verdict := verdicts.get(_run_id(task)):
                verdict.eval_fingerprint = verdict.eval_fingerprint or earlier_fingerprint
                _carry_out(verdict, task)
                if verdict.step != step:
                    console.notice(f"sweep.halve_at: the halving at step {verdict.step:,} stands, and is not repeated")
        self._steps[task] = steps
        task.ranked_at = steps

    def __call__(self, running: Sequence[Task]) -> list[Task]:
        """Returns the tasks that take the next step. Collective."""
        free = [task for task in running if not task.is_done and not self._must_wait(task)]
        return [task for task in free if not task.is_done]  # `_must_wait` may have decided a halving that ended some

    def _must_wait(self, task: Task) -> bool:
        return any(
            task.progress.step >= step and self._is_to_be_judged(task, index) and not self._decide(index)
            for index, step in enumerate(self._steps[task])
        )

    def _is_to_be_judged(self, task: Task, index: int) -> bool:
        earlier = filter(None, (verdicts.get(_run_id(task)) for verdicts in self._halvings[:index]))
        return _run_id(task) not in self._halvings[index] and all(verdict.goes_on for verdict in earlier)

    def _decide(self, index: int) -> bool:
        """Decides a halving, or returns False if some adapter has not reached it yet.

        An adapter that joins the sweep later is ranked together with those that were already judged.
        """
        verdicts = self._halvings[index]
        due_at = {task: steps[index] for task, steps in self._steps.items()}
        unjudged = [task for task in due_at if self._is_to_be_judged(task, index)]
        if not all(task.is_done or task.progress.step >= due_at[task] for task in unjudged):
            return False
        losses = {task: _loss_of(task) for task in unjudged}
        for task in due_at:
            verdict = verdicts.get(_run_id(task))
            if verdict and verdict.eval_fingerprint in {_fingerprint(other) for other in unjudged}:
                losses[task] = verdict.eval_loss
        if outdated := [task.name for task in due_at if _run_id(task) in verdicts and task not in losses]:
            console.notice(
                f"the eval data has changed since halving {index + 1} judged {', '.join(outdated)}, so new settings "
                "are compared only with each other there. The final ranking has all of them on today's data"
            )
        # A task that has failed counts as the worst, so that it pushes no other task out.
        contenders = [task for task in due_at if task in losses]
        kept = math.ceil(len(contenders) / 2)
        stopped = []
        for place, position in enumerate(best_first([losses[task] for task in contenders])):
            task = contenders[position]
            if task in unjudged and not task.failure:
                if place >= kept and not task.is_done:
                    stopped.append(task.name)
                verdicts[_run_id(task)] = Verdict(
                    name=task.name,
                    step=max(due_at[task], task.progress.step),
                    eval_loss=losses[task],
                    goes_on=place < kept,
                    eval_fingerprint=_fingerprint(task),
                )
                _carry_out(verdicts[_run_id(task)], task)
        content = Verdicts(halvings=self._halvings).model_dump_json(indent=1).encode()
        on_first_rank(self._channel, lambda: self._folder.write_file(NAME, content))
        console.say(f"Halving {index + 1} of {len(self._halvings)} stops {', '.join(stopped) or 'none'}")
        return True


def _loss_of(task: Task) -> float | None:
    loss = task.progress.eval_loss
    if not task.is_done and task.progress.current_eval_loss is None:  # it has resumed at this very step
        with task.on_its_own():
            results = {
                label: task.evaluator.evaluate(task.eval_sources[label], task.progress.step).metrics
                for label in task.eval_weights
            }
            loss = task.as_eval_loss(results)
    return loss if not task.failure and loss is not None and math.isfinite(loss) else None


def _carry_out(verdict: Verdict, task: Task) -> None:
    if not verdict.goes_on and task.cutoff is None:
        task.cutoff = Cutoff(verdict.step, "it was in the worse half")


def _run_id(task: Task) -> str:
    return task.checkpoints.identity.run_id


def _fingerprint(task: Task) -> str | None:
    return task.checkpoints.identity.eval_fingerprint
