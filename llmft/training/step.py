"""Takes one step of several tasks at once. Their examples share microbatches wherever the engine allows it."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Self

from llmft.engine.sampling import Generation, Request
from llmft.rollouts.player import Rounds
from llmft.training.feeds import StepData
from llmft.training.task import Task
from llmft.types.microbatch import Microbatch

_Steps = tuple[tuple[Task, int], ...]
"""Tasks that share passes, each with the step that it takes."""


class _Prepared(NamedTuple):
    data: list[StepData]
    """One item for each task."""
    microbatches: list[Microbatch]


class Stepper:
    """Takes steps, and reads and packs the next step in a background thread while the current one runs.

    A step whose examples are sampled from the model cannot be read ahead, since it needs the updated weights.
    """

    def __init__(self) -> None:
        self._background = ThreadPoolExecutor(1, "llmft-steps")
        self._upcoming: dict[_Steps, Future[_Prepared]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._background.shutdown(cancel_futures=True)

    def step(self, tasks: Sequence[Task], flags: Callable[[], list[bool]]) -> list[bool]:
        """Takes a step of each task, and leaves its metrics in `task.unlogged` unless the task fails. Collective.

        Returns, for each of `flags`, whether any rank has raised it. The flags are read as late as possible.
        """
        started = time.perf_counter()
        prefetched = self._upcoming
        self._upcoming = {}
        by_kind: dict[Hashable, list[Task]] = defaultdict(list)
        for task in tasks:
            by_kind[task.engine.pass_kind(task.objective, task.updater.head)].append(task)
        raised = [False] * len(flags())
        try:
            for group in by_kind.values():
                if any(task.feed.depends_on_weights for task in group):
                    sampled = _read_now(group)
                    group = list(sampled)
                    if not group:
                        continue
                    prepared = _pack(group, list(sampled.values()))
                else:
                    prepared = self._read(tuple((task, task.progress.step) for task in group), prefetched)
                raised = list(map(max, raised, _step_together(group, prepared, flags)))
        finally:  # after a crash, the steps that were taken are still logged and saved
            seconds = time.perf_counter() - started
            for task in tasks:
                if task.unlogged:
                    task.unlogged["step_seconds"] = seconds
        return raised

    def _read(self, steps: _Steps, prefetched: dict[_Steps, Future[_Prepared]]) -> _Prepared:
        prepared = (prefetched.pop(steps, None) or self._background.submit(_prepare, steps)).result()
        # This assumes that the same tasks go on. If one stops early or has to wait, the next step is prepared again.
        if following := tuple((task, step + 1) for task, step in steps if step + 1 < task.total_steps):
            self._upcoming[following] = self._background.submit(_prepare, following)
        return prepared


def _read_now(tasks: list[Task]) -> dict[Task, StepData]:
    """Reads each task's step in this thread. A task whose feed fails, as when a reward function raises, is left out."""
    sampler = next(task.sampler for task in tasks if task.feed.depends_on_weights)
    rounds: dict[Task, Rounds[StepData]] = {}
    requests: dict[Task, list[Request]] = {}
    data: dict[Task, StepData] = {}

    def advance(task: Task, samples: list[list[Generation]] | None) -> None:
        """Starts the task's feed, or sends it its samples. The feed then asks for more, or returns the step's data."""
        with task.on_its_own():
            try:
                if samples is None:
                    rounds[task] = task.feed.rounds(task.progress.step)
                    requests[task] = next(rounds[task])
                else:
                    requests[task] = rounds[task].send(samples)
            except StopIteration as end:
                data[task] = end.value

    for task in tasks:
        advance(task, None)
    while requests:  # all tasks' requests of a round go to the sampler together
        asked = requests.copy()
        requests.clear()
        samples = iter(sampler.sample(list(chain.from_iterable(asked.values()))))
        for task, task_requests in asked.items():
            advance(task, [next(samples) for _ in task_requests])
    return {task: data[task] for task in tasks if task in data}


def _prepare(steps: _Steps) -> _Prepared:
    first_task, _ = steps[0]
    first_task.engine.topology.use_device()  # without this, the background thread would use the first GPU
    return _pack([task for task, _ in steps], [task.feed.step(step) for task, step in steps])


def _pack(tasks: list[Task], data: list[StepData]) -> _Prepared:
    by_adapter = {task.engine.adapter: step.examples for task, step in zip(tasks, data, strict=True)}
    return _Prepared(data, tasks[0].engine.batch(by_adapter))


def _step_together(tasks: list[Task], prepared: _Prepared, flags: Callable[[], list[bool]]) -> list[bool]:
    """Computes all the tasks' gradients in shared passes, and updates each task. Returns the flags of all ranks."""
    data = [
        step if step.is_annotated else replace(step, examples=task.objective.annotated(step.examples, task.policy))
        for task, step in zip(tasks, prepared.data, strict=True)
    ]
    losses = [task.updater.loss(step.examples, task.progress) for task, step in zip(tasks, data, strict=True)]
    all_gradients = tasks[0].engine.gradients(prepared.microbatches, losses, flags())
    for task, step, gradients in zip(tasks, data, all_gradients, strict=True):
        # Some kernels let NaN spread to a microbatch's other examples. So a task whose gradients are not finite after
        # a shared pass computes them again, alone.
        is_conclusive = gradients.is_finite or gradients.failure or len(tasks) == 1
        with task.on_its_own():
            task.step(step, gradients if is_conclusive else None)
    return all_gradients[0].flags
