"""Decides where a run starts from: the base model, a checkpoint's weights, or a checkpoint's whole state.

`find_start` makes that choice. `check_same_model` and `check_same_run` then refuse a checkpoint that belongs to another
model or run. Last, `announce_resume` tells the user how the recipe has changed, and forgets the eval losses that no
longer hold.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from llmft.checkpoint import catalog
from llmft.checkpoint.best import meant_by
from llmft.checkpoint.reader import Checkpoint, newest_checkpoint, open_checkpoint, read_state, read_tokenizer_files
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.differences import Difference, differences, environment_digests
from llmft.config.recipe import Recipe
from llmft.config.settings import with_settings
from llmft.config.yaml_parsing import select
from llmft.data.preparation import Data
from llmft.distributed.topology import Channel
from llmft.errors import CheckpointError, StorageError
from llmft.io import console, storage
from llmft.model.loading.structure import is_within
from llmft.training.hooks.run_logs import logged_run
from llmft.version import VERSION

_ADAPTER_KEYS = (
    "r",
    "lora_alpha",
    "use_rslora",
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "trainable_token_indices",
)
_WEIGHT_SETTINGS = re.compile(r"model\.(revision|lora\.(?!args\.lora_dropout))")
_DATA_SETTINGS = re.compile(r"(train_loader\.dataset|tokenizer)\..*|max_seq_len|seed")
_EVAL_FIELDS = ("eval_loss", "eval_step", "best_eval_loss", "best_step", "best_epoch", "eval_loss_to_beat")
FROM_WEIGHTS = "To train on from its weights, set load_path and load_weights_only: true, with a new save_folder."
_START_ANEW = "To start a new run, choose another save_folder or set save_overwrite: true without autoresume."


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
    if recipe.autoresume and has_checkpoints:
        if not (newest := newest_checkpoint(folder.path, channel)):
            raise CheckpointError(f"autoresume: every checkpoint in {folder.path} is damaged. {_START_ANEW}")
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
    return name is not None and not (is_discarded and logged_run(folder) not in (None, checkpoint.identity.run_id))


def name_in_folder(checkpoint: str | None, folder: RunFolder) -> str | None:
    """Returns the checkpoint's name if it lies in this folder, and otherwise None."""
    parent, name = os.path.split(os.path.realpath(checkpoint or folder.path))
    return name if _is_same(parent, folder.path) else None


def _is_same(path: str, other: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)


def check_same_model(checkpoint: Checkpoint, identity: RunIdentity, model: nn.Module, towers: tuple[str, ...]) -> None:
    """Refuses a checkpoint whose weights do not fit the recipe's base model and adapter."""
    saved = checkpoint.identity
    prefix = f"{checkpoint.path} cannot be loaded"
    if saved.base.fingerprint != identity.base.fingerprint:
        was = saved.base.name + (f" at revision {saved.base.revision}" if saved.base.revision else "")
        raise CheckpointError(
            f"{prefix}: the base model has changed. It was trained on {was}, with other weights or another config than "
            f"{identity.base.name} has now. Point model.pretrained_model_name_or_path at the original."
        )
    if (saved.lora is None) != (identity.lora is None):
        raise CheckpointError(
            f"{prefix}: one of it and the recipe has a LoRA adapter and the other is a full fine-tune. Export it with "
            "`llmft export-hf`, and name the export as the base model."
        )
    if saved.lora and identity.lora:
        for key in _ADAPTER_KEYS:
            before = saved.lora.get(key)
            now = identity.lora.get(key)
            _require_same(f"{prefix}: the adapter's shape has changed", f"model.lora.args.{key}", before, now)
    stored = checkpoint.weight_shapes
    if not identity.lora:  # text never trains a wrapper's towers, so it does not matter whether they were saved
        stored = {name: shape for name, shape in stored.items() if not is_within(name, towers)}
    may_be_saved = stored.keys() if identity.lora else ()  # frozen weights that came with a pretrained adapter
    shapes = {
        name: tuple(parameter.shape)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or name in may_be_saved
    }
    if differing := sorted(name for name in stored.keys() | shapes.keys() if stored.get(name) != shapes.get(name)):
        name = differing[0]
        what = "the adapter's shape has" if identity.lora else "the trainable weights have"
        raise CheckpointError(
            f"{prefix}: {what} changed. {name} is {stored.get(name, 'absent')} there, and {shapes.get(name, 'absent')} "
            "by the recipe. Restore the recipe's target modules, added tokens and frozen layers."
        )


