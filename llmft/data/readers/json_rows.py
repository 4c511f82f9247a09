"""Reads rows from JSON Lines, a JSON array, or objects one after another. The content decides, not the file's name.

The standard library decodes every value, and only the brackets and commas between rows are read here. A streaming
parser would change what is trained: ijson gives `1E+3` for `1e3` and `?` for half of a character, and it stops at the
`NaN` that Python writes. Its errors name no line, either.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import IO, Any, Literal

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
_LONGEST_TOKEN = 16
"""An error within this many characters of the buffer's end may only be a word or an escape that was cut in two."""
_LENIENT_DECODER = json.JSONDecoder(parse_int=str)
"""This finds the end of a row that `JSON_DECODER` refuses, so that the rows after it can be read."""


def read_json(file: DataFile, is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]:
    """Yields the rows of a JSON file in any of its layouts."""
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
    """Returns the key of the rows, if the file is one object around a list of them, as in `{"data": [...]}`."""
    holds_rows: dict[str, bool] = {}
    is_whole_file = False
    syntax_error = None
    with file.text() as text:
        stream = _Stream(file, text)
        try:
            for key, items in stream.members():
                kinds = set(map(_kind_of_item, items))
                if "turn" in kinds:
                    return None
                holds_rows[key] = kinds == {"row"}
            is_whole_file = stream.is_at_end()
        except DataError as error:
            syntax_error = error

    is_too_large = stream.characters_read > MAX_ROW_CHARACTERS
    # A preprocessing_fn may want any keys, so it gets the object as one row unless that is past the limit.
    is_one_row = is_header(holds_rows) if is_header else not is_too_large
    if is_one_row:
        return None
    # A small broken object is left to be read as a bad row. A large one would only be called too long there.
    if syntax_error and is_too_large and stream.items_read > 1:
        raise syntax_error
    keys = [key for key in holds_rows if holds_rows[key]] if is_whole_file else []
    if len(keys) > 1 and is_too_large:
        raise DataError(f"{file.name} has rows under several keys: {', '.join(keys)}. Give each a file of its own.")
    return keys[0] if len(keys) == 1 else None


def _kind_of_item(item: Any) -> Literal["turn", "row", "other"]:
    """Tells a row from a turn of Gemini's `contents`, which is a list of objects too, but lies inside one row."""
    if isinstance(item, dict) and item.keys() - {"role"} == {"parts"}:
        return "turn"
    return "row" if isinstance(item, dict | BadRow) else "other"


def _is_json_lines(file: DataFile) -> bool:
    """Tells from the first two lines whether each line is a row, in which case a broken one can be skipped."""
    with file.text() as text:
        start = text.read(_CHUNK).lstrip()
    lines = (line.rstrip() for line in start.split("\n") if line.strip())
    first = next(lines, "")
    second = next(lines, "")
    if first.startswith("["):
        return bool(second) and first.endswith("]")
    if not first.startswith("{") or not first.endswith(("{", "[", ",")):
        return True
    # An unfinished first line is either a pretty-printed object or a broken row. The second line tells which: inside
    # an object it is indented, and in JSON Lines it starts the next row.
    return second.startswith("{") and not first.endswith("[")


def _lines(file: DataFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, BadRow):
            yield Row(f"{file.name}, line {number}", line)
        elif line.strip("\x1a \t\n\xa0"):  # DOS programs end a file with \x1a.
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
        self._file = file
        self._text = text
        self._buffer = ""
        self._position = 0  # This is the index in the buffer of the next character to read.
        self._line = 1
        self.characters_read = 0
        self.items_read = 0

    def rows(self) -> Iterator[Row]:
        """Yields each value at the top level, or its items if it is an array."""
        while character := self._peek():
            if character != "[":
                yield Row(f"{self._file.name}, line {self._line}", _as_row(self._value()))
                continue
            for line, item in self._items():
                yield Row(f"{self._file.name}, line {line} (item {self.items_read})", _as_row(item))

    def rows_under(self, wanted: str) -> Iterator[Row]:
        """Yields the items of the list that the file's one object has under the key `wanted`."""
        for key, items in self.members():
            if key == wanted:
                for number, item in enumerate(items, 1):
                    yield Row(f"{self._file.name}, item {number} of '{key}'", _as_row(item))

    def members(self) -> Iterator[tuple[str, Iterator[Any]]]:
        """Yields each key of the object that starts here, with the items of its value if that is a list."""
        if not self._take("{"):
            return
        while not self._take("}"):
            key = self._value()
            if not isinstance(key, str) or not self._take(":"):
                raise self._broken("a key in double quotes and a colon must come here")
            if self._peek() == "[":
                items = (item for _, item in self._items())
                yield key, items
                deque(items, maxlen=0)  # This passes over the items that the caller did not take.
            else:
                yield key, iter(())
                self._value()
            if not self._take(",") and self._peek() != "}":
                raise self._broken("a comma or the closing } is missing")

    def is_at_end(self) -> bool:
        return self._peek() in ("", "\x1a")

    def _items(self) -> Iterator[tuple[int, Any]]:
        """Yields each item of the array that starts here, with its line."""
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
            self._advance(self._position + 1)
        return is_next

    def _value(self) -> Any:
        """Consumes the next value and returns it, or a `BadRow` if it is valid JSON that llmft cannot take."""
        fault = None
        try:
            value, end = self._decode(JSON_DECODER)
        except BadRow as error:
            fault = error
            value, end = self._decode(_LENIENT_DECODER)
        written = self._buffer[self._position : end]
        self._advance(end)
        try:
            if written.count("[") + written.count("{") > MAX_DEPTH:
                check_depth(value)
        except BadRow as error:
            return error
        if len(written) > MAX_ROW_CHARACTERS:
            return BadRow(TOO_LARGE)
        return fault or self._file.fault_in(written) or value

    def _decode(self, decoder: json.JSONDecoder) -> tuple[Any, int]:
        """Returns the next value and the index of its end. It reads on while the buffer may have cut it short."""
        while True:
            try:
                value, end = decoder.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise DataError(f"{self._file.name}, line {self._line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_TOKEN
                if may_be_cut and len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    raise DataError(f"{self._file.name}, line {self._line}: {TOO_LARGE}") from None
                if not (may_be_cut and self._read_more()):
                    self._advance(error.pos)
                    raise self._broken(error.msg.removesuffix(" at")) from None
            else:
                if end < len(self._buffer) - 2 or not self._read_more():  # A number may go on after `1.` or `1e-`.
                    return value, end

    def _peek(self) -> str:
        """Skips whitespace, and returns the next character without consuming it. At the end it returns ""."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def _advance(self, to: int) -> None:
        """Consumes the buffer up to the index `to`, and counts the lines on the way."""
        self._line += self._buffer.count("\n", self._position, to)
        self.characters_read += to - self._position
        self._position = to

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long row is decoded few times. Returns False at the end."""
        more = self._text.read(max(_CHUNK, len(self._buffer) - self._position))
        if more:
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)

    def _broken(self, reason: str) -> DataError:
        return DataError(
            f"{self._file.name}, line {self._line}: not valid JSON: {reason}. Mend it there; the rows after it "
            "cannot be found, so it cannot be skipped."
        )
