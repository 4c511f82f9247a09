"""Compares a recipe with the one that a checkpoint recorded, so that a resume can list what has changed."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from llmft.config import yaml_parsing
from llmft.config.environment import Unresolved, leaves, resolve_the_rest
from llmft.config.loader import recipe_from_keys
from llmft.config.recipe import Recipe
from llmft.config.secrets import is_public
from llmft.config.settings import Settings, with_settings
from llmft.errors import RecipeError

_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class Difference:
    key: str
    change: str


def environment_digests(written: dict[str, Any], salt: str) -> dict[str, str]:
    """Returns a digest for each key that depends on the environment, to tell later whether its value is the same."""
    values = _from_environment(written)
    return {
        key: hashlib.sha256(f"{salt}{value}".encode(errors="backslashreplace")).hexdigest()[:16]
        for key, value in values.items()
        if is_public(tuple(key.split(".")))
    }


def differences(before: dict[str, Any], now: dict[str, Any], settings: Settings) -> list[Difference]:
    """Compares two recipes as written. Both take what they leave unset from the earlier run's `settings`.

    Writing out such a value, or spelling one in another way, is no difference.
    """
    try:
        old_recipe = with_settings(recipe_from_keys(before), settings, before)
        new_recipe = with_settings(recipe_from_keys(now), settings, before)
        old = _values(old_recipe, with_defaults=True)
        new = _values(new_recipe, with_defaults=True)
        chosen = _values(old_recipe, with_defaults=False) | _values(new_recipe, with_defaults=False)
    except RecipeError:  # a variable that the earlier recipe used is not set now
        old = dict(leaves(resolve_the_rest(before)))
        new = dict(leaves(resolve_the_rest(now)))
        chosen = old | new
    private = [value for written in (before, now) for value in _from_environment(written).values()]

    def shown(key: str, value: Any) -> str:
        if value is None:
            return "not set"
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, str) and item in private for item in items):
            return "(hidden)"
        text = json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."

    found = []
    for key, written_value in chosen.items():
        old_value = old.get(key)
        new_value = new.get(key)
        if written_value == {}:  # a section with its defaults, such as `fsdp_config: {}`; None turns it off
            if (is_off := _is_off(new, key)) != _is_off(old, key):
                found.append(Difference(key, "turned off" if is_off else "turned on"))
        elif old_value != new_value and not (_is_blank(old_value) and _is_blank(new_value)):
            found.append(Difference(key, f"{shown(key, old_value)} -> {shown(key, new_value)}"))
    return sorted(found, key=lambda difference: difference.key)


def _values(recipe: Recipe, with_defaults: bool) -> dict[str, Any]:
    keys = recipe.model_dump(mode="json", exclude_defaults=not with_defaults)
    if len(recipe.eval_loader) == 1:
        (keys["eval_loader"],) = keys["eval_loader"]
    return dict(leaves(keys))


def _is_off(settings: dict[str, Any], section: str) -> bool:
    return settings.get(section) is None and not any(key.startswith(f"{section}.") for key in settings)


def _is_blank(value: Any) -> bool:
    return value in (None, [], {})


def _from_environment(written: dict[str, Any]) -> dict[str, Any]:
    keys = [key for key, value in leaves(resolve_the_rest(written)) if isinstance(value, Unresolved)]
    return {key: yaml_parsing.select(written, key) for key in keys}
