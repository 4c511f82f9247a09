"""The `sweep` section, and the adapters that its grid stands for."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

from pydantic import field_validator

from llmft.config.durations import Duration, Time
from llmft.types.section import Section

Overrides = dict[str, Any]
"""Values by dotted key."""

_LONGEST_IN_A_NAME = 24


class Sweep(Section):
    grid: dict[str, tuple[Any, ...]]
    """Dotted keys, each with a list of values. Every combination is trained as an adapter."""
    halve_at: tuple[Time, ...] = ()
    """The times at which the worse half stops, by `best_by`."""

    @field_validator("grid")
    @classmethod
    def _has_distinct_values(cls, grid: dict[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
        if not grid:
            raise ValueError("it is empty; write a key with its values, as in optimizer.lr: [1.0e-4, 3.0e-4]")
        for key, values in grid.items():
            if not values:
                raise ValueError(f"{key} has no values; list some, or remove it")
            if len({json.dumps(value) for value in values}) < len(values):
                raise ValueError(f"{key} has a value twice; remove one")
        return grid

    @field_validator("halve_at", mode="before")
    @classmethod
    def _one_or_a_list(cls, times: Any) -> Any:
        if times is None:
            return []
        return times if isinstance(times, list | tuple) else [times]

    @field_validator("halve_at")
    @classmethod
    def _lies_within_the_run(cls, times: tuple[Duration, ...]) -> tuple[Duration, ...]:
        for time in times:
            if not time.amount or (time.unit == "dur" and time.amount >= 1):
                raise ValueError(f"'{time}' is not during the run; write a time such as 0.25dur or 100ba")
        return times

    def combinations(self, is_secret: Callable[[str, Any], bool] = lambda key, value: False) -> dict[str, Overrides]:
        """Returns each combination's overrides by a name such as `lr-0.0003_r-8`, which more values do not change.

        A name is printed and logged, so a value that `is_secret` for its key appears there only as a digest.
        """

        def word(key: str, value: Any) -> str:
            spelled = _digest(json.dumps(value)) if is_secret(key, value) else _as_a_word(value)
            return f"{_shortest_ending(key, list(self.grid))}-{spelled}"

        combinations = {}
        for values in itertools.product(*self.grid.values()):
            name = "_".join(map(word, self.grid, values))
            combinations[name] = dict(zip(self.grid, values, strict=True))
        return combinations

    def edges(self, best: Overrides) -> dict[str, str]:
        """Returns the keys for which `best` lies at an edge of the grid, each with `lowest` or `highest`."""
        edges = {}
        for key, values in self.grid.items():
            if len(values) > 1 and all(type(value) in (int, float) for value in values):
                if best[key] == max(values):
                    edges[key] = "highest"
                elif best[key] == min(values) != 0:  # no setting goes below 0
                    edges[key] = "lowest"
        return edges


def _shortest_ending(key: str, keys: list[str]) -> str:
    """Returns the shortest ending that tells a dotted key from the others, and is no bare `name` or list index."""
    parts = key.split(".")
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    for ending in endings:
        is_unique = sum(f".{other}".endswith(f".{ending}") for other in keys) == 1
        if is_unique and ending != "name" and not ending.isdigit():
            return ending
    return key


def _as_a_word(value: Any) -> str:
    """Spells a value for a folder's name. One that must be changed to fit gets a digest, to keep the names apart."""
    text = value if isinstance(value, str) else json.dumps(value)
    if re.fullmatch(rf"[a-z0-9_.+-]{{1,{_LONGEST_IN_A_NAME}}}", text):
        return text
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", text)[-_LONGEST_IN_A_NAME:].strip("-")
    return f"{readable}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]
