"""Turns a recipe file and overrides into a validated, frozen `Recipe`.

The overrides are applied first, and then `${...}` is resolved, other programs' keys are rewritten, and pydantic
validates the rest. A "helper" is a key outside the schema, which is allowed because a `${...}` refers to it.

Checks that the local paths of a recipe exist, so that a typo is reported at once.
"""

import copy
import glob
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llmft.config import adapters, dialect, expansion, validation_errors, yaml_parsing
from llmft.config.data import Dataset
from llmft.config.environment import leaves
from llmft.config.expansion import KeyPath
from llmft.config.importing.port import tool_of
from llmft.config.model import HUB_ID, Model, Tokenizer
from llmft.config.objective import names_a_plugin
from llmft.config.recipe import Recipe
from llmft.config.secrets import secret_values, without_secrets
from llmft.errors import RecipeError, did_you_mean
from llmft.io import console

_SECTIONS_OF_NAMES = ("callbacks", "loggers", "adapters")

_Place = tuple[str | int, ...]
"""The keys and list indices that lead to a value."""


def load_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Reads a YAML recipe, and applies `key=value` overrides. Raises `RecipeError`."""
    recipe = recipe_from_keys(_read_recipe(Path(path)), overrides, default_name=Path(path).stem)
    recipe.vouch_for_its_code()
    return recipe


def _read_recipe(path: Path) -> dict[str, Any]:
    keys = yaml_parsing.read_yaml(path)
    if "model" not in keys and (tool := tool_of(keys)):
        command = f"llmft import {shlex.quote(str(path))}"
        raise RecipeError(f"{path} is a config of {tool}. Make a recipe of it with: {command}")
    return keys


def recipe_from_keys(keys: dict[str, Any], overrides: Sequence[str] = (), default_name: str = "run") -> Recipe:
    written = _overridden(keys, overrides)
    # A helper stays a helper when an override replaces the value that used it.
    helpers = {*expansion.interpolated_paths(keys), *expansion.interpolated_paths(written)}
    fallback_name = os.environ.get("RUN_NAME") or default_name
    if not written.get("run_name"):
        written["run_name"] = yaml_parsing.literal(fallback_name)

    def load_adapter(adapter_keys: dict[str, Any], adapter_overrides: Sequence[str]) -> Recipe:
        return _load(_overridden(adapter_keys, adapter_overrides), helpers, fallback_name)

    if job_keys := [key for key in adapters.KEYS if written.get(key) is not None]:
        return adapters.expand(written, job_keys, overrides, load_adapter)
    return _load(written, helpers, fallback_name)


def _overridden(keys: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    keys = _with_bare_names_on(keys)
    changes = []
    for override in overrides:
        if override.startswith("objective.rewards="):  # a map replaces the rewards, as a list does, and is not merged
            changes.append("objective.rewards=null")
        if where := re.match(r"([\w.]*dataset)\.(path|rows)=", override):  # rows and a path replace each other
            other = f"{where[1]}.{'rows' if where[2] == 'path' else 'path'}"
            if dict(leaves(keys)).get(other):
                changes.append(f"{other}=null")
        changes.append(_in_spelling_of(keys, override))
    written = yaml_parsing.apply_overrides(keys, changes)
    for name in _SECTIONS_OF_NAMES:
        if isinstance(written.get(name), dict):
            written[name] = {key: value for key, value in written[name].items() if value is not None}
    return written


def _load(written: dict[str, Any], helpers: set[KeyPath], fallback_name: str) -> Recipe:
    resolved = yaml_parsing.resolve(written)
    resolved["run_name"] = resolved["run_name"] or fallback_name
    secrets = secret_values(resolved)
    console.keep_secret(secrets)
    for name in ("variables", *adapters.KEYS):
        resolved.pop(name, None)

    uses_synonym = _uses_peft_config(resolved)
    notices = dialect.to_schema_keys(resolved)
    has_one_eval_loader = isinstance(resolved.get("eval_loader"), dict)
    plugin_callbacks = _take_plugins(resolved)
    if has_one_eval_loader:
        resolved["eval_loader"] = [resolved["eval_loader"]]
    stated = dict(leaves(resolved))
    _fill_in(resolved)
    try:
        recipe, helper_keys = _validate(resolved, helpers)
    except RecipeError as error:
        # The message should name each key as the user spelt it.
        message = str(error)
        if uses_synonym:
            message = message.replace("model.lora.args", "model.peft_config")
        if has_one_eval_loader:
            message = message.replace("eval_loader.0", "eval_loader")
        raise RecipeError(message) from None

    recipe = recipe.with_default_rate()
    if recipe.load_weights_only and not recipe.load_path:
        notices.append("load_weights_only has no effect without load_path")
    if recipe.tp_config.sequence_parallel and recipe.tp_config.tensor_parallel_degree == 1:
        notices.append("tp_config.sequence_parallel has no effect while tensor_parallel_degree is 1")
    if recipe.model.lora and recipe.model.pretrained_lora_id_or_path:
        notices.append("model.lora has no effect: the adapter at model.pretrained_lora_id_or_path has its own settings")
    recipe._written = _without_unused(without_secrets(written), helper_keys)
    recipe._as_given = _without_unused(written, helper_keys)
    recipe._secrets = secrets
    recipe._notices = tuple(notices)
    recipe._plugin_callbacks = plugin_callbacks
    recipe._stated = stated
    return recipe


def model_from_keys(keys: dict[str, Any]) -> Model:
    """Loads a `model` section alone, with the same spellings and error messages as in a whole recipe."""
    whole = yaml_parsing.resolve({"model": keys})
    dialect.to_schema_keys(whole)
    try:
        return Model.model_validate(whole["model"])
    except ValidationError as failure:
        errors: Any = [error | {"loc": ("model", *error["loc"])} for error in failure.errors()]
        raise RecipeError(validation_errors.explain(errors, whole)) from None


def dataset_from_keys(keys: dict[str, Any], overrides: Sequence[str]) -> Dataset:
    """Loads the section `dataset` of `keys`. Its values may refer to the other keys."""
    section = yaml_parsing.select(yaml_parsing.apply_overrides(keys, overrides), "dataset")
    try:
        return Dataset.model_validate(section)
    except ValidationError as failure:
        errors: Any = [error | {"loc": ("train_loader", "dataset", *error["loc"])} for error in failure.errors()]
        message = validation_errors.explain(errors, {"train_loader": {"dataset": section}})
        raise RecipeError(message.replace("train_loader.", "")) from None


def _with_bare_names_on(keys: dict[str, Any]) -> dict[str, Any]:
    """In a file, `wandb:` with nothing after it asks for wandb. As an override, `loggers.wandb=null` removes it."""
    keys = dict(keys)
    for section in _SECTIONS_OF_NAMES:
        if isinstance(keys.get(section), dict):
            keys[section] = {name: {} if value is None else value for name, value in keys[section].items()}
    return keys


def _uses_peft_config(keys: dict[str, Any]) -> bool:
    return isinstance(keys.get("model"), dict) and keys["model"].get("peft_config") is not None


def _in_spelling_of(keys: dict[str, Any], override: str) -> str:
    """Rewrites an override of the LoRA section, which has two names, to use the name that the recipe uses."""
    if _uses_peft_config(keys):
        return re.sub(r"^model\.lora(\.args(?=[.=])|(?==null$))", "model.peft_config", override)
    if isinstance(keys.get("model"), dict) and keys["model"].get("lora"):
        return re.sub(r"^model\.peft_config\.", "model.lora.args.", override)
    return override


def _take_plugins(keys: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Removes the user's own callbacks, which no schema knows, and returns their arguments. Nothing is imported."""
    callbacks = keys.get("callbacks")
    names = filter(names_a_plugin, list(callbacks)) if isinstance(callbacks, dict) else ()
    plugins = {name: keys["callbacks"].pop(name) for name in names}
    for name, arguments in plugins.items():
        if not isinstance(arguments, dict | bool):
            raise RecipeError(f"callbacks.{name}: expected its arguments, as in {{every: 10}}, or {{}} for none.")
    return {
        name: {} if arguments is True else arguments for name, arguments in plugins.items() if arguments is not False
    }


