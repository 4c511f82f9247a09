"""Calls the user's reward functions as TRL does, one group of samples at a time, and checks what they return."""

import copy
import inspect
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from llmft.errors import RecipeError, did_you_mean
from llmft.io.user_code import calling, describe, import_named
from llmft.rollouts.concurrency import Outcome, TimedOut, awaited, may_pass, on_the_loop, seconds_before_retry

LARGEST_VALUE = 1e30
"""The limit on a reward's magnitude. Sums and squares of larger values could overflow."""

Values = list[float | None]
"""Each sample's reward, or None where the function does not apply."""


class RewardFault(Exception):
    """A reward has failed. The message continues a sentence that starts with its name."""

    call = 0
    """Which of the calls has failed."""
    error: BaseException | None = None
    """What the function has raised, if it has."""


class RewardFunction:
    def __init__(
        self, name: str, timeout: float, key: str = "objective.rewards", model: Callable[..., Any] | None = None
    ) -> None:
        """Imports the function `name`, which the recipe gives under `key`. A reward `model` takes its place."""
        self.name = name
        self._key = key
        self._timeout = timeout
        self._function: Callable[..., Any] = model or import_named(name, key)
        self._signature = inspect.signature(self._function)
        parameters = self._signature.parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        self._takes = None if takes_any else set(parameters)
        self.is_async = inspect.iscoroutinefunction(self._function)

    def check_signature(self, arguments: Mapping[str, Any]) -> None:
        accepted = self._accepted(arguments)
        try:
            self._signature.bind(**accepted)
        except TypeError as error:
            unknown = next((name for name in self._signature.parameters if name not in arguments), "")
            raise RecipeError(
                f"{self._key}: {self.name}{self._signature} cannot be called: {error}."
                f"{did_you_mean(unknown, arguments)} Write it as `def {self.name.partition(':')[2]}(prompts, "
                "completions, **kwargs)`, and return a list with a number for each completion. It can take any of "
                f"these by name: {', '.join(arguments)}."
            ) from None

    def _accepted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if self._takes is None or name in self._takes}

    def start(self, arguments: Mapping[str, Any]) -> Callable[[], Values]:
        """Runs a plain function, or starts a coroutine. Returns what waits for the values, or raises `RewardFault`."""
        # Each function gets a copy, so that its edits reach no other.
        accepted = self._accepted(arguments).items()
        copies = {name: value if name == "environments" else copy.deepcopy(value) for name, value in accepted}
        try:
            with calling(self._fault), _time_limit(self._timeout):
                result = self._function(**copies)
        except RewardFault as fault:
            result = Outcome(error=fault)
        if inspect.isawaitable(result):
            result = on_the_loop(awaited(result, self._timeout))

        def values() -> Values:
            with calling(self._fault):
                outcome = self._outcome_of(result)
                if outcome.error:
                    raise outcome.error
                return checked(outcome.value, len(arguments["completions"]))

        return values

    def _outcome_of(self, result: Any) -> Outcome:
        if not isinstance(result, Future):
            return result if isinstance(result, Outcome) else Outcome(result)
        try:
            outcome: Outcome = result.result(self._timeout + 1)
        except TimeoutError:  # the coroutine blocks the loop, whose own clock has then stopped
            return Outcome(error=TimedOut())
        return outcome

    def _fault(self, error: BaseException) -> RewardFault:
        if isinstance(error, RewardFault):
            return error
        if isinstance(error, TimedOut):
            where = describe(error).partition(": ")[2]
            return RewardFault(f"did not return within dist_timeout, {self._timeout:g} seconds{where}")
        expects_messages = "string indices must be integers" in str(error)
        hint = "; completions are messages only where the row's prompt is" if expects_messages else ""
        fault = RewardFault(f"raised {describe(error)}{hint}")
        fault.error = error
        return fault


class Call(NamedTuple):
    function: RewardFunction
    arguments: Mapping[str, Any]


def run_calls(calls: Sequence[Call]) -> list[Values]:
    """Makes all calls, the async ones at the same time, and repeats those that raise. Raises `RewardFault`."""
    results: dict[int, Values] = {}
    tries = 0
    while waiting := [index for index in range(len(calls)) if index not in results]:
        if tries:
            time.sleep(seconds_before_retry(tries))
        tries += 1
        started = {i: calls[i].function.start(calls[i].arguments) for i in waiting if calls[i].function.is_async}
        for index in waiting:
            function, arguments = calls[index]
            try:
                results[index] = (started.get(index) or function.start(arguments))()
            except RewardFault as fault:
                if not (fault.error and may_pass(fault.error, tries)):
                    fault.call = index
                    raise
    return [results[index] for index in range(len(calls))]


def checked(result: Any, count: int) -> Values:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise RewardFault(f"returned {result!r:.80}, and not a list with a number for each completion")
    if len(values) != count:
        raise RewardFault(f"returned {len(values)} values for {count} completions")
    for value in values:
        try:
            is_fine = value is None or math.isfinite(value)
        except (TypeError, ValueError, OverflowError):
            is_fine = False
        if not is_fine:
            raise RewardFault(f"returned {value!r:.80}, which is not a finite number")
        if value is not None and abs(value) > LARGEST_VALUE:
            raise RewardFault(f"returned {value!r:.80}, which is beyond ±{LARGEST_VALUE:g}")
    return [None if value is None else float(value) for value in values]


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raises `TimedOut` inside the block once `seconds` have passed.

    Many checkers of maths set an alarm, so the reward must stay in the main thread, and SIGALRM must stay free. A
    watcher thread therefore interrupts it with SIGUSR2.
    """
    if threading.current_thread() is not threading.main_thread():  # Python delivers signals only there
        yield
        return
    has_returned = threading.Event()
    main_thread = threading.get_ident()

    def interrupt(number: int, frame: Any) -> None:
        if not has_returned.is_set():
            raise TimedOut

    def watch() -> None:
        wait = seconds
        while not has_returned.wait(wait):  # repeated, since a bare `except` in the reward may swallow the error
            signal.pthread_kill(main_thread, signal.SIGUSR2)
            wait = 0.01

    previous = signal.signal(signal.SIGUSR2, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_returned.set()
        watcher.join()
        signal.signal(signal.SIGUSR2, previous)
