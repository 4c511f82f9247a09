"""SIGTERM and Ctrl-C ask a run to stop after its step. A second Ctrl-C stops it at once."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_received: list[int] = []


@contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python delivers signals only there
        yield
        return

    def handle(number: int, frame: Any) -> None:
        handler(number)

    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextmanager
def deferred() -> Iterator[None]:
    _received.clear()
    with handled_by(_note):
        yield


def received() -> list[bool]:
    """For each of `STOP_SIGNALS`, whether this process has had it."""
    return [number in _received for number in STOP_SIGNALS]


def first_of(received_by_any_rank: Sequence[bool]) -> int:
    """The signal's number, or 0."""
    return next((int(number) for number, came in zip(STOP_SIGNALS, received_by_any_rank, strict=True) if came), 0)


def _note(number: int) -> None:
    if number == signal.SIGINT and number in _received:
        os._exit(128 + number)
    if not _received and os.environ.get("LOCAL_RANK", "0") == "0":
        os.write(sys.stderr.fileno(), b"\nStopping after this step, with a checkpoint. Ctrl-C again stops at once.\n")
    _received.append(number)
