"""Takes a step of each of some tasks. Their examples share microbatches wherever the engine allows it."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from llmft.examples import Example
from llmft.microbatch import Microbatch
from llmft.training.task import Task

_Steps = tuple[tuple[Task, int], ...]
"""Tasks that share passes, each with the step that it takes."""


class _Prepared(NamedTuple):
    examples: list[list[Example]]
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
            by_kind[task.engine.pass_kind(task.objective)].append(task)
        raised = [False] * len(flags())
        try:
            for together in by_kind.values():
                if any(task.rollouts for task in together):
                    sampled = _sample(together)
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


def _sample(tasks: list[Task]) -> dict[Task, list[Example]]:
    """A task whose reward fails is left out."""
    examples = {}
    for task in tasks:
        with task.on_its_own():
            examples[task] = task.sample_next_step() if task.rollouts else task.examples_of(task.progress.step)
    return examples


def _prepare(steps: _Steps) -> _Prepared:
    steps[0][0].engine.topology.use_device()
    return _pack([task for task, _ in steps], [task.examples_of(step) for task, step in steps])


def _pack(tasks: list[Task], examples: list[list[Example]]) -> _Prepared:
    by_adapter = {task.engine.adapter: own for task, own in zip(tasks, examples, strict=True)}
    return _Prepared(examples, tasks[0].engine.batch(by_adapter))


def _step_together(tasks: list[Task], prepared: _Prepared, flags: Callable[[], list[bool]]) -> list[bool]:
    examples = [task.objective.annotated(own, task.policy) for task, own in zip(tasks, prepared.examples, strict=True)]
    losses = [task.updater.loss(own, task.progress) for task, own in zip(tasks, examples, strict=True)]
    found = tasks[0].engine.gradients(prepared.microbatches, losses, flags())
    for task, own, gradients in zip(tasks, examples, found, strict=True):
        # Some kernels let NaN spread to a microbatch's other examples, so a task is judged only by a pass of its own.
        is_its_own = gradients.is_finite or gradients.failure or len(tasks) == 1
        with task.on_its_own():
            task.step(own, gradients if is_its_own else None)
    return found[0].flags
