"""Rewards for GRPO, to be named as `llmft.rewards:exact_match`. Each gives 1 or 0. This module is public.

The right answer is taken from the first of these columns that a row has filled: `answer`, `solution`, `ground_truth`,
`response`, `completion` and `output`.
"""

import json
import re
from decimal import Decimal
from typing import Any

__all__ = ["exact_match", "final_number", "valid_json"]

_ANSWER_COLUMNS = ("answer", "solution", "ground_truth", "response", "completion", "output")
# A minus sign counts unless it follows a number or a bracket, as in 7-2.
_NUMBER = re.compile(r"((?<![\w)])[-\u2212]\$?)?(\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(\.\d+)?")


def exact_match(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
    """The completion is the answer, apart from white space at the ends."""
    pairs = zip(map(_text, completions), _answers(columns, len(completions)), strict=True)
    return [float(completion.strip() == answer.strip()) for completion, answer in pairs]


def final_number(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
    """The completion's last number is the answer's last number. 1,250 and 1250.0 are the same."""
    wanted = [_last_number(answer) for answer in _answers(columns, len(completions))]
    if None in wanted:
        raise ValueError("the row's answer has no number")
    return [float(_last_number(_text(own)) == number) for own, number in zip(completions, wanted, strict=True)]


def valid_json(prompts: list[Any], completions: list[Any], **columns: Any) -> list[float]:
    """The whole completion is a JSON object or array. A bare number or string would be too easy a way out."""
    return [float(_is_json(_text(completion))) for completion in completions]


def _text(value: Any) -> str:
    """A conversation's completion, and some data sets' answers, are lists of messages."""
    is_messages = isinstance(value, list) and value and isinstance(value[-1], dict) and "content" in value[-1]
    if is_messages:
        return str(value[-1]["content"])
    if isinstance(value, float):
        return f"{Decimal(repr(value)):f}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _answers(columns: dict[str, Any], count: int) -> list[str]:
    by_lowercase = {name.lower(): values for name, values in columns.items()}
    present = [by_lowercase[name] for name in _ANSWER_COLUMNS if name in by_lowercase]
    answers = [next((values[at] for values in present if values[at] not in (None, "")), None) for at in range(count)]
    if None in answers:
        raise ValueError(
            f"the row has no answer in a column named {', '.join(_ANSWER_COLUMNS)}; name yours with "
            "train_loader.dataset.columns.response"
        )
    return list(map(_text, answers))


def _last_number(text: str) -> Decimal | None:
    if not (numbers := _NUMBER.findall(text)):
        return None
    sign, whole, fraction = numbers[-1]
    return Decimal(f"{'-' if sign else ''}{whole.replace(',', '')}{fraction}")


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)  # int refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return False
