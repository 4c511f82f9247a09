"""Rows from JSON Lines, a JSON array, or objects one after another. The content decides, not the file's name."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from llmft.data.readers.files import DataFile, fault_in
from llmft.data.readers.rows import (
    JSON_DECODER,
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Row,
    check_depth,
    kind_of,
    parse_json,
)
from llmft.errors import DataError

_CHUNK = 1 << 18
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")


def read_json(file: DataFile) -> Iterator[Row]:
    if _is_json_lines(file):
        yield from _lines(file)
        return
    with file.text() as text:
        yield from _Stream(file.name, text).rows()


def _is_json_lines(file: DataFile) -> bool:
    with file.text() as text:
        start = text.read(_CHUNK).lstrip()
    first, *rest = islice((line for line in start.split("\n") if line.strip()), 3) if start else [""]
    if first.startswith("["):
        return bool(rest) and first.rstrip().endswith("]")
    # An unfinished first line is either a pretty-printed object or a broken row. The second line tells which: inside
    # an object it is indented, and in JSON Lines it starts the next row.
    is_open = first.startswith("{") and first.rstrip().endswith(("{", "[", ","))
    return not is_open or (bool(rest) and rest[0].startswith("{") and not first.rstrip().endswith("["))


def _lines(file: DataFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, BadRow):
            yield Row(f"{file.name}, line {number}", line)
        elif line.strip("\x1a \t\n\xa0"):
            yield Row(f"{file.name}, line {number}", fault_in(line) or _parsed(line.rstrip("\n")))


def _parsed(line: str) -> dict[str, Any] | BadRow:
    try:
        return _as_row(parse_json(line))
    except json.JSONDecodeError as error:
        fix = "Each line must be one JSON object, with double quotes, and \\n for a line break."
        return BadRow(f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}. {fix}")
    except BadRow as fault:
        return fault


def _as_row(value: Any) -> dict[str, Any] | BadRow:
    if isinstance(value, dict):
        return value
    return BadRow(f'the row is {kind_of(value)}, not an object. Name its parts, as in {{"messages": ...}}.')


class _Stream:
    """Decodes one row at a time, so that a large array needs no more memory than its largest row."""

    def __init__(self, name: str, text: IO[str]) -> None:
        self._name, self._text = name, text
        self._buffer, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Row]:
        number = 0
        while character := self._peek():
            if character != "[":
                yield Row(f"{self._name}, line {self._line}", self._value())
                continue
            self._advance(self._at + 1)
            while (character := self._peek()) != "]":
                if not character:
                    raise self._broken("the file ends before its closing ]. It may be cut short")
                number += 1
                yield Row(f"{self._name}, line {self._line} (item {number})", self._value())
                if self._peek() == ",":
                    self._advance(self._at + 1)
                elif self._peek() not in ("]", ""):
                    raise self._broken("a comma is missing before this row")
            self._advance(self._at + 1)

    def _value(self) -> dict[str, Any] | BadRow:
        """Decodes the next JSON value, reading more of the file for as long as the buffer may have cut it short."""
        decoder, fault = JSON_DECODER, None
        while True:
            try:
                value, end = decoder.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) or not self._read_more():
                    break
            except BadRow as error:  # The row is still JSON, so a lenient reading finds where it ends.
                decoder, fault = json.JSONDecoder(parse_int=str), error
            except RecursionError:
                raise DataError(f"{self._name}, line {self._line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if may_be_cut and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise DataError(f"{self._name}, line {self._line}: {TOO_LARGE}") from None
                if not (may_be_cut and self._read_more()):
                    self._advance(error.pos)
                    raise self._broken(error.msg.removesuffix(" at")) from None
        written = self._buffer[self._at : end]
        self._advance(end)
        try:
            if written.count("[") + written.count("{") > MAX_DEPTH:
                check_depth(value)
        except BadRow as error:
            return error
        if len(written) > MAX_ROW_CHARACTERS:
            return BadRow(TOO_LARGE)
        return fault or fault_in(written) or _as_row(value)

    def _peek(self) -> str:
        """Skips whitespace, and returns the next character without consuming it. At the end it returns ""."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._text.read(max(_CHUNK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _broken(self, reason: str) -> DataError:
        return DataError(
            f"{self._name}, line {self._line}: not valid JSON: {reason}. Mend it there; the rows after it cannot be "
            "found, so it cannot be skipped."
        )
