"""Progress bars. Every bar that llmft draws is made here, and a user's text in one stays text."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn

from llmft.io import console

_SECONDS_BETWEEN_LINES = 15
SECONDS_OF_SILENCE = 3
_announced: set[str] = set()


def make_bars(*more_columns: ProgressColumn, is_result: bool) -> Progress:
    """Each line shows its task's `title` field, its count, a bar and its description.

    Bars that are a command's result stay on standard output. Others go to standard error, and vanish when they end.
    """
    return Progress(
        TextColumn("{task.fields[title]}", markup=False),
        MofNCompleteColumn(),
        BarColumn(20),
        TextColumn("{task.description}", markup=False),
        *more_columns,
        console=Console(stderr=not is_result),
        transient=not is_result,
        redirect_stdout=is_result,
        refresh_per_second=2,
    )


@contextmanager
def showing_progress(doing: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of rows that have just been done.

    A terminal gets a bar. A file or a pipe gets a line now and then, if the total is known.
    """
    if sys.stderr.isatty() and console.is_first_rank():
        with make_bars(TimeRemainingColumn(), is_result=False) as bars:
            task = bars.add_task("", total=total, completed=done, title=console.printable(doing))
            yield lambda rows: bars.advance(task, rows)
        return
    last_line = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, last_line
        done += rows
        if total is not None and (done == total or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES):
            last_line = time.monotonic()
            console.remark(doing, f"{done:,}/{total:,}")

    yield advance


@contextmanager
def waiting_for(doing: str) -> Iterator[None]:
    """Says what is going on if the block takes long enough for the user to wonder. Each text is said only once."""

    def say() -> None:
        if doing not in _announced:
            _announced.add(doing)
            console.remark("starting", f"{doing} ...")

    timer = threading.Timer(SECONDS_OF_SILENCE, say)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
