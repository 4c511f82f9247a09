"""All that llmft knows about older formats. A checkpoint's state is brought up to date here, once, as it is opened.

No checkpoint changes on disk. docs/reference/checkpoints.md lists the formats.
"""

import copy
import json
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from llmft.checkpoint import catalog
from llmft.checkpoint.manifest import MANIFEST, read_manifest
from llmft.config import dialect
from llmft.config.environment import Unresolved, leaves, public_labels, resolve_the_rest
from llmft.config.objective import names_a_plugin
from llmft.config.secrets import without_secrets
from llmft.config.settings import Settings, settings_in
from llmft.errors import CheckpointError, RecipeError, StorageError
from llmft.io import records, storage

State = dict[str, Any]
"""The contents of `run_state.json`."""

# Format 1 recorded only the recipe as written, so these are the defaults of the releases that wrote it.
_RUN_DEFAULTS = {
    "seed": 17,
    "max_seq_len": 2048,
    "max_duration": "1ep",
    "global_train_batch_size": 16,
    "scheduler.name": "constant_with_warmup",
    "scheduler.t_warmup": "0ba",
    "algorithms.gradient_clipping": None,
    "train_loader.dataset.hold_out_by": "row",
}
_DATA_DEFAULTS: Settings = {
    "chat": False,
    "system": None,
    "chat_template_kwargs": {},
    "target_responses": "all",
    "target_prompts": "none",
    "sample_by": None,
    "overlong": "truncate",
}
_NAMED_OPTIMIZER_DEFAULTS = {
    "adamw": {"lr": 1e-3, "betas": [0.9, 0.999], "weight_decay": 1e-2},
    "decoupled_adamw": {"lr": 1e-3, "betas": [0.9, 0.95], "weight_decay": 1e-5},
    "decoupled_lionw": {"lr": 1e-4, "betas": [0.9, 0.99], "weight_decay": 0.0},
}


def upgraded(state: State, format_version: int, checkpoint: str) -> State:
    """Returns a state in today's format. `checkpoint` is the path of the checkpoint that holds it."""
    return _from_format_1(state, posixpath.dirname(checkpoint)) if format_version == 1 else state


def files_without_a_record(folder: str) -> list[str]:
    """Works out from its checkpoints which files llmft wrote in a run's or a job's folder that has no record."""
    slots = [slot for slot in catalog.slots(folder) if catalog.has_manifest(slot)]
    states = [state for slot in slots if (state := _state_in(slot.path))]
    if not states:
        return _files_of_a_job(folder) or _files_of_a_failed_adapter(folder)
    names = [catalog.DISCARDED, *(f"{slot.name}/{MANIFEST}" for slot in slots)]
    # A checkpoint may have been copied into any folder. It was saved in this one if the log has its very loss.
    losses = {line.get("loss") for line in _lines_of(storage.join(folder, "metrics.jsonl"))}
    if saved_here := [state for state in states if state["progress"].get("loss") in losses - {None}]:
        names += ["metrics.jsonl", "loss.png"]
        if any(state["identity"]["objective"] in ("grpo", "distill") for state in saved_here):
            names.append("samples.jsonl")
    return [name for name in names if storage.exists(storage.join(folder, name))]


def _files_of_a_job(folder: str) -> list[str]:
    """Returns llmft's files in a job's folder. A table is llmft's if an adapter that it names has checkpoints here."""

    def names_an_adapter(file: str, rows_in: Callable[[Any], list[Any]]) -> bool:
        with suppress(StorageError, ValueError, LookupError, TypeError, AttributeError):
            rows = rows_in(json.loads(storage.read_bytes(storage.join(folder, file))))
            return any(catalog.slots(storage.join(folder, row["name"])) for row in rows if "eval_loss" in row)
        return False

    names = ["summary.json", "loss.png"] if names_an_adapter("summary.json", list) else []
    if names_an_adapter("sweep.json", lambda sweep: [*sweep["halvings"][0].values()]):
        names.append("sweep.json")
    return names


def _files_of_a_failed_adapter(folder: str) -> list[str]:
    """An adapter that failed before its first save has no checkpoint, but its job's summary names it."""
    job, name = posixpath.split(folder)
    if storage.exists(storage.join(job, records.NAME)) or "summary.json" not in _files_of_a_job(job):
        return []
    if name not in [row.get("name") for row in json.loads(storage.read_bytes(storage.join(job, "summary.json")))]:
        return []
    return [
        file for file in ("metrics.jsonl", "loss.png", "samples.jsonl") if storage.exists(storage.join(folder, file))
    ]


def rename_adapters_of_a_sweep(folder: str, names: dict[str, str]) -> None:
    """Moves each adapter's folder to its name of today. In format 1 a name spelled out every value, even a secret."""
    for before, now in names.items():
        source = storage.join(folder, before)
        if before != now and catalog.slots(source) and not storage.exists(storage.join(folder, now)):
            storage.move_folder(source, storage.join(folder, now))


def _state_in(checkpoint: str) -> State | None:
    with suppress(CheckpointError, storage.MissingFile, ValueError):
        state = json.loads(storage.read_bytes(storage.join(checkpoint, read_manifest(checkpoint).state_file)))
        return state if {"progress", "identity"} <= state.keys() else None
    return None


