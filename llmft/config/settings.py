"""A run's settings: the values that affect its result, as they were resolved, by dotted key.

Each checkpoint records them, and a resume takes from there whatever its recipe leaves unset. So a default can change
without changing a run in progress. Keys that say where files are, how to read them or which code to run are no
settings: the fingerprints of the base and the data guard those, and a checkpoint must not be able to choose them.
"""

import copy
import os
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from llmft.config import validation_errors
from llmft.config.data import FORMAT_KEYS
from llmft.config.environment import Unresolved, leaves, resolve_the_rest
from llmft.config.model import LoraArgs
from llmft.config.objective import ALL_KEYS, names_a_plugin
from llmft.config.optim import Optimizer, Scheduler
from llmft.config.recipe import Recipe
from llmft.errors import RecipeError

Settings = dict[str, Any]

_NAMES_IN_AN_OBJECTIVE = {"rewards", "tools", "environment", "server", "teacher", "teacher_revision"}
_OF_THE_RUN = (
    *("seed", "max_seq_len", "max_duration", "global_train_batch_size", "train_subset_num_batches", "precision"),
    *("skip_non_finite_steps", "algorithms.gradient_clipping", "train_loader.drop_last", "model.lora.experts"),
    *("model.quantization", "model.config_overrides", "model.allow_embedding_resizing", "model.router_aux_loss_coef"),
    *("model.train_vision", "model.processor_kwargs"),
    *(f"model.lora.args.{name}" for name in LoraArgs.model_fields),
    *(f"optimizer.{name}" for name in Optimizer.model_fields),
    *(f"scheduler.{name}" for name in Scheduler.model_fields),
    *(f"objective.{name}" for name in ALL_KEYS.model_fields.keys() - _NAMES_IN_AN_OBJECTIVE),
)
_OF_A_DATA_SET = (*FORMAT_KEYS, "max_seq_len", "overlong", "eval_fraction", "hold_out_by", "shuffle", "shuffle_seed")
_NAMED_SECTIONS = ("objective", "optimizer", "scheduler")
_REPOSITORY_OF = {
    "model.revision": "model.pretrained_model_name_or_path",
    "model.pretrained_lora_revision": "model.pretrained_lora_id_or_path",
    "objective.teacher_revision": "objective.teacher",
}
_ABSENT = object()


def settings_in(keys: dict[str, Any]) -> Settings:
    """Picks the settings from a recipe's keys in the schema's spelling, but none that depends on the environment."""
    names = [*_OF_THE_RUN, "train_loader.dataset.packing_ratio"]
    names += [f"{section}.{name}" for section in data_sections(keys) for name in _OF_A_DATA_SET]
    if names_a_plugin(_find(keys, "objective.name")):  # its name is code, and its keys are its own
        names = [name for name in names if not name.startswith("objective.")]
    found = {name: _find(keys, name) for name in sorted(names)}
    return {name: value for name, value in found.items() if value is not _ABSENT and not _is_private(value)}


def data_sections(keys: dict[str, Any]) -> Iterator[str]:
    """Yields the dotted key of each data set, and of each source of a mixture."""
    eval_loaders = keys.get("eval_loader")
    indices = range(len(eval_loaders)) if isinstance(eval_loaders, list) else ()
    for loader in ("train_loader", *(f"eval_loader.{index}" for index in indices)):
        yield f"{loader}.dataset"
        if isinstance(mix := _find(keys, f"{loader}.dataset.mix"), list):
            yield from (f"{loader}.dataset.mix.{index}" for index in range(len(mix)))


def resolved_settings(recipe: Recipe, commits: dict[str, str]) -> Settings:
    """Returns the settings that a checkpoint records. `commits` has the commit that each revision key stood for."""
    keys = recipe.model_dump(mode="json")
    # A source or an eval set has only its own keys, since it takes the others from those around it.
    given = recipe.model_dump(mode="json", exclude_unset=True)
    keys["eval_loader"] = given.get("eval_loader")
    keys["train_loader"]["dataset"]["mix"] = given["train_loader"]["dataset"].get("mix")
    keys["scheduler"] = recipe.scheduler.model_dump(mode="json", include=recipe.scheduler.keys_in_use)
    written = leaves(resolve_the_rest(recipe.written))
    private = [_in_schema_spelling(key) for key, value in written if isinstance(value, Unresolved)]
    settings = settings_in(keys).items()
    return {name: value for name, value in settings if not any(_overlap(name, key) for key in private)} | commits


def public_settings(written: dict[str, Any], settings: Settings) -> Settings:
    """Returns a run's keys and its settings by dotted key, without any that came from the environment."""
    by_key = dict(leaves(resolve_the_rest(written)))
    withheld = tuple(f"{key}." for key, value in by_key.items() if isinstance(value, Unresolved))
    return {key: value for key, value in (by_key | settings).items() if not f"{key}.".startswith(withheld)}


