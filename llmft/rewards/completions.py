"""Reads the parts of a completion, or of a row's right answer, that rewards and metrics compare."""

import json
from typing import Any

from llmft.rewards.right_answers import as_text, is_conversation


def calls_in(answer: Any) -> list[tuple[str, Any]]:
    """Returns the name and arguments of each call of the last message. Data often has the arguments as JSON text."""
    calls = answer[-1].get("tool_calls") if is_conversation(answer) else None
    functions = (call.get("function", call) for call in calls or ())
    pairs = ((function.get("name"), function.get("arguments")) for function in functions)
    return [(name, as_json(arguments) if isinstance(arguments, str) else arguments) for name, arguments in pairs]


def content_of(completion: Any) -> str:
    """Returns what follows the reasoning. A completion that was cut off while it reasoned has given no answer."""
    return as_text(completion).rpartition("</think>")[2].partition("<think>")[0]


def as_json(text: str) -> dict[str, Any] | list[Any] | None:
    try:
        value = json.loads(text, parse_constant=int)  # int refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None
