"""Prints llmft's messages to the user. Only the first rank prints, so that nothing appears once per rank."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LISTENER: ContextVar[Callable[[str, str], object] | None] = ContextVar("listener", default=None)
# A password may hold any character, but a colon with digits and a slash after it is a port.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/]*)@")
_QUERY = re.compile(r"\b((?!s3:)[a-z][a-z0-9+]*://[^\s?]*)\?[^\s=]*=[^\s'\"]*")
_secrets: dict[str, str] = {}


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


def say(text: str) -> None:
    if is_first_rank():
        print(printable(text), flush=True)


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
    label = "stopped" if getattr(error, "exit_status", 1) > 128 else "error"
    show_cursor = "\x1b[?25h" if sys.stderr and sys.stderr.isatty() else ""  # a progress bar may have been cut off
    _to_stderr(f"{show_cursor}{label}: {printable(str(error))}")


def _to_stderr(line: str) -> None:
    with suppress(OSError):  # even if nobody reads stderr, the exit status must still be the command's own
        print(without_secrets(line), file=sys.stderr, flush=True)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
