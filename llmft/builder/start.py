"""Decides where a run starts from: the base model, a checkpoint's weights, or a checkpoint's whole state.

`llmft data` uses this too, so it imports nothing that builds a model, which would take seconds.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llmft.checkpoint import catalog
from llmft.checkpoint.best import meant_by
from llmft.checkpoint.reader import Checkpoint, newest_checkpoint, open_checkpoint, read_state, read_tokenizer_files
from llmft.checkpoint.run_folder import RunFolder
from llmft.config.recipe import Recipe
from llmft.config.settings import with_settings
from llmft.config.yaml_parsing import select
from llmft.distributed.topology import Channel
from llmft.errors import CheckpointError, StorageError
from llmft.io import console, storage
from llmft.io.repository import Repository

_WEIGHT_SETTINGS = re.compile(r"model\.(revision|train_vision|processor_kwargs|lora\.(?!args\.lora_dropout))")
START_ANEW = "To start a new run, choose another save_folder or set save_overwrite: true without autoresume."


@dataclass(frozen=True)
class Start:
    recipe: Recipe
    """On a resume, the checkpoint's settings fill in whatever the recipe leaves unset."""
    resumed: Checkpoint | None = None
    """The checkpoint whose whole state the run continues from."""
    initial_weights: Checkpoint | None = None
    """The checkpoint that gives the trainable weights of step 0, and nothing else."""
    is_in_folder: bool = False
    """Whether `resumed` is one of the run folder's checkpoints, so that the folder's history belongs to this run."""

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.resumed or self.initial_weights

    @property
    def tokenizer_files(self) -> dict[str, bytes] | None:
        """Saved weights keep the tokenizer and the chat template of their training, unless the recipe names another."""
        if self.checkpoint and _keeps_tokenizer(self.recipe, self.checkpoint.recipe, is_resumed=bool(self.resumed)):
            return self.checkpoint.tokenizer_files
        return None


def find_start(recipe: Recipe, folder: RunFolder, channel: Channel) -> Start:
    has_checkpoints = channel.from_first(folder.has_checkpoints)
    if has_checkpoints:
        _require_no_input_in(folder, recipe)
    if recipe.autoresume and has_checkpoints:
        if not (newest := newest_checkpoint(folder.path, channel)):
            raise CheckpointError(f"autoresume: every checkpoint in {folder.path} is damaged. {START_ANEW}")
        if recipe.load_path and not any(_is_same(recipe.load_path, path) for path in (newest.path, folder.path)):
            console.notice(
                f"load_path is passed over: autoresume wins, and continues from {newest.path}. To go back to "
                f"{recipe.load_path}, and discard what came later, run once with autoresume=false save_overwrite=true"
            )
        return _resume(recipe, newest, is_in_folder=True)

    start = Start(recipe)
    if recipe.load_path and recipe.load_weights_only:
        loaded = open_initial_weights(recipe.load_path, channel)
        # The weights need their base's commit and their adapter's shape. Every other setting starts afresh.
        needed = {name: value for name, value in loaded.identity.settings.items() if _WEIGHT_SETTINGS.match(name)}
        start = Start(with_settings(recipe, needed, loaded.recipe), initial_weights=loaded)
    elif recipe.load_path:
        loaded = open_checkpoint(recipe.load_path, channel)
        start = _resume(recipe, loaded, channel.from_first(lambda: _has_history_in(folder, loaded)))
    if has_checkpoints and not recipe.save_overwrite:
        newest = newest_checkpoint(folder.path, channel) if start.resumed else None
        if not (newest and start.resumed and _is_same(newest.path, start.resumed.path)):
            raise CheckpointError(
                f"save_folder: {folder.path} already holds checkpoints. Set autoresume: true to continue that run, "
                "or save_overwrite: true to replace it, or choose another save_folder."
            )
    return start


