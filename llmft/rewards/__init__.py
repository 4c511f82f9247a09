"""Rewards for GRPO, to be named as `llmft.rewards:exact_match`. This module is public.

Each gives 1 or 0, and judges only the answer's content, without its reasoning. `right_answers.py` says where a row's
right answer is found. A row that has none gets None.
"""

import json
from typing import Any

from llmft.rewards.math_checker import is_same_value
from llmft.rewards.right_answers import accepted_by_row, as_text, is_conversation, numbers_among

__all__ = ["exact_match", "final_number", "valid_json"]


def exact_match(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float | None]:
    """The completion is a right answer, apart from white space at the ends. It may be text, JSON or tool calls."""
    rows = zip(completions, accepted_by_row(columns, len(completions)), strict=True)
    return [
        float(any(_matches(completion, answer) for answer in answers)) if answers else None
        for completion, answers in rows
    ]


def final_number(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float | None]:
    """The completion's final number or expression has a right answer's value, as math-verify judges it."""
    rewards: list[float | None] = []
    for completion, answers in zip(completions, accepted_by_row(columns, len(completions)), strict=True):
        verdicts = {is_same_value(answer, _content(completion)) for answer in numbers_among(answers)} - {None}
        rewards.append(float(any(verdicts)) if verdicts else None)
    return rewards


def valid_json(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
    """The whole completion is a JSON object or array. A bare number or string would be too easy a way out."""
    return [float(_as_json(_content(completion)) is not None) for completion in completions]


def _matches(completion: Any, answer: Any) -> bool:
    if is_conversation(answer) and answer[-1].get("tool_calls"):
        return is_conversation(completion) and _calls(completion[-1]) == _calls(answer[-1])
    if isinstance(answer, dict | list) and not is_conversation(answer):
        return bool(_as_json(_content(completion)) == answer)
    return _content(completion).strip() == _content(answer).strip()


def _calls(message: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns each call's name and arguments. Data sets often hold the arguments as JSON text."""
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    pairs = ((function.get("name"), function.get("arguments")) for function in functions)
    return [(name, _as_json(arguments) if isinstance(arguments, str) else arguments) for name, arguments in pairs]


def _content(completion: Any) -> str:
    """Returns what follows the reasoning. A completion that was cut off while it reasoned has given no answer."""
    return as_text(completion).rpartition("</think>")[2].partition("<think>")[0]


def _as_json(text: str) -> dict[str, Any] | list[Any] | None:
    try:
        value = json.loads(text, parse_constant=int)  # int refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None
