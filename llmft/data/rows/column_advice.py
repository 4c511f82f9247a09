"""Suggests a `columns` line from the columns' names, but only where the names leave no doubt."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache

from llmft.data.readers.rows import MAX_COLUMNS

# A column has a role if its name is one of the role's words; failing that, if one of them is a word of its name.
_WORDS = {
    "rejected": "rejected reject dispreferred non_preferred nonpreferred unpreferred bad worse negative loser losing",
    "chosen": "chosen accepted preferred good better positive winner winning",
    "prompt": "prompt question instruction query problem user",
    "response": "response completion answer output solution assistant target reply",
    "context": "context passage document article paragraph background story input",
}
_IF_NOTHING_BETTER = {"prompt": ("input", "text"), "response": ("label",), "context": ("text",)}
_NOT_CONTENT = re.compile(r"(.*_)?(id|ids|idx|index|score|rating|model|type|lang|language|start|length)|")
_ABOUT_A_DOCUMENT = re.compile(
    r"(.*_)?(url|uri|link|source|src|title|author|date|time|timestamp|at|year|meta|metadata|path|file|filename|name"
    r"|dump|domain|count|tokens|size|hash|licen[cs]e|split|subset|version)|unnamed:_\d+|column_\d+|__index_level_\d+__"
)


@lru_cache(maxsize=2 * MAX_COLUMNS)
def plain(name: object) -> str:
    """Normalises a column's name for comparison: in lower case, with underscores for spaces."""
    return "_".join(str(name).replace("\ufeff", "").lower().split())


def is_metadata(name: str) -> bool:
    """Whether corpora commonly have such a column beside their text, with nothing in it to learn."""
    return bool(_NOT_CONTENT.fullmatch(plain(name)) or _ABOUT_A_DOCUMENT.fullmatch(plain(name)))


def is_context(name: str) -> bool:
    """Whether the column is named like a passage that a question is about."""
    return plain(name).removesuffix("s") in _WORDS["context"].split()


def listed(names: Iterable[object]) -> str:
    names = [str(name)[:40] for name in names]
    if not names:
        return "none"
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def columns_line(mapping: dict[str, str]) -> str:
    return "`columns: {" + ", ".join(f"{field}: {_in_yaml(name)}" for field, name in mapping.items()) + "}`"


def suggest_columns(names: Iterable[str], pairs: bool) -> dict[str, str] | None:
    """Returns the column that holds each field, or None if that would be a guess."""
    left = [str(name) for name in names if not _NOT_CONTENT.fullmatch(plain(name))]
    answers = ("chosen", "rejected") if pairs else ("response",)
    found: dict[str, str] = {}
    # `rejected` goes first, so that `non_preferred_answer` is gone before `chosen` looks for `preferred`.
    for role in (*reversed(answers), "prompt", "context"):
        vaguely_named = [name for name in left if plain(name) in _IF_NOTHING_BETTER.get(role, ())]
        candidates = _named(left, _WORDS[role]) or vaguely_named
        if len(candidates) > 1:
            return None
        if candidates:
            found[role] = candidates[0]
            left.remove(candidates[0])
    if not pairs and found.keys() == {"prompt"} and len(left) == 1:
        found["response"] = left.pop()
    if not found.keys() >= {"prompt", *answers}:
        return None
    if "context" not in found:
        return {role: found[role] for role in ("prompt", *answers)}
    # Only Alpaca's fields have room for a passage beside the question.
    alpaca = {"instruction": found["prompt"], "input": found["context"]}
    if pairs:
        return alpaca | {role: found[role] for role in answers}
    return alpaca | {"output": found["response"]}


def _named(names: list[str], words: str) -> list[str]:
    exact = [name for name in names if plain(name) in words.split()]
    pattern = re.compile(rf"(?<![a-z])({words.replace(' ', '|')})(?![a-z])")
    return exact or [name for name in names if pattern.search(plain(name).replace("-", "_"))]


def _in_yaml(name: str) -> str:
    is_safe = name.isidentifier() and name.lower() not in ("no", "yes", "on", "off", "true", "false", "null")
    return name if is_safe else json.dumps(name, ensure_ascii=False)
