"""Expands a recipe with `adapters` or `sweep` into one recipe for each adapter: the one that would train it alone."""

import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError

from llmft.config import validation_errors, yaml_parsing
from llmft.config.model import Model
from llmft.config.recipe import Recipe
from llmft.config.secrets import is_withheld, without_secrets
from llmft.config.sweep import Overrides, Sweep
from llmft.errors import RecipeError

KEYS = ("adapters", "sweep")
MOST_ADAPTERS = 64

OWN_MODEL_KEYS = ("lora", "pretrained_lora_id_or_path", "pretrained_lora_revision")
_SHARED_KEYS = {
    "belongs to the base model, which all adapters share": (
        *(f"model.{key}" for key in Model.model_fields if key not in OWN_MODEL_KEYS),
        "tokenizer.name",
        "tokenizer.add_tokens",
        "precision",
    ),
    "belongs to the layout, which all adapters share": (
        "fsdp_config",
        "tp_config",
        "pp_config",
        "cp_config",
        "activation_checkpointing",
        "kernels",
        "compile",
        "share_prefixes",
        "device_train_microbatch_size",
        "device_eval_batch_size",
        "dist_timeout",
    ),
    "belongs to the job as a whole": ("run_name", "save_folder", "progress_bar", "best_by", *KEYS),
}
_NAME = re.compile(r"\w[\w.+=,-]{0,199}")
_TAKEN_NAME = re.compile(r"(summary|sweep|llmft-files)\.json|loss\.png|metrics\.jsonl|ep\d+-ba\d+.*", re.IGNORECASE)

Load = Callable[[dict[str, Any], Sequence[str]], Recipe]
"""Makes a recipe from keys and overrides."""


def expand(written: dict[str, Any], keys: Sequence[str], command_line: Sequence[str], load: Load) -> Recipe:
    """Returns the job's recipe, which holds each adapter's. `keys` are those of `KEYS` that the recipe uses."""
    if len(keys) > 1:
        raise RecipeError("adapters and sweep both say which adapters to train; remove one of the two.")
    sweep = _read_sweep(written) if "sweep" in keys else None
    common = {key: value for key, value in written.items() if key not in keys}

    def is_secret(key: str, value: Any) -> bool:
        return is_withheld(value, yaml_parsing.apply_overrides(common, [f"{key}={yaml_parsing.as_yaml(value)}"]))

    by_name = sweep.combinations(is_secret) if sweep else _read_adapters(written)
    folder = str(common.get("save_folder") or Recipe.model_fields["save_folder"].default).rstrip("/")

    recipes = {}
    for name, overrides in by_name.items():
        where = "sweep.grid" if sweep else f"adapters.{name}"
        _refuse_shared_keys(where, overrides)
        as_typed = [f"{key}={yaml_parsing.as_yaml(value)}" for key, value in overrides.items()]
        try:
            recipes[name] = load(common | {"save_folder": f"{folder}/{name}"}, as_typed)
            _require_a_frozen_base(recipes[name].model)
        except RecipeError as error:
            raise RecipeError(f"adapter {name}: {error}") from None
    _require_agreement(recipes)
    samples = any(recipe.objective.sampling for recipe in recipes.values())
    if sweep and samples and any(time.unit == "tok" for time in sweep.halve_at):
        raise RecipeError("sweep.halve_at cannot be in tokens, which are not known before sampling. Use ba, sp or dur.")

    _keep_exports_apart(recipes)
    first = next(iter(recipes.values()))
    public = {name: without_secrets(overrides, withheld="(withheld)") for name, overrides in by_name.items()}
    job = first.model_copy(update={"save_folder": _job_folder(first), "adapters": public, "sweep": sweep})
    job._adapter_recipes = recipes
    section: dict[str, Any] = {"adapters": public}
    if sweep:
        grid = without_secrets(sweep.model_dump(mode="json")["grid"], withheld="(withheld)")
        section = {"sweep": {"grid": grid, "halve_at": list(map(str, sweep.halve_at))}}
    job._written = without_secrets(common) | section
    job._as_given = written
    job._notices = (*_notices_of(recipes), *_overruled(command_line, by_name))
    return job


def _read_adapters(written: dict[str, Any]) -> dict[str, Overrides]:
    section = _as_written(written, "adapters", written["adapters"])
    if not isinstance(section, dict) or not section:
        raise RecipeError("adapters: expected names, each with its overrides, as in `wide: {model.lora.args.r: 64}`.")
    _require_few_enough("adapters", len(section))
    by_name: dict[str, Overrides] = {}
    for key, overrides in section.items():
        name = str(key)
        if isinstance(key, bool) or not _NAME.fullmatch(name) or _TAKEN_NAME.fullmatch(name):
            raise RecipeError(
                f"adapters: {key!r} cannot name an adapter's folder. Choose another name, of letters, digits, _ and -."
            )
        if name.casefold() in map(str.casefold, by_name):
            raise RecipeError(f"adapters: two are named '{name}', on a disk that ignores case. Rename one.")
        overrides = _as_written(written, f"adapters.{name}", overrides)
        if not isinstance(overrides, dict):
            raise RecipeError(
                f"adapters.{name}: expected overrides, as in `{name}: {{optimizer.lr: 1.0e-4}}`. Keys for all "
                "adapters go at the top of the recipe."
            )
        by_name[name] = _dotted(overrides)
    return by_name


