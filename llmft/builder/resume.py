"""Decides where a run starts from, and refuses a checkpoint that belongs to another run.

Says how a resumed run differs from the one that saved its checkpoint, and forgets what no longer holds.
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
_OF_THE_WEIGHTS = re.compile(r"model\.(revision|lora\.(?!args\.lora_dropout))")
FROM_WEIGHTS = "To train on from its weights, set load_path and load_weights_only: true, with a new save_folder."
_START_ANEW = "To start a new run, choose another save_folder or set save_overwrite: true without autoresume."


@dataclass(frozen=True)
class Start:
    recipe: Recipe
    """On a resume it has the checkpoint's settings wherever it had none of its own."""
    resumed: Checkpoint | None = None
    """The whole state continues from here."""
    initial_weights: Checkpoint | None = None
    """The trainable weights at step 0."""
    is_in_folder: bool = False
    """Whether `resumed` is one of the run folder's own checkpoints, so that the folder's past is this run's."""

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.resumed or self.initial_weights

    @property
    def tokenizer_files(self) -> dict[str, bytes] | None:
        """Weights keep the tokenizer and the template of their training, unless the recipe names another."""
        if self.checkpoint and _keeps_tokenizer(self.recipe, self.checkpoint.recipe, is_resumed=bool(self.resumed)):
            return self.checkpoint.tokenizer_files
        return None


def _keeps_tokenizer(recipe: Recipe, written_then: dict[str, Any], is_resumed: bool) -> bool:
    return not recipe.tokenizer.name or (is_resumed and recipe.tokenizer.name == select(written_then, "tokenizer.name"))


def _resume(recipe: Recipe, checkpoint: Checkpoint, is_in_folder: bool) -> Start:
    recipe = with_settings(recipe, checkpoint.identity.settings, checkpoint.recipe)
    return Start(recipe, resumed=checkpoint, is_in_folder=is_in_folder)


def preview_start(recipe: Recipe) -> tuple[Recipe, dict[str, bytes] | None]:
    """The `recipe` and the `tokenizer_files` of the start that training would make. It reads no weights."""
    for source in filter(None, (recipe.save_folder if recipe.autoresume else None, recipe.load_path)):
        is_resumed = not recipe.load_weights_only or (recipe.autoresume and source == recipe.save_folder)
        paths = []
        with suppress(StorageError):
            paths = [slot.path for slot in catalog.current_slots(storage.normalize(source))] or [source]
        for path in paths:
            with suppress(CheckpointError, StorageError):  # training says what is wrong with it
                state, files = read_state(path), read_tokenizer_files(path)
                settled = with_settings(recipe, state.identity.settings, state.recipe) if is_resumed else recipe
                return settled, files if _keeps_tokenizer(recipe, state.recipe, is_resumed) else None
    return recipe, None


def open_initial_weights(load_path: str, channel: Channel) -> Checkpoint:
    """Of a run's folder, the checkpoint that the run stands for. Collective."""
    loaded = open_checkpoint(load_path, channel)
    if not loaded.identity.means_best or loaded.path == storage.normalize(load_path):
        return loaded
    folder = storage.normalize(load_path)
    path = channel.from_first(lambda: meant_by(folder, loaded.path, loaded.identity, loaded.progress))
    return loaded if path == loaded.path else open_checkpoint(path, channel)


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
        # The weights need their base's commit and their adapter's shape. All else starts afresh.
        needed = {name: value for name, value in loaded.identity.settings.items() if _OF_THE_WEIGHTS.match(name)}
        start = Start(with_settings(recipe, needed, loaded.recipe), initial_weights=loaded)
    elif recipe.load_path:
        loaded = open_checkpoint(recipe.load_path, channel)
        start = _resume(recipe, loaded, channel.from_first(lambda: _has_its_past_in(folder, loaded)))
    if has_checkpoints and not recipe.save_overwrite:
        newest = newest_checkpoint(folder.path, channel) if start.resumed else None
        if not (newest and start.resumed and _is_same(newest.path, start.resumed.path)):
            raise CheckpointError(
                f"save_folder: {folder.path} already holds checkpoints. Set autoresume: true to continue that run, "
                "or save_overwrite: true to replace it, or choose another save_folder."
            )
    return start


def _has_its_past_in(folder: RunFolder, checkpoint: Checkpoint) -> bool:
    """A run that was replaced keeps its checkpoints until the new one has saved, but its logs are gone by then."""
    name = name_in_folder(checkpoint.path, folder)
    is_discarded = name in [slot.name for slot in catalog.discarded_slots(folder.path)]
    return name is not None and not (is_discarded and logged_run(folder) not in (None, checkpoint.identity.run_id))


def name_in_folder(checkpoint: str | None, folder: RunFolder) -> str | None:
    """The checkpoint's name, if it is one of this folder's."""
    parent, name = os.path.split(os.path.realpath(checkpoint or folder.path))
    return name if _is_same(parent, folder.path) else None


def _is_same(path: str, other: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)


