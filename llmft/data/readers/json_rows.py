"""Rows from JSON Lines, a JSON array, or objects one after another. The content decides, not the file's name.

The standard library decodes every value. Only the brackets and commas between rows are read here, because streaming
parsers such as ijson cannot name a row's line, go on after a bad row, or keep a number's spelling.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from llmft.data.readers.files import DataFile
from llmft.data.readers.rows import (
    JSON_DECODER,
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    HeaderTest,
    Row,
    check_depth,
    kind_of,
    parse_json,
)
from llmft.data.tally import Tally
from llmft.errors import DataError

_CHUNK = 1 << 18
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")


def read_json(file: DataFile, is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]:
    if (key := _wrapper_key(file, is_header)) is not None:
        tally.tell(f"{file.name}: the rows are those under its key '{key}'")
        with file.text() as text:
            yield from _Stream(file, text).rows_under(key)
    elif _is_json_lines(file):
        yield from _lines(file)
    else:
        with file.text() as text:
            yield from _Stream(file, text).rows()


def _wrapper_key(file: DataFile, is_header: HeaderTest | None) -> str | None:
    """If the file is one object around a list of rows, as in `{"data": [...]}`, the key of that list."""
    holds_rows: dict[str, bool] = {}
    is_whole, broken = False, None
    with file.text() as text:
        stream = _Stream(file, text)
        try:
            for key, items in stream.members():
                kinds = set(map(_kind_of_item, items))
                if "turn" in kinds:
                    return None
                holds_rows[key] = kinds == {"row"}
            is_whole = stream.is_at_end()
        except DataError as error:
            broken = error
    # What is small enough may be one row, which a preprocessing_fn takes whole, and whose faults can be skipped.
    is_too_large = stream.characters_read > MAX_ROW_CHARACTERS
    if is_header(holds_rows) if is_header else not is_too_large:
        return None
    if broken and is_too_large and stream.items_read > 1:
        raise broken
    keys = [key for key in holds_rows if holds_rows[key]] if is_whole else []
    if len(keys) > 1 and is_too_large:
        raise DataError(f"{file.name} has rows under several keys: {', '.join(keys)}. Give each a file of its own.")
    return keys[0] if len(keys) == 1 else None


def _kind_of_item(item: Any) -> str:
    if isinstance(item, dict) and item.keys() - {"role"} == {"parts"}:  # of Gemini's `contents`, which is one row's
        return "turn"
    return "row" if isinstance(item, dict | BadRow) else "other"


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
            yield Row(f"{file.name}, line {number}", file.fault_in(line) or _parsed(line.rstrip("\n")))


def _parsed(line: str) -> dict[str, Any] | BadRow:
    try:
        return _as_row(parse_json(line))
    except json.JSONDecodeError as error:
        fix = "Each line must be one JSON object, with double quotes, and \\n for a line break."
        return BadRow(f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}. {fix}")
    except BadRow as fault:
        return fault


def _as_row(value: Any) -> dict[str, Any] | BadRow:
    if isinstance(value, dict | BadRow):
        return value
    return BadRow(f'the row is {kind_of(value)}, not an object. Name its parts, as in {{"messages": ...}}.')


class _Stream:
    """Decodes one row at a time, so that a large array needs no more memory than its largest row."""

    def __init__(self, file: DataFile, text: IO[str]) -> None:
        self._file, self._name, self._text = file, file.name, text
        self._buffer, self._at, self._line = "", 0, 1
        self.characters_read, self.items_read = 0, 0

    def rows(self) -> Iterator[Row]:
        while character := self._peek():
            if character != "[":
                yield Row(f"{self._name}, line {self._line}", _as_row(self._value()))
                continue
            for line, item in self._items():
                yield Row(f"{self._name}, line {line} (item {self.items_read})", _as_row(item))

    def rows_under(self, wanted: str) -> Iterator[Row]:
        for key, items in self.members():
            for number, item in enumerate(items if key == wanted else (), 1):
                yield Row(f"{self._name}, item {number} of '{key}'", _as_row(item))

    def members(self) -> Iterator[tuple[str, Iterator[Any]]]:
        """Each key of the object that starts here, with the items of its value if that is a list."""
        if not self._take("{"):
            return
        while not self._take("}"):
            key = self._value()
            if not isinstance(key, str) or not self._take(":"):
                raise self._broken("a key in double quotes and a colon must come here")
            if self._peek() == "[":
                items = (item for _, item in self._items())
                yield key, items
                deque(items, maxlen=0)  # passes over those that the caller did not want
            else:
                yield key, iter(())
                self._value()
            if not self._take(",") and self._peek() != "}":
                raise self._broken("a comma or the closing } is missing")

    def is_at_end(self) -> bool:
        return self._peek() in ("", "\x1a")

    def _items(self) -> Iterator[tuple[int, Any]]:
        """Each item of the array that starts here, with its line."""
        self._take("[")
        while not self._take("]"):
            if not self._peek():
                raise self._broken("the file ends before its closing ]. It may be cut short")
            self.items_read += 1
            yield self._line, self._value()
            if not self._take(",") and self._peek() not in ("]", ""):
                raise self._broken("a comma is missing before this row")

    def _take(self, character: str) -> bool:
        """Consumes this character if it comes next."""
        if is_next := self._peek() == character:
            self._advance(self._at + 1)
        return is_next

    def _value(self) -> Any:
        """Decodes the next value, or returns its `BadRow`. It reads on while the buffer may have cut it short."""
        decoder, fault = JSON_DECODER, None
        while True:
            try:
                value, end = decoder.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) - 2 or not self._read_more():  # a number may go on after `1.` or `1e-`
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
        return fault or self._file.fault_in(written) or value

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
        self.characters_read += to - self._at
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
