"""Defines a row as a file holds it, the ways in which one can fail, and the limits on its size."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 8_000_000
MAX_DEPTH = 64
MAX_MESSAGES = 5_000
MAX_COLUMNS = 16_384  # This is Excel's limit too.
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
TOO_WIDE = f"the row has more than the limit of {MAX_COLUMNS:,} columns. Keep only those that you need."

HeaderTest = Callable[[Iterable[str]], bool]
"""Tells whether a set of column names is one that llmft can train on."""


@dataclass(frozen=True)
class ReadOptions:
    """What the recipe says about how to read its files."""

    is_header: HeaderTest | None = None
    """This is None when a `preprocessing_fn` reads the rows, since that may take any columns."""
    encoding: str | None = None
    delimiter: str | None = None
    sample_by: str | None = None
    names_columns: bool = False
    """Whether the recipe's `columns` names any that a plain text file would not have, which makes `.txt` a table."""
    splits_documents: bool = False
    """Whether long texts are cut into pieces, so that a document may be longer than the limit for a row."""


class BadRow(Exception):
    """A malformed row. The message gives the cause and the fix; whoever catches it adds the place."""


class EmptyRow(Exception):
    """A well-formed row with nothing in its prompt or its answer."""


class UnreadableCell(str):
    """Stands for a cell that has no value, such as a formula's error, and says why. Its row is bad if it is used."""


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a data file, with its cells by column name."""

    place: str
    """Where the row is, for messages, as in `train.jsonl, line 7`."""
    content: dict[str, Any] | BadRow
    """A reader hands a fault on instead of raising it, so that it can go on to the next row."""
    folder: str = ""
    """The folder of the row's file, where the paths of its images start."""


class WrittenNumber(float):
    """A JSON number that remembers its spelling, so that `1.50` is not trained as `1.5`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.text


class ClassNumber(int):
    """A class of a `ClassLabel` column. It is learned as its name, and is still a number to a `preprocessing_fn`."""

    name: str

    def __new__(cls, number: int, name: str = "") -> "ClassNumber":
        """`name` has a default because `pickle` and `copy` pass only the number, and restore the name afterwards."""
        self = super().__new__(cls, number)
        self.name = name
        return self

    def __str__(self) -> str:
        return self.name


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses one that gives a key two values, of which `json` would keep the last."""
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = next((key for key, value in pairs if found[key] != value), None)
        if repeated is not None:
            raise BadRow(f"the key '{repeated}' appears twice, with different values. Keep one.")
    return found


def _parse_integer(text: str) -> int | WrittenNumber:
    if text == "-0" or len(text) > 4000:  # `int` would drop the sign of the one, and refuse the digits of the other.
        return WrittenNumber(text)
    return int(text)


JSON_DECODER = json.JSONDecoder(
    parse_float=WrittenNumber,
    parse_int=_parse_integer,
    parse_constant=lambda text: None if text == "NaN" else WrittenNumber(text),  # pandas writes NaN for a gap.
    object_pairs_hook=_without_repeats,
)


def parse_json(text: str) -> Any:
    """Parses JSON and keeps the spelling of its numbers.

    It raises `json.JSONDecodeError` for invalid JSON, and `BadRow` for a repeated key or nesting past the limit.
    """
    try:
        value = JSON_DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH:  # Fewer brackets cannot nest too deeply.
        check_depth(value)
    return value


def check_depth(value: Any) -> None:
    """Raises `BadRow` if lists and dicts are nested past the limit."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [child for children in nested for child in children]
    raise BadRow(TOO_DEEP)


def kind_of(value: Any) -> str:
    """Says what kind of value this is, in JSON's words."""
    if value is None:
        return "null"
    if isinstance(value, str):
        return "text"
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    if isinstance(value, list):
        return "a list"
    if isinstance(value, dict):
        return "an object"
    return f"of type {type(value).__name__}"


def excerpt(value: Any, length: int = 60) -> str:
    """Quotes the start of a value for a message."""
    text = str(value)
    return repr(text if len(text) <= length else text[:length] + "...")
