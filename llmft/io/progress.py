"""Progress bars. Every bar that llmft draws is made here, and a user's text in one stays text."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from llmft.io import console

_SECONDS_BETWEEN_LINES = 15
SECONDS_OF_SILENCE = 3
_BAR_WIDTH = 20
_DRAWS_PER_SECOND = 2
_announced: set[str] = set()


def can_show_bars(stream: TextIO) -> bool:
    return stream.isatty() or is_in_a_notebook()


def is_in_a_notebook() -> bool:
    """Jupyter sets this variable for its kernels, so the ranks that a kernel starts have it too."""
    return "JPY_PARENT_PID" in os.environ or "ipykernel.kernelapp" in sys.modules


class _NotebookBars(Progress):
    """Draws all bars on one line of plain text, which is the only thing that a notebook lets any process redraw.

    rich's own display needs ipywidgets, and cannot be reached from a rank's process.
    """

    def __init__(self, is_result: bool) -> None:
        super().__init__(disable=True, console=Console(force_jupyter=False))
        self._is_result = is_result
        self._drawn_at = 0.0

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        if time.monotonic() > self._drawn_at + 1 / _DRAWS_PER_SECOND:
            self._drawn_at = time.monotonic()
            console.show_status("  |  ".join(self._lines()), sys.stdout if self._is_result else sys.stderr)

    def stop(self) -> None:
        console.erase_status()
        if self._is_result:
            console.say("\n".join(self._lines()), is_logged=False)

    def _lines(self) -> Iterator[str]:
        for task in self.tasks:
            count = f"{task.completed:,.0f}" + (f"/{task.total:,.0f}" if task.total else "")
            bar = "█" * round(task.percentage / 100 * _BAR_WIDTH)
            yield f"{task.fields['title']} {count} {bar:░<{_BAR_WIDTH}} {task.description}"


def make_bars(*more_columns: ProgressColumn, is_result: bool) -> Progress:
    """Each line shows its task's `title` field, its count, a bar and its description.

    Bars that are a command's result stay on standard output. Others go to standard error, and vanish when they end.
    """
    if is_in_a_notebook():
        return _NotebookBars(is_result)
    return Progress(
        TextColumn("{task.fields[title]}", markup=False),
        MofNCompleteColumn(),
        BarColumn(_BAR_WIDTH),
        TextColumn("{task.description}", markup=False),
        *more_columns,
        console=Console(stderr=not is_result),
        transient=not is_result,
        redirect_stdout=is_result,
        refresh_per_second=_DRAWS_PER_SECOND,
    )


@contextmanager
def showing_progress(doing: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of rows that have just been done.

    A terminal or a notebook gets a bar. A file or a pipe gets a line now and then, if the total is known.
    """
    if can_show_bars(sys.stderr) and console.is_first_rank():
        with make_bars(TimeRemainingColumn(), is_result=False) as bars:
            task = bars.add_task("", total=total, completed=done, title=console.printable(doing))
            yield lambda rows: bars.update(task, advance=rows)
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
