"""Finds the keys that a recipe's `${...}` references name, and limits how far those references may multiply.

OmegaConf limits what YAML anchors expand to. It has no such limit for interpolations, and no hook from which a
resolution could be stopped, so a recipe's size is estimated before OmegaConf sees it.
"""

import re
from collections.abc import Iterator
from typing import Any

from llmft.errors import RecipeError

KeyPath = tuple[str, ...]

_MAX_SIZE = 16_000_000  # characters
_OVERHEAD = 400  # a value or an `oc.select` costs OmegaConf time, so each counts as this many characters


def require_bounded(keys: dict[str, Any]) -> None:
    """Refuses a recipe that would fill the memory once it is resolved.

    A value counts as its own text plus each value that it names. Nothing is evaluated, so a computed key, as in
    `${rates.${size}}`, counts as the whole section that it looks into. A cap on the number of references would not do:
    forty values with two references each may be harmless, or may double a text forty times.
    """
    nodes = dict(walk(keys))
    sizes: dict[KeyPath, int] = {}
    begun: set[KeyPath] = set()
    largest = max((len(node) for node in nodes.values() if isinstance(node, str)), default=0)

    def size_of(path: KeyPath) -> int:
        nonlocal largest
        if path in sizes or path not in nodes:  # OmegaConf reports a missing key, or uses its default
            return sizes.get(path, 0)
        if path in begun:  # a value looks into its own section, where it may find the largest value so far
            return largest
        begun.add(path)
        node = nodes[path]
        if isinstance(node, dict | list):
            size = sum(_OVERHEAD + size_of((*path, key)) for key, _ in children(node))
        else:
            text = str(node)
            size = len(text) + _OVERHEAD * text.count("oc.select:")
            size += sum(size_of(where_written(target, nodes)) for target in interpolated_paths(text, path))
            size += largest * text.count("${${")  # a key that is computed from its start may lead anywhere
        if size > _MAX_SIZE:
            raise RecipeError(
                f"{'.'.join(path) or 'the recipe'} expands too far: its interpolations multiply. Write the values out."
            )
        sizes[path] = size
        largest = max(largest, size)
        return size

    size_of(())


def interpolated_paths(node: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """Yields each key that a value in `node` names with `${...}`. `path` is the place of `node` in the recipe."""
    for place, value in walk(node, path):
        if isinstance(value, str):
            for dots, target in re.findall(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)(?![\w:])", value):
                start = place[: -len(dots)] if dots else ()
                yield (*start, *re.findall(r"[\w-]+", target))


def where_written(target: KeyPath, nodes: dict[KeyPath, Any]) -> KeyPath:
    """Follows a section that only refers to another. With `b: ${a}`, the value of `b.x` is written at `a.x`."""
    for length in range(len(target)):
        parent = target[:length]
        value = nodes.get(parent)
        if isinstance(value, str) and (original := next(interpolated_paths(value, parent), None)):
            return where_written((*original, *target[length:]), nodes)
    return target


def walk(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields `node` and every section and value below it, each with its path."""
    yield path, node
    if isinstance(node, dict | list):
        for key, child in children(node):
            yield from walk(child, (*path, key))


def children(node: dict[Any, Any] | list[Any]) -> list[tuple[str, Any]]:
    pairs = node.items() if isinstance(node, dict) else enumerate(node)
    return [(str(key), child) for key, child in pairs]
