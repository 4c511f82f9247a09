"""Shows how far a long piece of work is, on standard error: a bar on a terminal, and a line now and then elsewhere."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from llmft import console

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def showing_progress(doing: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of rows that have just been done."""
    if sys.stderr.isatty() and os.environ.get("RANK", "0") == "0":
        columns = (TextColumn(console.printable(doing), markup=False), BarColumn(20), MofNCompleteColumn())
        with Progress(*columns, TimeRemainingColumn(), console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=total, completed=done)
            yield lambda rows: bar.advance(task, rows)
        return
    last_line = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, last_line
        done += rows
        if done == total or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            console.remark(doing, f"{done:,}/{total:,}")

    yield advance
