"""Rewards for GRPO, to be named as `llmft.rewards:exact_match`. This module is public.

Each gives 1 or 0, and judges only the answer's content, without its reasoning. `right_answers.py` says where a row's
right answer is found. A row that has none gets None.
"""

from typing import Any

from llmft.rewards.completions import as_json, calls_in, content_of
from llmft.rewards.math_checker import is_same_value
from llmft.rewards.right_answers import accepted_by_row, is_conversation, numbers_among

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
        verdicts = {is_same_value(answer, content_of(completion)) for answer in numbers_among(answers)} - {None}
        rewards.append(float(any(verdicts)) if verdicts else None)
    return rewards


def valid_json(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
    """The whole completion is a JSON object or array. A bare number or string would be too easy a way out."""
    return [float(as_json(content_of(completion)) is not None) for completion in completions]


def _matches(completion: Any, answer: Any) -> bool:
    if is_conversation(answer) and answer[-1].get("tool_calls"):
        return calls_in(completion) == calls_in(answer)
    if isinstance(answer, dict | list) and not is_conversation(answer):
        return bool(as_json(content_of(completion)) == answer)
    return content_of(completion).strip() == content_of(answer).strip()
