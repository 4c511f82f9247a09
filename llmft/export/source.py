"""Finds the checkpoint that the user means, and the base model that it was trained on."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from llmft.checkpoint import catalog
from llmft.checkpoint.best import newest_or_best
from llmft.checkpoint.reader import Checkpoint, newest_checkpoint, open_checkpoint
from llmft.config.loader import load_recipe
from llmft.config.model import Model
from llmft.config.recipe import Recipe
from llmft.config.yaml_parsing import select
from llmft.errors import CheckpointError, ModelError
from llmft.io import console, storage
from llmft.io.repository import RUN_REVISION, is_hub_id
from llmft.io.user_code import HOW_TO_TRUST
from llmft.model.loading.base import Base


def recipe_at(source: str | os.PathLike[str]) -> Recipe | None:
    """Loads the source as a recipe, or returns None if it is not one, such as a folder."""
    path = storage.normalize(source)
    if not path.endswith((".yaml", ".yml")):
        entry = storage.stat(path)
        if entry is None or entry.is_folder or path.endswith((".json", ".jsonl", ".safetensors")):
            return None
    if not storage.is_remote(path):
        return None if os.path.isdir(path) else load_recipe(path)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, Path(path).name)
        copy.write_bytes(storage.read_bytes(path))
        return load_recipe(copy)


def checkpoint_of(source: str | os.PathLike[str], best: bool = False) -> Checkpoint:
    """Opens the checkpoint that `source` names: for a run folder or a recipe, the newest whole one or the best."""
    recipe = recipe_at(source)
    _refuse_a_job(source, recipe)
    if recipe is None:
        checkpoint = open_checkpoint(source)
        if checkpoint.path != storage.normalize(source):
            return newest_or_best(checkpoint, best)
        if best:
            raise CheckpointError(f"--best: {source} is one checkpoint. Name its run's folder, or leave --best out.")
        return checkpoint
    if newest := newest_checkpoint(recipe.save_folder):
        return newest_or_best(newest, best)
    raise CheckpointError(
        f"the save_folder of {source}, {recipe.save_folder}, holds no whole checkpoint. Train it first with "
        f"`llmft train {source}`; if the run saved elsewhere, name that folder instead of the recipe."
    )


def _refuse_a_job(source: str | os.PathLike[str], recipe: Recipe | None) -> None:
    """Refuses a job of several adapters, since only the user knows which of them is meant."""
    folder = storage.normalize(recipe.save_folder if recipe else source)
    names = list(recipe.adapter_recipes) if recipe else []
    if (names or not recipe) and storage.is_folder(folder) and not catalog.slots(folder):
        with suppress(storage.MissingFile, ValueError, TypeError, KeyError):  # The summary lists the best one first.
            names = [str(row["name"]) for row in json.loads(storage.read_bytes(storage.join(folder, "summary.json")))]
    if names:
        raise CheckpointError(
            f"{source} is a job of several adapters. Name the run folder of one, such as "
            f"{storage.join(folder, names[0])}."
        )


def base_of(checkpoint: Checkpoint, recipe: Recipe | None = None, is_trusted: bool = False) -> Base:
    """Finds the exact model that the run started from. If its folder has moved, `recipe` can say where it is now.

    Its remote code runs only if the user trusts it, through `recipe` or `is_trusted`. That the checkpoint says it was
    trusted is not enough.
    """
    recorded = checkpoint.identity.base
    had_trust = recorded.trust_remote_code or bool(select(checkpoint.recipe, "tokenizer.kwargs.trust_remote_code"))
    is_trusted = is_trusted or bool(recipe and recipe.trusts_remote_code)
    if had_trust and not is_trusted and b'"auto_map"' in checkpoint.tokenizer_files.get("tokenizer_config.json", b""):
        raise ModelError(f"the tokenizer of {checkpoint.path} has its own Python code. {HOW_TO_TRUST}")
    written = select(checkpoint.recipe, "model.pretrained_model_name_or_path")
    names = _candidate_bases(
        checkpoint, recipe.model.pretrained_model_name_or_path if recipe else None, written, is_trusted and had_trust
    )
    token = recipe.model.use_auth_token if recipe else select(checkpoint.recipe, "model.use_auth_token")
    problems = []
    for name in names:
        model = Model(
            pretrained_model_name_or_path=name,
            revision=recorded.revision,
            pretrained=recorded.pretrained,
            config_overrides=recorded.config_overrides,
            trust_remote_code=is_trusted and had_trust,
            use_auth_token=token or None,
        )
        try:
            base = Base.find(model)
            # transformers may have a class of the same name, but the run was trained with the model's own.
            if recorded.trust_remote_code and not is_trusted and getattr(base.config, "auto_map", None):
                raise ModelError(f"'{name}' has its own Python code. {HOW_TO_TRUST}")
            if base.fingerprint == recorded.fingerprint:
                if base.name != recorded.name:
                    console.notice(
                        f"using the base model in {base.name}; the run found the same one in {recorded.name}"
                    )
                return base.with_head(recorded.labels)
            problems.append(
                f"the base model {name} has changed since {checkpoint.path} was trained on it, so the result would "
                "be wrong. Restore the original."
            )
        except ModelError as error:
            if HOW_TO_TRUST in str(error):
                raise
            problems.append(str(error))
    problem = problems[0] if problems else f"the base model of {checkpoint.path} is no longer in {recorded.name}."
    raise ModelError(
        f"{problem} If it is somewhere else now, give a recipe as the source, with that folder as "
        "model.pretrained_model_name_or_path and the run's folder as save_folder."
    )


def _candidate_bases(checkpoint: Checkpoint, named: str | None, written: str | None, runs_code: bool) -> list[str]:
    """Lists the folders or Hub ids where the base may be. Guessing is safe, because the caller checks the fingerprint.

    `named` is from the recipe given to the export, and `written` is from the recipe saved in the checkpoint.
    """
    recorded = checkpoint.identity.base.name
    folders = [os.path.expanduser(name) for name in (named, recorded, written) if name]
    if is_hub_id(recorded):
        # The base came from the Hub. A local copy that the user names is tried first.
        return [folders[0], recorded] if named and os.path.isdir(folders[0]) else [recorded]
    if storage.is_remote(recorded):  # The base is a run on S3.
        return list(dict.fromkeys(filter(None, [recorded, named])))
    # Also look in the folders above the checkpoint. Not with `trust_remote_code`, though, since reading a config
    # would then run code from a folder that the user never named.
    if not storage.is_remote(checkpoint.path) and not runs_code:
        for parent in Path(checkpoint.path).absolute().parents:
            folders += [os.path.join(parent, name) for name in (written, os.path.basename(recorded)) if name]
    if RUN_REVISION.fullmatch(checkpoint.identity.base.revision or ""):  # the cache may have it, even if it is gone
        return list(dict.fromkeys([recorded, *filter(storage.is_folder, folders)]))
    return list(dict.fromkeys(os.path.abspath(name) for name in folders if Path(name, "config.json").is_file()))
