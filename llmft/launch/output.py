"""Keeps a run independent of its terminal.

A background thread does the writing, so the run never waits for a reader. Output that cannot be written is dropped.
"""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from llmft.io import console

_MAX_QUEUED_WRITES = 100_000  # This many are kept for a reader that has stalled, such as a pager or a lost ssh session.
_writes: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()  # It is safe in a signal handler.


class _QueuedStream:
    def __init__(self, stream: TextIO, writer: threading.Thread, hides_secrets: bool) -> None:
        self._stream = stream
        self._writer = writer
        self._hides_secrets = hides_secrets

    def write(self, text: str) -> int:
        if self._hides_secrets:
            text = console.without_secrets(text)
        if not self._writer.is_alive():  # A library's logger may keep using this stream after `detached` has ended.
            return self._stream.write(text)
        if _writes.qsize() < _MAX_QUEUED_WRITES:
            _writes.put(lambda: print(text, end="", file=self._stream, flush=True))
        return len(text)

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def detached() -> Iterator[None]:
    """Inside the block, a background thread writes whatever is printed. Leaving the block waits for that thread."""
    writer = threading.Thread(target=_write_all, name="llmft-output", daemon=True)
    writer.start()
    out = cast(TextIO, sys.stdout and _QueuedStream(sys.stdout, writer, hides_secrets=False))
    # Libraries log to standard error, so that is where secrets are hidden.
    err = cast(TextIO, sys.stderr and _QueuedStream(sys.stderr, writer, hides_secrets=True))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        _writes.put(None)
        writer.join()


def wait_until_written(seconds: float) -> None:
    is_written = threading.Event()
    _writes.put(is_written.set)
    is_written.wait(seconds)


def abandon_if_broken() -> None:
    """Call this before exiting. On a broken stream, Python's last flush would fail and turn any status into 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _write_all() -> None:
    while write := _writes.get():
        # The pipe or terminal may be closed, the disk may be full, or a character may not be encodable.
        with suppress(OSError, ValueError):
            write()
