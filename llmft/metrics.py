"""Metrics for `eval_metrics`, to be named as `llmft.metrics:tool_name`. This module is public.

Each has a reward's signature, so it can also be one, and gives None for a turn that it does not apply to.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from llmft.rewards.completions import as_json, calls_in, content_of
from llmft.rewards.right_answers import accepted_by_row, is_conversation

__all__ = ["json_fields", "tool_arguments", "tool_decision", "tool_name"]

LogExtra = Callable[[str, list[float | None]], object]
_DEEPEST = 32
"""What is nested more deeply is compared as one value."""


def tool_decision(completions: list[Any], log_extra: LogExtra, **columns: Any) -> list[float | None]:
    """The model calls a tool if the data does, and only then. Each of the two cases is also reported alone."""
    pairs = list(_calls_beside_the_data(completions, columns))
    verdicts: list[float | None] = [float(bool(found) == bool(wanted)) for found, wanted in pairs]
    for name, should_call in (("should_call", True), ("should_decline", False)):
        cases = zip(verdicts, pairs, strict=True)
        log_extra(f"tool_decision/{name}", [one if bool(wanted) == should_call else None for one, (_, wanted) in cases])
    return verdicts


def tool_name(completions: list[Any], **columns: Any) -> list[float | None]:
    """Where the data calls tools, the model calls the same ones, in any order."""
    return [
        float(Counter(name for name, _ in found) == Counter(name for name, _ in wanted)) if wanted else None
        for found, wanted in _calls_beside_the_data(completions, columns)
    ]


def tool_arguments(completions: list[Any], **columns: Any) -> list[float | None]:
    """Where the data calls tools, the model calls the same ones with arguments that are equal as JSON."""
    return [
        float(Counter(found) == Counter(wanted)) if wanted else None
        for found, wanted in _calls_beside_the_data(completions, columns)
    ]


def json_fields(completions: list[Any], log_extra: LogExtra, **columns: Any) -> list[float | None]:
    """Where the data's answer is JSON, the share of the fields that are right. A missing or an added one is wrong.

    Each of the data's fields is also reported alone, as in `json_fields/items.price`.
    """
    shares: list[float | None] = []
    by_field: dict[str, list[float | None]] = defaultdict(lambda: [None] * len(completions))
    for at, answers in enumerate(accepted_by_row(columns, len(completions))):
        answer = answers[-1] if answers else ""
        if is_conversation(answer) or not isinstance(answer, dict | list):
            answer = as_json(content_of(answer))
        if answer is None:
            shares.append(None)
            continue
        wanted = dict(_fields(answer))
        written = as_json(content_of(completions[at]))
        found = {} if written is None else dict(_fields(written))
        verdicts = defaultdict(list)
        for path, value in wanted.items():
            verdicts[".".join(step for step in path if isinstance(step, str))].append(found.get(path) == value)
        for name, field_verdicts in verdicts.items():
            by_field[name][at] = sum(field_verdicts) / len(field_verdicts)
        shares.append(sum(map(sum, verdicts.values())) / len(wanted.keys() | found.keys()))
    for name, values in by_field.items():
        if name:
            log_extra("json_fields/" + re.sub(r"[^\w.-]", "_", name), values)  # trackers refuse other characters
    return shares


def _calls_beside_the_data(completions: list[Any], columns: dict[str, Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    """Yields each completion's calls and the data's. An agent's first answer is the one that the data has."""
    references = columns.get("response") or [None] * len(completions)
    for completion, reference in zip(completions, references, strict=True):
        yield _canonical_calls(completion[:1]), _canonical_calls(reference)


def _canonical_calls(answer: Any) -> list[tuple[str, str]]:
    return [(name, _canonical(arguments or {})) for name, arguments in calls_in(answer)]


def _fields(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """Yields the path and the canonical text of each leaf of a JSON value."""
    if value and isinstance(value, dict | list) and len(path) < _DEEPEST:
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(item, (*path, step))
    else:
        yield path, _canonical(value)


def _canonical(value: Any) -> str:
    """Writes equal JSON values as the same text: the order of keys does not count, 2.0 is 2, and true is not 1."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)
