"""Follows a recipe's `${...}` references without resolving them, to refuse one that would fill the memory.

OmegaConf limits what YAML anchors expand to, but not what interpolations do.
"""

import re
from collections.abc import Iterator
from typing import Any

from llmft.errors import RecipeError

KeyPath = tuple[str, ...]

_MAX_SIZE = 16_000_000  # characters
_OVERHEAD = 400  # a value or an `oc.select` costs OmegaConf time, so each counts as this many characters


def interpolated_paths(node: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """The keys that some value refers to with `${...}`."""
    if isinstance(node, dict | list):
        for key, child in children(node):
            yield from interpolated_paths(child, (*path, key))
    elif isinstance(node, str):
        for dots, target in re.findall(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)(?![\w:])", node):
            yield (*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", target))


def require_bounded(keys: dict[str, Any]) -> None:
    """Add up the size that each value would have once resolved, and refuse the first that is too large.

    With `a: xx`, `b: ${a}${a}` and `c: ${b}${b}`, the size of `c` takes in that of `a` four times.
    """
    nodes = dict(walk(keys))
    sizes: dict[KeyPath, int] = {}

    def size_of(path: KeyPath) -> int:
        if path not in nodes:  # OmegaConf will report it, or use a default
            return 0
        if path in sizes:
            return sizes[path]
        sizes[path] = 0  # ends a cycle, which OmegaConf will report
        node = nodes[path]
        if isinstance(node, dict | list):
            size = sum(_OVERHEAD + size_of((*path, key)) for key, _ in children(node))
        else:
            text = _with_words_filled_in(str(node), nodes)
            size = len(re.sub(r"\$\{[^${}]*\}", "", text)) + _OVERHEAD * text.count("oc.select:")
            size += sum(size_of(where_written(target, nodes)) for target in interpolated_paths(text, path))
        if size > _MAX_SIZE:
            raise RecipeError(
                f"{'.'.join(path) or 'the recipe'} expands too far: its interpolations multiply. Write the values out."
            )
        sizes[path] = size
        return size

    size_of(())


def _with_words_filled_in(text: str, nodes: dict[KeyPath, Any]) -> str:
    """With `size: small`, turns `${rates.${size}}` into `${rates.small}`, which can be followed."""

    def fill_in(reference: re.Match[str]) -> str:
        value = nodes.get(tuple(reference[1].split(".")))
        is_word = isinstance(value, str | int) and re.fullmatch(r"[\w-]{1,100}", str(value))
        return str(value) if is_word else reference[0]

    return re.sub(r"\$\{([\w.-]+)\}", fill_in, text)


def where_written(target: KeyPath, nodes: dict[KeyPath, Any]) -> KeyPath:
    """With `b: ${a}`, the value of `b.x` is written at `a.x`."""
    for length in range(len(target)):
        parent, rest = target[:length], target[length:]
        value = nodes.get(parent)
        if isinstance(value, str) and (original := next(interpolated_paths(value, parent), None)):
            return where_written((*original, *rest), nodes)
    return target


def walk(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    yield path, node
    if isinstance(node, dict | list):
        for key, child in children(node):
            yield from walk(child, (*path, key))


def children(node: dict[Any, Any] | list[Any]) -> list[tuple[str, Any]]:
    pairs = node.items() if isinstance(node, dict) else enumerate(node)
    return [(str(key), child) for key, child in pairs]