def check_same_run(
    checkpoint: Checkpoint, identity: RunIdentity, order_seed: int | None, recipe: Recipe, data: Data
) -> None:
    """Refuses to resume without the optimizer's state, or with another objective, data, teacher, optimizer or base."""
    saved = checkpoint.identity
    prefix = f"{checkpoint.path} cannot be resumed"
    if not any(name.startswith("optimizer/") for name in checkpoint.shapes):
        raise CheckpointError(f"{prefix}: it was saved with save_weights_only. {FROM_WEIGHTS}")
    _require_same(prefix, "objective.name", saved.objective, identity.objective)
    if saved.data_fingerprint != identity.data_fingerprint:
        raise CheckpointError(f"{prefix}: {explain_other_data(checkpoint, recipe, data)} {FROM_WEIGHTS}")
    if saved.teacher_fingerprint != identity.teacher_fingerprint:
        raise CheckpointError(
            f"{prefix}: objective.teacher has other weights or another config than the run has learned from so far. "
            f"Name the original. {FROM_WEIGHTS}"
        )
    _require_same(prefix, "optimizer.name", saved.optimizer, identity.optimizer)
    _require_same(
        prefix, "the data order's seed (seed, shuffle, shuffle_seed)", checkpoint.progress.order_seed, order_seed
    )
    for key in ("quantization", "config_overrides"):
        before = getattr(saved.base, key)
        now = getattr(identity.base, key)
        _require_same(f"{prefix}: the base model has changed", f"model.{key}", before, now)


def _require_same(prefix: str, key: str, before: Any, now: Any) -> None:
    if before != now:
        raise CheckpointError(f"{prefix}: {key} was {before} and is now {now}. Set it back. {_START_ANEW}")


def announce_resume(checkpoint: Checkpoint, recipe: Recipe, identity: RunIdentity) -> Progress:
    """Tells the user what has changed since the checkpoint, and returns the progress to continue from."""
    saved = checkpoint.identity
    progress = checkpoint.progress
    changed = _differences(checkpoint, recipe)
    digests = environment_digests(recipe.written, saved.run_id)
    listed = {difference.key for difference in changed}
    changed += [
        Difference(key, "the environment gives it another value")
        for key, digest in saved.environment_digests.items()
        if digests.get(key, digest) != digest and key not in listed
    ]
    console.say(f"Resuming from {checkpoint.path}")
    if changed:
        lines = "".join(f"\n  {difference.key}: {difference.change}" for difference in changed)
        console.notice(f"the recipe differs from the checkpoint's:{lines}")

    if progress.best_eval_loss is None or not _eval_loss_means_something_else(saved, identity, changed):
        return progress
    message = "the eval set or its loss has changed, so the best eval loss and early stopping start afresh"
    if progress.best_step:
        message += f"; ep{progress.best_epoch}-ba{progress.best_step} no longer counts as the best checkpoint"
    console.notice(message)
    return progress.model_copy(update=dict.fromkeys(_EVAL_FIELDS) | {"evals_since_best": 0, "eval_losses": {}})


def _eval_loss_means_something_else(saved: RunIdentity, identity: RunIdentity, changed: list[Difference]) -> bool:
    keys = ["objective."]
    if saved.eval_fingerprint is None:  # without a fingerprint, only the recipe can show a change
        keys += ["eval_loader", "eval_subset_num_batches"]
    elif saved.eval_fingerprint != identity.eval_fingerprint:
        return True
    return any(difference.key.startswith(tuple(keys)) for difference in changed)


def explain_other_data(checkpoint: Checkpoint, recipe: Recipe, data: Data) -> str:
    """Says, as far as can be told, why the training data's fingerprint is not the checkpoint's, and what to do."""
    changed = [
        difference for difference in _differences(checkpoint, recipe) if _DATA_SETTINGS.fullmatch(difference.key)
    ]
    listed = "; ".join(f"{difference.key}: {difference.change}" for difference in changed)
    in_recipe = f" The recipe differs in {listed}." if changed else ""
    of_mixture = ", or the weights and seeds of its mixture" if data.train.mixture else ""
    return (
        "the training data has changed (its rows, or the tokenizer, template or max_seq_len that turn them into "
        f"tokens{of_mixture}), so its place in the data means nothing.{in_recipe} Restore the data."
        + remark_on_release(checkpoint.identity)
    )


def remark_on_release(saved: RunIdentity) -> str:
    """Returns a hint for an error about a run's data, since a new release may have fixed how a file is read.

    The hint is empty if this release saved the run.
    """
    if saved.llmft_version == VERSION:
        return ""
    return (
        f" If the files are as they were, this release reads them otherwise than llmft {saved.llmft_version}, which "
        "saved the run. CHANGELOG.md says what has changed, and which keys give the old tokens; that release can "
        "also finish the run."
    )


def _differences(checkpoint: Checkpoint, recipe: Recipe) -> list[Difference]:
    return differences(checkpoint.recipe, recipe.written, checkpoint.identity.settings)