def _fill_in(keys: dict[str, Any]) -> None:
    """Takes null for the default, and fills in the paths' placeholders."""
    for name, field in Recipe.model_fields.items():
        if name in keys and keys[name] is None and not field.is_required():
            del keys[name]
    keys.setdefault("save_folder", Recipe.model_fields["save_folder"].default)
    for name in ("save_folder", "load_path"):
        if isinstance(keys.get(name), str):
            keys[name] = os.path.expanduser(keys[name].replace("{run_name}", str(keys["run_name"])))


def _validate(keys: dict[str, Any], helpers: set[KeyPath]) -> tuple[Recipe, list[_Place]]:
    """Returns the recipe, and the unknown keys that were removed from `keys` because they are helpers."""
    try:
        return Recipe.model_validate(keys), []
    except ValidationError as failure:
        errors = failure.errors()
    unknown = [validation_errors.path_of(error, keys) for error in errors if error["type"] == "extra_forbidden"]
    used = [place for place in unknown if _is_referred_to(place, helpers)]
    if not used:
        raise RecipeError(validation_errors.explain(errors, keys))
    for place in used:
        _remove(keys, place)
    recipe, others = _validate(keys, helpers)
    return recipe, used + others


def _without_unused(written: dict[str, Any], helper_keys: list[_Place]) -> dict[str, Any]:
    """Drops each helper whose every use was overridden. It would be an unknown key when the saved recipe is read."""
    references = set(expansion.interpolated_paths(written))
    unused = [place for place in helper_keys if not _is_referred_to(place, references)]
    if not unused:
        return written
    written = copy.deepcopy(written)
    for place in unused:
        with suppress(KeyError, TypeError):  # it is written under another spelling
            _remove(written, place)
    return _without_unused(written, [place for place in helper_keys if place not in unused])


