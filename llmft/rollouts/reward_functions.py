"""Calls the user's reward functions as TRL does, one group of samples at a time, and checks what they return."""

import asyncio
import copy
import inspect
import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from llmft.io.user_code import calling, describe, import_named

LARGEST_VALUE = 1e30
"""The limit on a reward's magnitude. Sums and squares of larger values could overflow."""


class RewardFault(Exception):
    """A reward function has failed. The message continues a sentence that starts with the function's name."""


class _TimedOut(BaseException):
    """This is not an `Exception`, since a reward function may catch those."""


class RewardFunction:
    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self._timeout = timeout
        self._function: Callable[..., Any] = import_named(name, "objective.rewards")
        parameters = inspect.signature(self._function).parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        self._takes = None if takes_any else set(parameters)

    def __call__(self, arguments: Mapping[str, Any]) -> list[float | None]:
        """Returns each sample's reward, or None where the function does not apply. Raises `RewardFault`."""
        accepted = {name: value for name, value in arguments.items() if self._takes is None or name in self._takes}
        with calling(self._fault), _time_limit(self._timeout):
            result = self._function(**copy.deepcopy(accepted))  # a copy, so that a function's edits reach no other
            if inspect.iscoroutine(result):
                result = _event_loop().run_until_complete(result)
            return _checked(result, len(arguments["completions"]))

    def _fault(self, error: BaseException) -> RewardFault:
        if isinstance(error, RewardFault):
            return error
        if isinstance(error, _TimedOut):
            where = describe(error).partition(": ")[2]
            return RewardFault(f"did not return within dist_timeout, {self._timeout:g} seconds{where}")
        expects_messages = "string indices must be integers" in str(error)
        hint = "; completions are messages only where the row's prompt is" if expects_messages else ""
        return RewardFault(f"raised {describe(error)}{hint}")


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves the whole run, since a reward's client or semaphore belongs to the loop that first used it."""
    return asyncio.new_event_loop()


def _checked(result: Any, count: int) -> list[float | None]:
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
    """Raises `_TimedOut` inside the block once `seconds` have passed.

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
            raise _TimedOut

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
