"""What the model acts on in a rollout: tools, and an environment in the form of one of TRL's classes.

A `World` lasts for a run, and gives each rollout a `Session`. A session's methods run on the shared event loop.
"""

import asyncio
import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from llmft.data.chat.messages import Message
from llmft.errors import RecipeError, TaskFailure
from llmft.io.user_code import describe, import_named
from llmft.rollouts.concurrency import Outcome, TimedOut, Worker, call, on_the_loop, with_retries
from llmft.rollouts.tools import Result, Schema, name_of, require_distinct, run_tool, schema_of

MOST_CALLS = 16
"""How many of one answer's calls are run. A model that has gone wrong may repeat a call until it is cut off."""
_NOT_TOOLS = ("reset", "get_reward")


@dataclass(frozen=True)
class Feedback:
    results: list[Result]
    is_done: bool = False
    """Whether the environment has ended the rollout. A rollout also ends when its answer gets no results."""


class World:
    """A world of plain functions. Subclasses add an environment."""

    reward_name: str | None = None
    """The name under which the environment's own reward is logged, if it gives one."""
    has_state = False
    """Whether calls may change a reward. They are then run in order, and also after the last answer."""

    def __init__(self, tool_names: tuple[str, ...], timeout: float, patience: float) -> None:
        """`timeout` limits a call of a tool, and `patience` anything else that the environment does."""
        self.timeout = timeout
        self.patience = patience
        functions = [import_named(name, "objective.tools") for name in tool_names]
        self.schemas: list[Schema] = [schema_of(function, "objective.tools") for function in functions]
        self.functions = dict(zip(map(name_of, self.schemas), functions, strict=True))
        require_distinct(self.schemas)

    def session(self) -> "Session":
        return Session(self)

    def check_capacity(self, sessions: int) -> None:
        """Raises `RecipeError` if that many sessions cannot be open at once."""


class Session:
    """One rollout's use of a world."""

    environment: Any = None
    """What reward functions get in `environments`."""
    is_lost = False
    """Whether the rollout was broken off by something that says nothing about the model. It then gets no reward."""

    def __init__(self, world: World) -> None:
        self._world = world

    async def start(self, row: dict[str, Any], seed: int) -> str | None:
        """Returns what to add to the prompt. Raises `TaskFailure`. All rollouts of a group get the same seed."""
        return None

    async def respond(self, answer: Message) -> Feedback:
        calls = [call["function"] for call in answer.get("tool_calls", ())]
        runs = (self._call(call["name"], copy.deepcopy(call["arguments"])) for call in calls[:MOST_CALLS])
        results = [await run for run in runs] if self._world.has_state else await asyncio.gather(*runs)
        refusal = f"Only {MOST_CALLS} calls are run at a time."
        return Feedback([*results, *(Result.error(refusal, call["name"]) for call in calls[MOST_CALLS:])])

    async def finish(self) -> Any:
        """Returns the environment's reward, or None. Raises `TaskFailure`."""
        return None

    async def close(self) -> None:
        pass

    async def _call(self, name: str, arguments: dict[str, Any]) -> Result:
        if name not in self._world.functions:
            names = ", ".join(map(name_of, self._world.schemas))
            return Result.error(f"There is no tool {name:.60}. The tools are: {names}.", name[:60])
        return (await run_tool(self._world.functions[name], name, arguments, self._world.timeout))[0]


@dataclass(frozen=True)
class _Instance:
    environment: Any
    worker: Worker
    """The thread that has made the environment, and that calls all of its methods."""


class ClassWorld(World):
    """Each rollout has an instance of the class to itself. As in TRL, instances are made once and then reset."""

    has_state = True

    def __init__(self, name: str, tool_names: tuple[str, ...], timeout: float, patience: float) -> None:
        super().__init__(tool_names, timeout, patience)
        self.name = name
        self._factory: Callable[[], Any] = import_named(name, "objective.environment", "class")
        try:
            first = on_the_loop(self._make()).result()
        except TaskFailure as failure:
            raise RecipeError(f"objective.environment: {failure}") from None
        self.idle = [first]
        kind = type(first.environment)
        methods = [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith("_")]
        if "reset" not in methods:
            raise RecipeError(f"objective.environment: {name} needs a method `def reset(self, **row) -> str | None`.")
        self.methods = [method for method in methods if method not in _NOT_TOOLS]
        self.schemas += [schema_of(getattr(first.environment, tool), "objective.environment") for tool in self.methods]
        require_distinct(self.schemas)
        self.reward_name = kind.__name__ if "get_reward" in methods else None

    def session(self) -> "ClassSession":
        return ClassSession(self)

    async def take_instance(self) -> _Instance:
        return self.idle.pop() if self.idle else await self._make()

    async def _make(self) -> _Instance:
        worker = Worker()
        return _Instance(await self.call_or_fail(self._factory, worker, "its constructor"), worker)

    async def call_or_fail(self, function: Callable[[], Any], worker: Worker, what: str) -> Any:
        """Calls something without which there is no rollout, and tries again after an error."""
        outcome = await with_retries(partial(call, function, self.patience, worker))
        if outcome.error is None:
            return outcome.value
        raise TaskFailure(f"the environment {self.name} failed in {what}: {explain(outcome, self.patience)}")


class ClassSession(Session):
    _world: ClassWorld
    _instance: _Instance | None = None
    _has_hung = False
    """Whether a call has timed out. The instance's thread may then still be busy, so it is not used again."""

    async def start(self, row: dict[str, Any], seed: int) -> str | None:
        instance = await self._world.take_instance()
        self.environment = instance.environment
        copied_row = copy.deepcopy(row)
        observation = await self._world.call_or_fail(
            lambda: self.environment.reset(**copied_row), instance.worker, "reset"
        )
        self._instance = instance
        return None if observation is None else Result.of(observation, None).text

    async def finish(self) -> Any:
        assert self._instance is not None
        if not self._world.reward_name:
            return None
        if not self._has_hung:
            return await self._world.call_or_fail(self.environment.get_reward, self._instance.worker, "get_reward")
        return (await call(self.environment.get_reward, self._world.timeout)).value

    async def close(self) -> None:
        if self._instance and self._has_hung:
            self._instance.worker.close()
        elif self._instance:
            self._world.idle.append(self._instance)
        self._instance = None

    async def _call(self, name: str, arguments: dict[str, Any]) -> Result:
        if name not in self._world.methods:
            return await super()._call(name, arguments)
        assert self._instance is not None
        worker = None if self._has_hung else self._instance.worker
        result, outcome = await run_tool(getattr(self.environment, name), name, arguments, self._world.timeout, worker)
        self._has_hung |= isinstance(outcome.error, TimedOut)
        return result


def explain(outcome: Outcome, timeout: float) -> str:
    assert outcome.error is not None
    return f"no answer within {timeout:g} seconds" if isinstance(outcome.error, TimedOut) else describe(outcome.error)