def _is_referred_to(place: _Place, references: set[KeyPath]) -> bool:
    return any(reference[: len(place)] == tuple(map(str, place)) for reference in references)


def _remove(keys: dict[str, Any], place: _Place) -> None:
    section: Any = keys
    for parent in place[:-1]:
        section = section[parent]
    del section[place[-1]]


def check_paths(recipe: Recipe) -> None:
    for name, adapter_recipe in recipe.adapter_recipes.items():
        try:
            check_paths(adapter_recipe)
        except RecipeError as error:
            raise RecipeError(f"adapter {name}: {error}") from None
    check_input_paths(recipe)
    if recipe.load_path and not recipe.autoresume:  # a resumed run no longer needs where it started from
        _require("load_path", recipe.load_path)


def check_input_paths(recipe: Recipe) -> None:
    """Checks the paths of the model, the tokenizer, the teacher and the data."""
    check_model_paths(recipe.model)
    check_tokenizer_paths(recipe.tokenizer)
    if teaching := recipe.objective.teaching:
        _require_unless_hub_id("objective.teacher", teaching.teacher)
    loaders = [("train_loader", recipe.train_loader), *(("eval_loader", loader) for loader in recipe.eval_loader)]
    for key, loader in loaders:
        for index, source in enumerate(loader.dataset.sources):
            source_key = f"{key}.dataset.mix.{index}" if loader.dataset.mix else f"{key}.dataset"
            for path in source.path or ():
                _require(f"{source_key}.path", path)


def check_model_paths(model: Model) -> None:
    _require_unless_hub_id("model.pretrained_model_name_or_path", model.pretrained_model_name_or_path)
    _require_unless_hub_id("model.pretrained_lora_id_or_path", model.pretrained_lora_id_or_path)


def check_tokenizer_paths(tokenizer: Tokenizer) -> None:
    _require_unless_hub_id("tokenizer.name", tokenizer.name)
    if tokenizer.chat_template and not tokenizer.has_named_template:
        _require("tokenizer.chat_template", tokenizer.chat_template)


def _require_unless_hub_id(key: str, name: str | None) -> None:
    if name and not HUB_ID.fullmatch(name):
        _require(key, name)


def _require(key: str, path: str) -> None:
    local = os.path.expanduser(path)
    if "://" in path or os.path.exists(local) or next(glob.iglob(local, recursive=True), None):
        return
    parent = Path(local).parent
    suggestion = did_you_mean(Path(local).name, os.listdir(parent)) if parent.is_dir() else ""
    start = "" if os.path.isabs(local) else f" Relative paths start at {Path.cwd()}."
    raise RecipeError(f"{key}: '{path}' does not exist.{suggestion}{start}")
