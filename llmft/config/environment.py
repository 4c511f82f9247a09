"""Keeps what a recipe takes from `${oc.env:...}` out of the files that llmft writes, since it may be a secret."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llmft.config import yaml_parsing

_VARIABLE = re.compile(r"(?<!\\)\$\{\s*oc\.env:[^{}]*\}")
_ANY_USE = re.compile(r"(?<!\\)(\\\\)*\$\{\s*oc\.env:")
_NAMES_A_SET = re.compile(r"(_loader|\.(label|path|hf_name|dataset|mix))(\.\d+)?$")
_PLACEHOLDER = re.compile(r"FROM_ENVIRONMENT_(\d+)_")


class Unresolved(str):
    """The `${...}` expression that takes the place of a value that depends on the environment."""


def resolve_the_rest(written: dict[str, Any]) -> dict[str, Any]:
    """Resolves a recipe's keys without reading the environment.

    >>> resolve_the_rest({"a": "${oc.env:A}", "b": 1, "c": "${a} and ${b}", "d": "${b}"})
    {'a': '${oc.env:A}', 'b': 1, 'c': '${oc.env:A} and 1', 'd': 1}
    """
    # OmegaConf would read each variable, so it gets a numbered placeholder instead, which is swapped back afterwards.
    expressions: list[str] = []

    def placeholder_for(expression: str) -> str:
        expressions.append(expression)
        return f"FROM_ENVIRONMENT_{len(expressions) - 1}_"

    def hide(text: str) -> str:
        hidden = _VARIABLE.sub(lambda match: placeholder_for(match[0]), text)
        return placeholder_for(text) if _ANY_USE.search(hidden) else hidden

    def restore(text: str) -> str:
        if not _PLACEHOLDER.search(text):
            return text
        return Unresolved(_PLACEHOLDER.sub(lambda match: expressions[int(match[1])], yaml_parsing.literal(text)))

    resolved = yaml_parsing.resolve_each(_map_text(written, hide), otherwise=placeholder_for)
    return dict(_map_text(resolved, restore))


def public_labels(labels: Iterable[str], written: dict[str, Any]) -> dict[str, str]:
    """Returns, by label, the name under which each eval set may be stored.

    A label, or the file name that it defaults to, may come from the environment. Such a set gets a number instead.
    """
    keys = {key: value for key, value in leaves(resolve_the_rest(written)) if "_loader" in key}
    is_private = any(isinstance(value, Unresolved) and _NAMES_A_SET.search(key) for key, value in keys.items())
    given = {"eval", *(str(value) for key, value in keys.items() if key.endswith(".label"))}
    return {
        label: f"set {number}" if is_private and not given.issuperset(label.split("/")) else label
        for number, label in enumerate(labels, 1)
    }


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value that is not a section, with its dotted key. A list of plain values is one value."""
    if isinstance(node, list) and any(isinstance(item, dict | Unresolved) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, dict) and node:
        for key, child in node.items():
            yield from leaves(child, f"{path}.{key}".removeprefix("."))
    else:
        yield path, node


def _map_text(node: Any, change: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: _map_text(value, change) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_text(item, change) for item in node]
    return change(node) if isinstance(node, str) else node