def _read_sweep(written: dict[str, Any]) -> Sweep:
    section = _as_written(written, "sweep", written["sweep"])
    if isinstance(section, dict) and isinstance(grid := _as_written(written, "sweep.grid", section.get("grid")), dict):
        lists = {key: _resolved_list(written, values) for key, values in _dotted(grid).items() if values is not None}
        section = section | {"grid": lists, "halve_at": yaml_parsing.select(written, "sweep.halve_at")}
    try:
        sweep = Sweep.model_validate(section)
    except ValidationError as failure:
        errors: Any = [error | {"loc": ("sweep", *error["loc"])} for error in failure.errors()]
        raise RecipeError(validation_errors.explain(errors, {"sweep": section})) from None
    _require_few_enough("sweep.grid", math.prod(map(len, sweep.grid.values())))
    return sweep


def _resolved_list(written: dict[str, Any], values: Any) -> Any:
    """Resolves an expression such as `${variables.rates}` that stands in the grid in place of a list.

    The grid's keys have dots, so OmegaConf cannot select them. The expression is put under a plain key instead.
    """
    return _as_written(written | {"sweep": values}, "sweep", values) or values


def _as_written(written: dict[str, Any], key: str, value: Any) -> Any:
    """Resolves a section that is given as one `${...}`. A `${...}` in an override is left for the adapter's recipe."""
    return yaml_parsing.literal(yaml_parsing.select(written, key)) if isinstance(value, str) else value


def _dotted(section: dict[Any, Any], prefix: str = "") -> Overrides:
    """Flattens `{a: {b: 1}}` to `{a.b: 1}`, as on the command line. Of two spellings of one key, the later wins."""
    flat: Overrides = {}
    for key, value in section.items():
        # A map whose own keys are patterns, such as `rank_pattern`, stays one value.
        if value and isinstance(value, dict) and all(re.fullmatch(r"[a-z_]\w*", str(inner)) for inner in value):
            flat |= _dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _require_few_enough(key: str, count: int) -> None:
    if count > MOST_ADAPTERS:
        raise RecipeError(f"{key}: that is {count:,} adapters, and a job takes up to {MOST_ADAPTERS}. Split the job.")


def _refuse_shared_keys(where: str, overrides: Overrides) -> None:
    for reason, shared_keys in _SHARED_KEYS.items():
        for key in overrides:
            if any(f"{key}.".startswith(f"{shared}.") for shared in shared_keys):
                raise RecipeError(f"{where}: {key} {reason}. Set it at the top of the recipe, or use separate jobs.")


def _require_a_frozen_base(model: Model) -> None:
    if not model.uses_lora:
        raise RecipeError("model.lora: a full fine-tune cannot share its base. Add a model.lora section.")
    for key, usual in (("bias", "none"), ("layer_replication", None)):
        if model.lora and getattr(model.lora.args, key) != usual:
            raise RecipeError(f"model.lora.args.{key} changes the base, which all adapters share. Remove it.")


def _require_agreement(recipes: dict[str, Recipe]) -> None:
    """Compares the adapters' shared keys, which an override can also reach through a variable or another spelling."""
    (first_name, first), *others = recipes.items()
    for reason, shared_keys in _SHARED_KEYS.items():
        for key in shared_keys:
            for name, recipe in others:
                if _shared_value(recipe, key) != _shared_value(first, key):
                    raise RecipeError(
                        f"{key} {reason}, but the overrides of {first_name} and {name} give it different values. "
                        "Make it independent of them, or use separate jobs."
                    )


def _keep_exports_apart(recipes: dict[str, Recipe]) -> None:
    """Makes each adapter export into a subfolder of its name, unless its folder has that name and is no other's."""
    exports = {name: export for name, recipe in recipes.items() if (export := recipe.callbacks.hf_checkpointer)}
    given = [os.path.normpath(export.save_folder) for export in exports.values()]
    owners: dict[str, str] = {}
    for name, export in exports.items():
        folder = export.save_folder
        is_apart = name in folder.split("/") and given.count(os.path.normpath(folder)) == 1
        if not is_apart:
            folder = f"{folder.rstrip('/')}/{name}"
        if (other := owners.setdefault(os.path.normpath(folder), name)) != name:
            raise RecipeError(
                f"callbacks.hf_checkpointer.save_folder: {other} and {name} would both export to {folder}. Give one of "
                "them another folder."
            )
        exporting = export.model_copy(update={"save_folder": folder})
        callbacks = recipes[name].callbacks.model_copy(update={"hf_checkpointer": exporting})
        recipes[name] = recipes[name].model_copy(update={"callbacks": callbacks})


def _shared_value(recipe: Recipe, key: str) -> Any:
    if key == "save_folder":
        return _job_folder(recipe)
    section, _, name = key.rpartition(".")
    return getattr(getattr(recipe, section) if section else recipe, name)


def _job_folder(recipe: Recipe) -> str:
    return recipe.save_folder.rpartition("/")[0] or "/"


def _notices_of(recipes: dict[str, Recipe]) -> list[str]:
    """Returns each of the adapters' notices once. One that is not true of them all names its adapters."""
    notices = []
    for notice in dict.fromkeys(notice for recipe in recipes.values() for notice in recipe.notices):
        names = [name for name, recipe in recipes.items() if notice in recipe.notices]
        notices.append(notice if len(names) == len(recipes) else f"{', '.join(names)}: {notice}")
    return notices


def _overruled(command_line: Sequence[str], by_name: dict[str, Overrides]) -> list[str]:
    """Returns a notice for each override on the command line that loses to an adapter's value for the same key."""
    notices = []
    for key in (override.partition("=")[0] for override in command_line):
        if names := [name for name, overrides in by_name.items() if key in overrides]:
            who = "every adapter" if len(names) == len(by_name) else ", ".join(names)
            notices.append(f"the override of {key} has no effect on {who}, which has a value of its own")
    return notices
