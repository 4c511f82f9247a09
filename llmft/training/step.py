"""Takes a step of each of some tasks. Their examples share microbatches wherever the engine allows it."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, Self

from llmft.training.feeds import StepData
from llmft.training.task import Task
from llmft.types.microbatch import Microbatch

_Steps = tuple[tuple[Task, int], ...]
"""Tasks that share passes, each with the step that it takes."""


class _Prepared(NamedTuple):
    data: list[StepData]
    """Each task's."""
    microbatches: list[Microbatch]


class Stepper:
    """Reads and packs the next step while this one runs, unless its examples are samples from the updated weights."""

    def __init__(self) -> None:
        self._background = ThreadPoolExecutor(1, "llmft-steps")
        self._upcoming: dict[_Steps, Future[_Prepared]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._background.shutdown(cancel_futures=True)

    def step(self, tasks: Sequence[Task], flags: Callable[[], list[bool]]) -> list[bool]:
        """Leaves each task's line in its `unlogged`, unless it fails. Collective.

        Returns, for each of `flags`, whether any rank has raised it. They are read as late as can be.
        """
        started, foreseen, self._upcoming = time.perf_counter(), self._upcoming, {}
        by_kind: dict[Hashable, list[Task]] = defaultdict(list)
        for task in tasks:
            by_kind[task.engine.pass_kind(task.objective, task.updater.head)].append(task)
        raised = [False] * len(flags())
        try:
            for together in by_kind.values():
                if any(task.feed.depends_on_weights for task in together):
                    sampled = _read_now(together)
                    if not (together := list(sampled)):
                        continue
                    prepared = _pack(together, list(sampled.values()))
                else:
                    prepared = self._read(tuple((task, task.progress.step) for task in together), foreseen)
                raised = list(map(max, raised, _step_together(together, prepared, flags)))
        finally:  # after a crash, the steps that were taken are still logged and saved
            seconds = time.perf_counter() - started
            for task in tasks:
                if task.unlogged:
                    task.unlogged["step_seconds"] = seconds
        return raised

    def _read(self, steps: _Steps, foreseen: dict[_Steps, Future[_Prepared]]) -> _Prepared:
        prepared = (foreseen.pop(steps, None) or self._background.submit(_prepare, steps)).result()
        # A task may also stop early, or have to wait. The next step is then prepared again.
        if following := tuple((task, step + 1) for task, step in steps if step + 1 < task.total_steps):
            self._upcoming[following] = self._background.submit(_prepare, following)
        return prepared


def _read_now(tasks: list[Task]) -> dict[Task, StepData]:
    """A task whose feed fails, as when a reward does, is left out."""
    data = {}
    for task in tasks:
        with task.on_its_own():
            data[task] = task.feed.step(task.progress.step)
    return data


def _prepare(steps: _Steps) -> _Prepared:
    steps[0][0].engine.topology.use_device()
    return _pack([task for task, _ in steps], [task.feed.step(step) for task, step in steps])


def _pack(tasks: list[Task], data: list[StepData]) -> _Prepared:
    by_adapter = {task.engine.adapter: step.examples for task, step in zip(tasks, data, strict=True)}
    return _Prepared(data, tasks[0].engine.batch(by_adapter))


def _step_together(tasks: list[Task], prepared: _Prepared, flags: Callable[[], list[bool]]) -> list[bool]:
    data = [
        replace(step, examples=task.objective.annotated(step.examples, task.policy))
        for task, step in zip(tasks, prepared.data, strict=True)
    ]
    losses = [task.updater.loss(step.examples, task.progress) for task, step in zip(tasks, data, strict=True)]
    found = tasks[0].engine.gradients(prepared.microbatches, losses, flags())
    for task, step, gradients in zip(tasks, data, found, strict=True):
        # Some kernels let NaN spread to a microbatch's other examples, so a task is judged only by a pass of its own.
        is_its_own = gradients.is_finite or gradients.failure or len(tasks) == 1
        with task.on_its_own():
            task.step(step, gradients if is_its_own else None)
    return found[0].flags
