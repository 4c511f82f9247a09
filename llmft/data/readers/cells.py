"""Converts a cell's value to the text to train on, or to the nested value that it spells."""

import ast
import datetime
import decimal
import json
import re
import warnings
from typing import Any

from llmft.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BadRow,
    UnreadableCell,
    excerpt,
    kind_of,
    parse_json,
)

_SURROGATE = re.compile("[\ud800-\udfff]")
_PYTHON_START = re.compile(r"\s*[\[{(][\s\[{(]*'")


def as_text(value: Any, name: str, longest: float = MAX_ROW_CHARACTERS) -> str:
    """Returns a cell as text, which is empty for a missing value. `name` is what an error calls the cell."""
    if isinstance(value, UnreadableCell):
        raise BadRow(str(value))
    if isinstance(value, str):
        if len(value) > longest:
            raise BadRow(TOO_LARGE)
        check_characters(value, name)
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise BadRow(f"{name} is {kind_of(value)}, not text. Write it as a string, or convert it in a preprocessing_fn.")


def as_truth(value: Any) -> bool | None:
    """Returns the boolean that a cell holds or spells, as a table's `TRUE` does, or None for any other value."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and (word := value.strip().lower()) in ("true", "false"):
        return word == "true"
    return None


def is_filled(value: Any) -> bool:
    """Tells whether a cell holds anything. A table spells an empty list as `[]`."""
    if isinstance(value, str | list | dict):
        return value not in ("", "[]", [], {})
    return value is not None


def check_characters(text: str, name: str) -> None:
    """Refuses a lone surrogate, which JSON can spell but a tokenizer cannot encode."""
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise BadRow(f"{name} holds half of a character, \\u{ord(found.group()):x}. Remove it, or add the other half.")


def from_json(value: Any, name: str) -> Any:
    """Parses `value` if it is a string, since tables and many exports hold a nested value as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(as_text(value, name))
    except json.JSONDecodeError as error:
        reason = error.msg
    if _PYTHON_START.match(value):  # pandas writes a list into a CSV file in Python's syntax.
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse_json(json.dumps(ast.literal_eval(value.strip())))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            pass
    raise BadRow(f"{name} should hold JSON, but {excerpt(value)} is not valid ({reason}). Mend it.")


def nested(value: Any) -> Any:
    """Returns the list or object that a string spells. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return from_json(value, "")
        except BadRow:
            return value
    return value
