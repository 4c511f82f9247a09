"""How a recipe differs from the one that a checkpoint recorded."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from llmft.config import yaml_parsing
from llmft.config.environment import Unresolved, leaves, resolve_the_rest
from llmft.config.loading import recipe_from_keys
from llmft.config.secrets import is_secret_key
from llmft.errors import RecipeError

_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class Difference:
    key: str
    change: str


def environment_digests(written: dict[str, Any], salt: str) -> dict[str, str]:
    """For each key that depends on the environment, enough to tell later whether its value is the same."""
    values = _from_environment(written)
    return {
        key: hashlib.sha256(f"{salt}{value}".encode(errors="backslashreplace")).hexdigest()[:16]
        for key, value in values.items()
        if not is_secret_key(key) and not key.startswith("variables.")
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[Difference]:
    """Between two recipes as written. Writing out a default, or another spelling of a value, is no difference."""
    try:
        old, new = (_settings(written) for written in (before, now))
    except RecipeError:  # a variable that the earlier recipe used is not set now
        old, new = (dict(leaves(resolve_the_rest(written))) for written in (before, now))
    private = [value for written in (before, now) for value in _from_environment(written).values()]

    def shown(key: str, value: Any) -> str:
        if value is None:
            return "not set"
        items = value if isinstance(value, list) else [value]
        if is_secret_key(key) or any(isinstance(item, str) and item in private for item in items):
            return "(hidden)"
        text = json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."

    return [
        Difference(key, f"{shown(key, old.get(key))} -> {shown(key, new.get(key))}")
        for key in dict.fromkeys([*new, *old])
        if old.get(key) != new.get(key) and not (_is_blank(old.get(key)) and _is_blank(new.get(key)))
    ]


def _settings(written: dict[str, Any]) -> dict[str, Any]:
    keys = recipe_from_keys(written).model_dump(mode="json")
    if len(keys["eval_loader"]) == 1:
        (keys["eval_loader"],) = keys["eval_loader"]
    return {key: True if value == {} and _is_a_switch(key) else value for key, value in leaves(keys)}


def _is_a_switch(key: str) -> bool:
    return key.startswith("callbacks.") and key.count(".") == 1


def _is_blank(value: Any) -> bool:
    return value in (None, [], {})


def _from_environment(written: dict[str, Any]) -> dict[str, Any]:
    keys = [key for key, value in leaves(resolve_the_rest(written)) if isinstance(value, Unresolved)]
    return {key: yaml_parsing.select(written, key) for key in keys}