def check_same_model(checkpoint: Checkpoint, identity: RunIdentity, model: nn.Module, towers: tuple[str, ...]) -> None:
    saved, start = checkpoint.identity, f"{checkpoint.path} cannot be loaded"
    if saved.base.fingerprint != identity.base.fingerprint:
        was = saved.base.name + (f" at revision {saved.base.revision}" if saved.base.revision else "")
        raise CheckpointError(
            f"{start}: the base model has changed. It was trained on {was}, with other weights or another config than "
            f"{identity.base.name} has now. Point model.pretrained_model_name_or_path at the original."
        )
    if (saved.lora is None) != (identity.lora is None):
        raise CheckpointError(
            f"{start}: one of it and the recipe has a LoRA adapter and the other is a full fine-tune. Export it with "
            "`llmft export-hf`, and name the export as the base model."
        )
    for key in _ADAPTER_KEYS if saved.lora and identity.lora else ():
        before, now = ((lora or {}).get(key) for lora in (saved.lora, identity.lora))
        _require_same(f"{start}: the adapter's shape has changed", f"model.lora.args.{key}", before, now)
    stored = checkpoint.weight_shapes
    if not identity.lora:  # text never trains a wrapper's towers, so it does not matter whether they were saved
        stored = {name: shape for name, shape in stored.items() if not is_within(name, towers)}
    may_be_saved = stored.keys() if identity.lora else ()  # frozen weights that came with a pretrained adapter
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad or name in may_be_saved}
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
    if differing := sorted(name for name in stored.keys() | shapes.keys() if stored.get(name) != shapes.get(name)):
        name, what = differing[0], "the adapter's shape has" if identity.lora else "the trainable weights have"
        raise CheckpointError(
            f"{start}: {what} changed. {name} is {stored.get(name, 'absent')} there, and {shapes.get(name, 'absent')} "
            "by the recipe. Restore the recipe's target modules, added tokens and frozen layers."
        )


def check_same_run(
    checkpoint: Checkpoint, identity: RunIdentity, order_seed: int | None, recipe: Recipe, data: Data
) -> None:
    saved, start = checkpoint.identity, f"{checkpoint.path} cannot be resumed"
    if not any(name.startswith("optimizer/") for name in checkpoint.shapes):
        raise CheckpointError(f"{start}: it was saved with save_weights_only. {FROM_WEIGHTS}")
    _require_same(start, "objective.name", saved.objective, identity.objective)
    if saved.data_fingerprint != identity.data_fingerprint:
        raise CheckpointError(f"{start}: {explain_other_data(checkpoint, recipe, data)} {FROM_WEIGHTS}")
    if saved.teacher_fingerprint != identity.teacher_fingerprint:
        raise CheckpointError(
            f"{start}: objective.teacher has other weights or another config than the run has learned from so far. "
            f"Name the original. {FROM_WEIGHTS}"
        )
    _require_same(start, "optimizer.name", saved.optimizer, identity.optimizer)
    _require_same(
        start, "the data order's seed (seed, shuffle, shuffle_seed)", checkpoint.progress.order_seed, order_seed
    )
    for key in ("quantization", "config_overrides"):
        before, now = getattr(saved.base, key), getattr(identity.base, key)
        _require_same(f"{start}: the base model has changed", f"model.{key}", before, now)


def _require_same(start: str, key: str, before: Any, now: Any) -> None:
    if before != now:
        raise CheckpointError(f"{start}: {key} was {before} and is now {now}. Set it back. {_START_ANEW}")


_EVAL_RECORD = ("eval_loss", "eval_step", "best_eval_loss", "best_step", "best_epoch", "eval_loss_to_beat")
_DECIDES_THE_DATA = re.compile(r"(train_loader\.dataset|tokenizer)\..*|max_seq_len|seed")


def announce_resume(checkpoint: Checkpoint, recipe: Recipe, identity: RunIdentity) -> Progress:
    """Returns the progress to go on from."""
    saved, progress = checkpoint.identity, checkpoint.progress
    changed = _differences(checkpoint, recipe)
    digests, listed = environment_digests(recipe.written, saved.run_id), {difference.key for difference in changed}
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
    return progress.model_copy(update=dict.fromkeys(_EVAL_RECORD) | {"evals_since_best": 0, "eval_losses": {}})


def _eval_loss_means_something_else(saved: RunIdentity, identity: RunIdentity, changed: list[Difference]) -> bool:
    keys = ["objective."]
    if saved.eval_fingerprint is None:  # so only the recipe can tell
        keys += ["eval_loader", "eval_subset_num_batches"]
    elif saved.eval_fingerprint != identity.eval_fingerprint:
        return True
    return any(difference.key.startswith(tuple(keys)) for difference in changed)


def explain_other_data(checkpoint: Checkpoint, recipe: Recipe, data: Data) -> str:
    """Why the training data's fingerprint is not the checkpoint's, as far as that can be told, and what restores it."""
    changed = [own for own in _differences(checkpoint, recipe) if _DECIDES_THE_DATA.fullmatch(own.key)]
    listed = "; ".join(f"{difference.key}: {difference.change}" for difference in changed)
    in_recipe = f" The recipe differs in {listed}." if changed else ""
    drawing = ", or the weights and seeds of its mixture" if data.train.mixture else ""
    return (
        "the training data has changed (its rows, or the tokenizer, template or max_seq_len that turn them into "
        f"tokens{drawing}), so its place in the data means nothing.{in_recipe} Restore the data."
        + remark_on_release(checkpoint.identity)
    )


def remark_on_release(saved: RunIdentity) -> str:
    """For a message about a run's data, since a release may mend how a file is read. Empty for a run of this one."""
    if saved.llmft_version == VERSION:
        return ""
    return (
        f" If the files are as they were, this release reads them otherwise than llmft {saved.llmft_version}, which "
        "saved the run. CHANGELOG.md says what has changed, and which keys give the old tokens; that release can "
        "also finish the run."
    )


def _differences(checkpoint: Checkpoint, recipe: Recipe) -> list[Difference]:
    return differences(checkpoint.recipe, recipe.written, checkpoint.identity.settings)
