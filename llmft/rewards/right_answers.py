"""Finds a row's right answers among the columns that a reward gets."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

NAMED_ANSWER = "named_answer"
"""The argument that holds the column which the recipe names as `columns.response`. Even an empty cell of it wins."""
COLUMNS = ("answer", "solution", "ground_truth", "reward_model", "response", "completion", "output")
"""If the recipe names no such column, a row's answer is in the first of these that it has filled."""
_MATHEMATICS = re.compile(r"\d|\\(?!text|math|boxed)[a-zA-Z]+|\b[a-z]\s*[-+*/^=]\s*[a-z]\b|π|∞")


def accepted_by_row(columns: dict[str, list[Any]], count: int) -> list[list[Any]]:
    return [accepted({name: values[at] for name, values in _answer_columns(columns).items()}) for at in range(count)]


def _answer_columns(columns: dict[str, Any]) -> dict[str, Any]:
    by_lowercase = {name.strip().lower(): value for name, value in columns.items()}
    return {name: by_lowercase[name] for name in (NAMED_ANSWER, *COLUMNS) if name in by_lowercase}


def accepted(row: dict[str, Any]) -> list[Any]:
    """Returns the answers that count as right. A list stands for each of its items, and for itself as JSON.

    >>> accepted({"solution": "It is 34.", "answer": ["34", "thirty-four"]})
    ['34', 'thirty-four', ['34', 'thirty-four']]
    >>> accepted({"reward_model": {"ground_truth": "34", "style": "MATH_v2"}})
    ['34']
    """
    for name, cell in _answer_columns(row).items():
        value = _ground_truth(cell, must_be_inside=name == "reward_model")
        if value in (None, "", []) or (isinstance(value, str) and value.isspace()):
            if name == NAMED_ANSWER and cell is not None:
                return []
        elif isinstance(value, list) and not is_conversation(value):
            return [*(item for item in value if item not in (None, "")), value]
        else:
            return [value]
    return []


def _ground_truth(cell: Any, must_be_inside: bool) -> Any:
    """verl keeps the answer in an object, as `{"ground_truth": ..., "style": ...}`. A table has that as JSON text."""
    if isinstance(cell, str) and '"ground_truth"' in cell:
        with suppress(ValueError):
            cell = json.loads(cell)
    if isinstance(cell, dict) and "ground_truth" in cell:
        return cell["ground_truth"]
    return None if must_be_inside else cell


def numbers_among(answers: list[Any]) -> list[str]:
    """Returns the answers that have a number or a formula. An object is never searched for one."""
    texts = (as_text(answer) for answer in answers if is_conversation(answer) or not isinstance(answer, dict | list))
    return [text for text in texts if _MATHEMATICS.search(text) and not re.match(r'\s*\{\s*["\']', text)]


def is_conversation(value: Any) -> bool:
    last = value[-1] if isinstance(value, list) and value else None
    return isinstance(last, dict) and ("content" in last or "role" in last)


def as_text(value: Any) -> str:
    """Returns a value as the text to compare. A conversation stands for its last answer."""
    if is_conversation(value):
        answers = [message for message in value if message.get("role", "assistant") == "assistant"]
        return str((answers or value)[-1].get("content") or "")
    if isinstance(value, float):
        return f"{Decimal(repr(value)):f}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