def with_settings(recipe: Recipe, settings: Settings, written_then: dict[str, Any]) -> Recipe:
    """Fills in an earlier run's settings wherever the recipe has no value. `written_then` is that run's recipe."""
    keys = recipe.model_dump(mode="json", exclude_unset=True)
    known = {*_OF_THE_RUN, "train_loader.dataset.packing_ratio"}
    before = _by_key(written_then)
    after = _by_key(recipe.written)
    sections = [section for section in data_sections(keys) if _is_the_same_set(section, before, after)]
    known |= {f"{section}.{name}" for section in sections for name in _OF_A_DATA_SET}
    # A null asks for the default. One that was there before still means the default of that time.
    nulls = {key for key, value in before.items() if value is None}
    stated = {key: value for key, value in recipe.stated.items() if value is not None or key not in nulls}
    for name, value in settings.items():
        if name in known and _is_open(recipe, stated, name, settings):
            _place(keys, name, _under_the_stated(stated, name, value, _find(keys, name)))
    for name in _unmoved_revisions(keys, before, after) & settings.keys():
        _place(keys, name, settings[name])
    try:
        return recipe.model_copy(update=_validated(keys))
    except ValidationError as failure:
        raise RecipeError(
            f"{validation_errors.explain(failure.errors(), keys)} What the recipe leaves unset comes from the "
            "checkpoint; write such a key, or set it to null, to change it."
        ) from None


def _validated(keys: dict[str, Any]) -> dict[str, Any]:
    recipe = Recipe.model_validate(keys)
    return {name: getattr(recipe, name) for name in recipe.model_fields_set}


def _is_open(recipe: Recipe, stated: dict[str, Any], name: str, settings: Settings) -> bool:
    """Returns whether the recipe leaves this setting to the checkpoint."""
    section, _, last = name.rpartition(".")
    if section in _NAMED_SECTIONS:  # the other keys of such a section go with its name
        named = f"{section}.name"
        chosen = recipe.objective.name if section == "objective" else stated.get(named, settings.get(named))
        if chosen != settings.get(named, chosen):  # a name from the environment is not recorded
            return False
    if name.startswith("model.lora.") and recipe.model.lora is None:  # which is how to ask for a full fine-tune
        return False
    if ".mix." in name and f"{name.partition('.mix.')[0]}.{last}" in stated:
        return False
    return not any(f"{name}.".startswith(f"{key}.") and value != {} for key, value in stated.items())


def _under_the_stated(stated: dict[str, Any], name: str, saved: Any, now: Any) -> Any:
    """Returns the saved value of a setting, unless the recipe gives keys inside it.

    A map or a list in the recipe replaces the checkpoint's. Only the keys of gradient clipping are merged one by one.
    """
    if not any(key.startswith(f"{name}.") for key in stated) and stated.get(name) != {}:
        return copy.deepcopy(saved)
    return (saved or {}) | now if name == "algorithms.gradient_clipping" else now


def _unmoved_revisions(keys: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    """Returns the revision keys for which the recipe still names the same repository, and no other branch."""
    repositories = dict(_REPOSITORY_OF)
    for section in data_sections(keys):
        repositories[f"{section}.hf_kwargs.revision"] = f"{section}.hf_name"
    return {
        revision
        for revision, repository in repositories.items()
        if after.get(repository)
        and _spelled_alike(after[repository]) == _spelled_alike(before.get(repository))
        and after.get(revision) in (None, before.get(revision))
    }


def _spelled_alike(name: Any) -> str:
    """A repository may be a run folder, for which `runs/sft` and `./runs/sft/` are the same."""
    return os.path.abspath(os.path.expanduser(str(name)))


def _is_the_same_set(section: str, before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Compares a data set's labels, since settings are recorded by place in a list and another may stand there now."""
    labels = (f"{section.partition('.dataset')[0]}.label", f"{section}.label")
    return all(before.get(key) == after.get(key) for key in labels)


def _by_key(written: dict[str, Any]) -> dict[str, Any]:
    return {_in_schema_spelling(key): value for key, value in leaves(resolve_the_rest(written))}


def _in_schema_spelling(key: str) -> str:
    key = re.sub(r"^eval_loader\.(?!\d)", "eval_loader.0.", key)
    return key.replace("model.peft_config", "model.lora.args")


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def _is_private(value: Any) -> bool:
    return any(isinstance(leaf, Unresolved) for _, leaf in leaves(value))


def _find(keys: Any, name: str) -> Any:
    for part in name.split("."):
        if isinstance(keys, list) and part.isdigit():
            keys = dict(zip(map(str, range(len(keys))), keys, strict=True))
        if not isinstance(keys, dict) or part not in keys:
            return _ABSENT
        keys = keys[part]
    return keys


def _place(keys: Any, name: str, value: Any) -> None:
    *path, last = name.split(".")
    for part in path:
        keys = keys[int(part)] if isinstance(keys, list) else keys.setdefault(part, {})
    keys[last] = value
