"""Runs the user's functions side by side, each with a time limit, and so that no way of failing can end the process.

Coroutines share one event loop in a thread of its own, since a client or a semaphore belongs to the loop that first
used it. Plain functions get threads. All of these are daemons, so that one that hangs does not keep the process alive.
"""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

RETRY_SECONDS: tuple[float, ...] = (0.5, 1.5, 4.0, 9.0)
"""The waits before each further try of something that has failed, such as a call of a remote judge."""

T = TypeVar("T")


class TimedOut(BaseException):
    """This is not an `Exception`, since the user's code may catch those."""


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


def on_the_loop(coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # asyncio lets these out of a task that the user has started
                loop.run_forever()

    threading.Thread(target=run, name="llmft-async", daemon=True).start()
    return loop


class Worker:
    """A thread that calls one function after another. An object such as a database connection must stay on one."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Outcome]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="llmft-worker", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Any]) -> "Future[Outcome]":
        future: Future[Outcome] = Future()
        future.set_running_or_notify_cancel()  # so that whoever stops waiting for it cannot cancel it
        self._jobs.put((function, future))
        return future

    def close(self) -> None:
        """Ends the thread once it has done its work."""
        self._jobs.put(None)

    def interrupt(self) -> None:
        """Raises `TimedOut` in the running function. An endless loop would otherwise slow down all of training."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(TimedOut))

    def _run(self) -> None:
        while True:
            with suppress(TimedOut):  # the interruption may come just after its function has returned
                if (job := self._jobs.get()) is None:
                    return
                function, future = job
                try:
                    outcome = Outcome(function())
                except BaseException as error:
                    outcome = Outcome(error=error)
                future.set_result(outcome)


async def call(function: Callable[[], Any], timeout: float, worker: Worker | None = None) -> Outcome:
    """Calls a function, which may be async, on `worker` or else on a new thread."""
    thread = worker or Worker()
    try:
        future = asyncio.wrap_future(thread.submit(function))
        if not (await asyncio.wait([future], timeout=timeout))[0]:
            thread.interrupt()
            return Outcome(error=TimedOut())
        outcome = future.result()
        return await awaited(outcome.value, timeout) if inspect.isawaitable(outcome.value) else outcome
    finally:
        if worker is None:
            thread.close()


async def awaited(awaitable: Awaitable[Any], timeout: float) -> Outcome:
    """Returns the awaitable's value or its error, which is `TimedOut` if it takes longer than `timeout`."""

    async def outcome() -> Outcome:
        try:
            return Outcome(await awaitable)
        except BaseException as error:
            return Outcome(error=error)

    task = asyncio.ensure_future(outcome())
    if (await asyncio.wait([task], timeout=timeout))[0]:
        return task.result()
    task.cancel()  # This is not waited for, since the user's code may ignore it.
    return Outcome(error=TimedOut())


def may_pass(error: BaseException, tries: int) -> bool:
    """Whether the error may be temporary, and so worth another try. One that looks like a bug is retried only once."""
    is_like_a_bug = isinstance(error, TypeError | NameError | AttributeError | LookupError | ImportError)
    return isinstance(error, Exception) and tries <= (1 if is_like_a_bug else len(RETRY_SECONDS))


def seconds_before_retry(tries: int) -> float:
    return RETRY_SECONDS[tries - 1]


async def with_retries(attempt: Callable[[], Awaitable[Outcome]]) -> Outcome:
    tries = 1
    while (outcome := await attempt()).error and may_pass(outcome.error, tries):
        await asyncio.sleep(seconds_before_retry(tries))
        tries += 1
    return outcome