def _lines_of(path: str) -> Iterator[dict[str, Any]]:
    """Yields the lines of a run's log, without the values that are lists or maps."""
    with suppress(storage.MissingFile):
        for text in storage.read_bytes(path).splitlines():
            with suppress(ValueError):  # a line that a kill cut short
                if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                    yield {key: value for key, value in line.items() if not isinstance(value, dict | list)}


def _from_format_1(state: State, folder: str) -> State:
    recipe = without_secrets(_with_helpers_as_variables(state["recipe"]))  # format 1 left out only some secrets
    keys = resolve_the_rest(recipe)
    identity = state["identity"] | {
        "base": {"quantizes_experts": False, "spares_layers": False} | state["identity"]["base"],
        "prompt_format": _without_private_system(state["identity"]["prompt_format"], keys),
        "llmft_version": "0.1.0",
        "settings": _settings(keys, state["identity"]),
    }
    progress = state["progress"] | _last_evaluation(state["progress"], recipe, folder)
    return {"identity": identity, "progress": progress, "recipe": recipe}


def _with_helpers_as_variables(recipe: dict[str, Any]) -> dict[str, Any]:
    """Moves keys named `adapters` or `sweep` under `variables`.

    A checkpoint holds the recipe of a single run, so such a key can only be a helper value that a `${...}` refers to.
    """
    for name in {"adapters", "sweep"} & {key for key, value in recipe.items() if value is not None}:
        recipe = json.loads(re.sub(rf"\$\{{\s*{name}\b", f"${{variables._{name}", json.dumps(recipe)))
        recipe["variables"] = (recipe.get("variables") or {}) | {f"_{name}": recipe.pop(name)}
    return recipe


def _without_private_system(prompt_format: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    """Replaces a system message that came from the environment by its expression. Format 1 may hold its text."""
    system = dict(leaves(keys)).get("train_loader.dataset.system")
    if prompt_format.get("system") and isinstance(system, Unresolved):
        return prompt_format | {"system": None, "system_expression": system}
    return prompt_format


def _settings(written: dict[str, Any], identity: dict[str, Any]) -> Settings:
    """Works out a run's settings from its recipe as written, and from the defaults of format 1."""
    keys = {key: copy.deepcopy(value) for key, value in written.items() if value is not None}
    with suppress(RecipeError):  # an expression in place of a value may look like a refused one
        dialect.to_schema_keys(keys)
    if isinstance(keys.get("eval_loader"), dict):
        keys["eval_loader"] = [keys["eval_loader"]]
    stated = settings_in(keys)
    defaults: Settings = dict(_RUN_DEFAULTS)

    # In format 1, an eval set takes no keys from the training data, so each one gets the defaults itself.
    eval_loaders = keys["eval_loader"] if isinstance(keys.get("eval_loader"), list) else []
    for loader in ("train_loader", *(f"eval_loader.{index}" for index in range(len(eval_loaders)))):
        defaults |= {f"{loader}.dataset.{name}": value for name, value in _DATA_DEFAULTS.items()}

    optimizer: dict[str, Any] = {"lr": 2e-4 if identity["lora"] else 2e-5, "betas": [0.9, 0.999], "weight_decay": 0.0}
    if isinstance(keys.get("optimizer"), dict) and "name" in keys["optimizer"]:
        optimizer = _NAMED_OPTIMIZER_DEFAULTS[identity["optimizer"]]
    defaults |= {f"optimizer.{name}": value for name, value in optimizer.items()}
    defaults["optimizer.name"] = identity["optimizer"]

    if not names_a_plugin(identity["objective"]):
        defaults["objective.name"] = identity["objective"]
    if identity["objective"] == "kto":
        defaults |= {"objective.desirable_weight": 1.0, "objective.undesirable_weight": 1.0}
    if identity["base"]["revision"]:
        defaults["model.revision"] = identity["base"]["revision"]
    if lora := identity["lora"]:
        defaults |= {f"model.lora.args.{name}": lora[name] for name in ("r", "lora_alpha")}
        targets = {f"model.lora.args.{name}": lora.get(name) for name in ("target_modules", "target_parameters")}
        if not any(map(stated.get, targets)):  # PEFT chose them
            stated |= targets

    private = tuple(f"{key}." for key, value in leaves(keys) if isinstance(value, Unresolved))
    return {name: value for name, value in (defaults | stated).items() if not f"{name}.".startswith(private)}


def _last_evaluation(progress: dict[str, Any], recipe: dict[str, Any], folder: str) -> dict[str, Any]:
    """Finds the step of the last evaluation in the run's `metrics.jsonl`, since format 1 has only its loss."""
    by_step: dict[int, dict[str, float | None]] = {}
    if progress.get("eval_loss") is not None:
        for line in _lines_of(storage.join(folder or ".", "metrics.jsonl")):
            if "eval_loss" in line and line["step"] <= progress["step"]:
                by_step.setdefault(line["step"], {})[line.get("eval_label", "eval")] = line["eval_loss"]
    if by_step and progress["eval_loss"] in by_step[max(by_step)].values():
        losses = by_step[max(by_step)]
        names = public_labels(losses, recipe)
        return {"eval_step": max(by_step), "eval_losses": {names[label]: loss for label, loss in losses.items()}}
    is_best = progress.get("eval_loss") is not None and progress["eval_loss"] == progress.get("best_eval_loss")
    return {"eval_step": progress.get("best_step")} if is_best else {}
