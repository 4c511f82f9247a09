"""Prints llmft's messages to the user. Only the first rank prints, so that nothing appears once per rank."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LISTENER: ContextVar[Callable[[str, str], object] | None] = ContextVar("listener", default=None)
# A password may hold any character, but a colon with digits and a slash after it is a port.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/]*)@")
_QUERY = re.compile(r"\b((?!s3:)[a-z][a-z0-9+]*://[^\s?]*)\?[^\s=]*=[^\s'\"]*")
_secrets: dict[str, str] = {}
_logs: list[Callable[[str], object]] = []
_status_widths: dict[TextIO, int] = {}


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Escapes control characters, so that text from a data file or a model cannot control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def keep_secret(keys_by_value: dict[str, str]) -> None:
    """From now on, errors and warnings show the key in place of each of these values."""
    _secrets.update(keys_by_value)


def without_secrets(text: str) -> str:
    """Hides secrets in a message that may quote a library or the user's code, which may in turn quote a setting."""
    for value in sorted(_secrets, key=len, reverse=True):
        text = text.replace(value, f"<{_secrets[value]}>")
    return without_credentials(text)


def without_credentials(text: str) -> str:
    """Takes the user, the password and the query, which may be a signature, out of each URL.

    >>> without_credentials("https://me:p@ss@host:5000/a.csv?sig=x and s3://bucket/part?.csv")
    'https://host:5000/a.csv and s3://bucket/part?.csv'
    """
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text)) if "://" in text else text


def say(text: str, is_logged: bool = True) -> None:
    if is_first_rank():
        erase_status()
        print(printable(text), flush=True)
        if is_logged:
            log(text)


def log(text: str) -> None:
    """Adds a line to the run's console log, without printing it."""
    for add in _logs:
        add(printable(text))


@contextmanager
def copied_to(add: Callable[[str], object]) -> Iterator[None]:
    """Inside the block, `add` also gets every message that any thread prints."""
    _logs.append(add)
    try:
        yield
    finally:
        _logs.remove(add)


def show_status(line: str, stream: TextIO) -> None:
    """Writes a line that the next status or message replaces. It needs no more of a screen than a carriage return."""
    print(f"\r{line:<{_status_widths.get(stream, 0)}}", end="", file=stream, flush=True)
    _status_widths[stream] = len(line)


def erase_status() -> None:
    while _status_widths:
        stream, width = _status_widths.popitem()
        print(f"\r{'':<{width}}\r", end="", file=stream, flush=True)


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Lines up cells in columns. `alignments` has `l` or `r` for each column. No cell is wrapped or cut.

    >>> print(table([["adapter", "steps"], ["[b]", "1,000"], ["日本", "7"]], "lr"))
    adapter  steps
    [b]      1,000
    日本         7
    """
    # rich is imported late, since every command imports this module, and `--help` should be quick.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for alignment in alignments:
        grid.add_column(justify="left" if alignment == "l" else "right", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=1_000_000, color_system=None, force_jupyter=False).print(grid, crop=False)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def labelled(label: str, *lines: str) -> str:
    """Formats a part of a command's summary. The parts are printed one by one, so all labels have one width."""
    return "\n".join(f"{'' if index else label:<11} {line}" for index, line in enumerate(lines))


def notice(text: str) -> None:
    """Says that something was changed, left out or done another way than the user may expect."""
    remark("notice", text)


def warn(text: str) -> None:
    """Says that something is probably wrong, although the run can go on."""
    remark("warning", text)


def remark(label: str, text: str) -> None:
    if listener := _LISTENER.get():
        with remarks_to(None):
            listener(label, text)
    elif is_first_rank():
        _to_stderr(f"{label}: {printable(text)}")
        log(f"{label}: {text}")


@contextmanager
def remarks_to(listener: Callable[[str, str], object] | None) -> Iterator[None]:
    """Sends this thread's notices and warnings to `listener(label, text)`, which may print them with `remark`."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def about(adapter: str) -> AbstractContextManager[None]:
    """Starts each of this thread's notices and warnings with an adapter's name."""
    return remarks_to(lambda label, text: remark(label, f"{adapter}: {text}"))


def report(error: BaseException) -> None:
    """Prints the error that has ended a command."""
    show_cursor = "\x1b[?25h" if sys.stderr and sys.stderr.isatty() else ""  # a progress bar may have been cut off
    _to_stderr(show_cursor + describe_ending(error))


def describe_ending(error: BaseException) -> str:
    label = "stopped" if getattr(error, "exit_status", 1) > 128 else "error"
    return f"{label}: {printable(str(error))}"


def _to_stderr(line: str) -> None:
    with suppress(OSError):  # even if nobody reads stderr, the exit status must still be the command's own
        erase_status()
        print(without_secrets(line), file=sys.stderr, flush=True)


def counted(count: float, noun: str) -> str:
    """Writes a number with a noun whose plural ends in s.

    >>> counted(1, "run"), counted(1200, "example")
    ('1 run', '1,200 examples')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
