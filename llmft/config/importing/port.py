"""The bookkeeping of an import, in which each key is translated, found not to be needed, or refused."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llmft.errors import RecipeError


def tool_of(config: Mapping[str, Any]) -> str | None:
    """Returns the name of the other tool that this config is for, if it is for one."""
    if "train_loader" in config:
        return None
    if "base_model" in config:
        return "axolotl"
    if "model_name_or_path" in config:
        return "LLaMA-Factory" if config.keys() & {"stage", "finetuning_type", "template", "dataset"} else "TRL"
    return None


@dataclass
class Port:
    """An import in progress: the recipe so far, and what to tell the user about it."""

    recipe: dict[str, Any] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)
    """How the recipe differs from the config. These become its comments, so they never quote the config's text."""
    not_needed: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def set(self, dotted_key: str, value: Any) -> None:
        """Sets a key of the recipe, unless the value is None."""
        if value is not None:
            *sections, key = dotted_key.split(".")
            place = self.recipe
            for section in sections:
                place = place.setdefault(section, {})
            place[key] = value


class Keys:
    """One map of the config. Reading a key uses it up, so that `finish` finds those that nothing has read."""

    def __init__(self, keys: Any, port: Port, where: str = "") -> None:
        if not isinstance(keys, Mapping):
            raise RecipeError(f"{where.rstrip('.')} must hold keys and values.")
        self._left = {str(key): value for key, value in keys.items() if value is not None}
        self._nulls = {str(key) for key, value in keys.items() if value is None}
        self._port = port
        self._where = where

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def is_null(self, key: str) -> bool:
        """Whether the config sets the key to null. The other methods treat such a key as absent."""
        return key in self._nulls

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.take(key, default)
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | float)):
            raise RecipeError(f"{self._where}{key} must be a number.")
        return value

    def names(self, key: str, default: str | None = None) -> list[str]:
        """Reads a list, which may be written as one text with commas."""
        value = self.take(key, default) or []
        return [str(name).strip() for name in (value if isinstance(value, list) else str(value).split(","))]

    def choice(self, key: str, meanings: Mapping[Any, Any], default: Any) -> Any:
        """Returns what the key's value means. A refused value gets the first meaning, so that the import goes on."""
        value = self.take(key, default)
        if isinstance(value, list | dict) or value not in meanings:
            self.refuse(key, f"llmft has no {value!r:.60}, only {', '.join(str(one) for one in meanings if one)}")
            return next(iter(meanings.values()))
        return meanings[value]

    def refuse(self, key: str, reason: str) -> None:
        self._port.refusals.append(f"{self._where}{key}: {reason}")

    def finish(self, not_needed: str = "", unless_on: str = "") -> None:
        """Refuses the keys that nothing has read, unless they match `not_needed`, or are off and match `unless_on`.

        Each of the two arguments holds regular expressions, separated by spaces.
        """
        for key, value in self._left.items():
            patterns = not_needed.split() + ([] if value else unless_on.split())
            if any(re.fullmatch(pattern, key) for pattern in patterns):
                self._port.not_needed.append(self._where + key)
            else:
                self.refuse(key, "the import has no translation for it")
