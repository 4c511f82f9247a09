"""Keeps a run apart from its terminal. Output that cannot be written is dropped, and nothing waits for a reader."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from llmft.io import console

_MOST_WAITING = 100_000  # writes that are kept for a reader that has stalled, such as a pager or a lost ssh session
_writes: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()  # which a signal handler may use


class _QueuedStream:
    def __init__(self, stream: TextIO, writer: threading.Thread, hides_secrets: bool) -> None:
        self._stream, self._writer, self._hides_secrets = stream, writer, hides_secrets

    def write(self, text: str) -> int:
        if self._hides_secrets:
            text = console.without_secrets(text)
        if not self._writer.is_alive():  # a library's logger may keep this stream for good
            return self._stream.write(text)
        if _writes.qsize() < _MOST_WAITING:
            _writes.put(lambda: print(text, end="", file=self._stream, flush=True))
        return len(text)

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def detached() -> Iterator[None]:
    """In the block, a background thread writes whatever is printed. The block's end waits for it."""
    writer = threading.Thread(target=_write_all, name="llmft-output", daemon=True)
    writer.start()
    out = cast(TextIO, sys.stdout and _QueuedStream(sys.stdout, writer, hides_secrets=False))
    err = cast(TextIO, sys.stderr and _QueuedStream(sys.stderr, writer, hides_secrets=True))  # libraries log here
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
    """Call this before exiting. Python's own last flush would fail, and turn any exit status into 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _write_all() -> None:
    while write := _writes.get():
        with suppress(OSError, ValueError):  # a closed pipe or terminal, a full disk, or an unspellable character
            write()