def _require_no_input_in(folder: RunFolder, recipe: Recipe) -> None:
    """A run that saves where its own base or teacher lies would discard the checkpoint that it stands on."""
    teaching = recipe.objective.teaching
    sampling = recipe.objective.sampling
    inputs = [
        ("model.pretrained_model_name_or_path", recipe.model.pretrained_model_name_or_path),
        ("model.pretrained_lora_id_or_path", recipe.model.pretrained_lora_id_or_path),
        ("objective.teacher", teaching.teacher if teaching else None),
        *(("objective.rewards", name) for name in (sampling.rewards if sampling else ())),
    ]
    for key, name in inputs:
        for path in _runs_needed_by(storage.normalize(name)) if name else ():
            if _is_same(path, folder.path) or name_in_folder(path, folder):
                raise CheckpointError(
                    f"save_folder: {folder.path} holds the run that {key} names, or its base. Choose another "
                    "save_folder; or, to train that run further, name its own base model, and set autoresume: true."
                )


def _runs_needed_by(name: str) -> list[str]:
    """Lists the run of this name, the run that is its base, and so on. A model that is no run gives none."""
    runs: list[str] = []
    with suppress(CheckpointError, StorageError):  # loading the model says what is wrong with it
        while name not in runs and Repository(name, "").is_run:
            runs.append(name)
            saved = catalog.finished_slots(name)
            name = read_state(saved[0].path if saved else name).identity.base.name
    return runs


def preview_start(recipe: Recipe) -> tuple[Recipe, dict[str, bytes] | None]:
    """Returns the `recipe` and `tokenizer_files` of the `Start` that training would use, without reading weights."""
    for source in filter(None, (recipe.save_folder if recipe.autoresume else None, recipe.load_path)):
        is_resumed = not recipe.load_weights_only or (recipe.autoresume and source == recipe.save_folder)
        paths = []
        with suppress(StorageError):
            paths = [slot.path for slot in catalog.current_slots(storage.normalize(source))] or [source]
        for path in paths:
            with suppress(CheckpointError, StorageError):  # training says what is wrong with it
                state = read_state(path)
                files = read_tokenizer_files(path)
                resolved = with_settings(recipe, state.identity.settings, state.recipe) if is_resumed else recipe
                return resolved, files if _keeps_tokenizer(recipe, state.recipe, is_resumed) else None
    return recipe, None


def open_initial_weights(load_path: str, channel: Channel) -> Checkpoint:
    """Opens `load_path`. A run folder means its newest checkpoint, or its best under early stopping. Collective."""
    loaded = open_checkpoint(load_path, channel)
    if not loaded.identity.means_best or loaded.path == storage.normalize(load_path):
        return loaded
    folder = storage.normalize(load_path)
    path = channel.from_first(lambda: meant_by(folder, loaded.path, loaded.identity, loaded.progress))
    return loaded if path == loaded.path else open_checkpoint(path, channel)


def _keeps_tokenizer(recipe: Recipe, saved_recipe: dict[str, Any], is_resumed: bool) -> bool:
    return not recipe.tokenizer.name or (is_resumed and recipe.tokenizer.name == select(saved_recipe, "tokenizer.name"))


def _resume(recipe: Recipe, checkpoint: Checkpoint, is_in_folder: bool) -> Start:
    recipe = with_settings(recipe, checkpoint.identity.settings, checkpoint.recipe)
    return Start(recipe, resumed=checkpoint, is_in_folder=is_in_folder)


def _has_history_in(folder: RunFolder, checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint is in the folder, and the folder's logs are still those of the checkpoint's run.

    A run that was replaced keeps its checkpoints until the new run has saved, but its logs are gone by then.
    """
    name = name_in_folder(checkpoint.path, folder)
    is_discarded = name in [slot.name for slot in catalog.discarded_slots(folder.path)]
    return name is not None and not (is_discarded and folder.logged_run() not in (None, checkpoint.identity.run_id))


def name_in_folder(checkpoint: str | None, folder: RunFolder) -> str | None:
    """Returns the checkpoint's name if it lies in this folder, and otherwise None."""
    parent, name = os.path.split(os.path.realpath(checkpoint or folder.path))
    return name if _is_same(parent, folder.path) else None


def _is_same(path: str, other: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)
