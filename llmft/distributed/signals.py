"""SIGTERM, Ctrl-C and a closed terminal ask a run to stop after its step. A second Ctrl-C stops it at once."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_received: list[int] = []


@contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    """Sends the stop signals to `handler`. SIGHUP stays ignored under nohup."""
    if threading.current_thread() is not threading.main_thread():  # Python delivers signals only there
        yield
        return

    def handle(number: int, frame: Any) -> None:
        handler(number)

    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and is_under_nohup)]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextmanager
def deferred() -> Iterator[None]:
    """Records the stop signals instead of acting on them, so that the training loop can ask for them."""
    _received.clear()
    with handled_by(_record):
        yield


def received() -> list[bool]:
    """For each of `STOP_SIGNALS`, whether this process has received it."""
    return [number in _received for number in STOP_SIGNALS]


def first_of(received_by_any_rank: Sequence[bool]) -> int:
    """The number of the first of `STOP_SIGNALS` that some rank has received, or 0 if there is none."""
    for number, was_received in zip(STOP_SIGNALS, received_by_any_rank, strict=True):
        if was_received:
            return int(number)
    return 0


def _record(number: int) -> None:
    if number == signal.SIGINT and number in _received:
        os._exit(128 + number)
    _received.append(number)
    if len(_received) == 1 and os.environ.get("LOCAL_RANK", "0") == "0":
        print("\nStopping after this step, with a checkpoint. Ctrl-C again stops at once.", file=sys.stderr)


def _obey_signals_again() -> None:
    """Removes our handlers in a process that a reward or a plug-in forks, as a pool ends its workers with SIGTERM."""
    for number in STOP_SIGNALS:
        if getattr(signal.getsignal(number), "__module__", None) == __name__:
            signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)


os.register_at_fork(after_in_child=_obey_signals_again)
