"""Refuses a checkpoint that belongs to another model or run, and tells the user how the recipe has changed since."""

import re
from typing import Any

from torch import nn

from llmft.builder.start import START_ANEW
from llmft.checkpoint.reader import Checkpoint
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.differences import Difference, differences, environment_digests
from llmft.config.recipe import Recipe
from llmft.data.preparation import Data
from llmft.data.rows.column_advice import listed
from llmft.errors import CheckpointError
from llmft.io import console
from llmft.io.repository import RUN_REVISION
from llmft.model.loading.structure import is_within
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
_DATA_SETTINGS = re.compile(r"(train_loader\.dataset|tokenizer)\..*|max_seq_len|seed")
_EVAL_FIELDS = ("eval_loss", "eval_step", "best_eval_loss", "best_step", "best_epoch", "eval_loss_to_beat")
FROM_WEIGHTS = "To train on from its weights, set load_path and load_weights_only: true, with a new save_folder."


def check_same_model(checkpoint: Checkpoint, identity: RunIdentity, model: nn.Module, towers: tuple[str, ...]) -> None:
    """Refuses a checkpoint whose weights do not fit the recipe's base model and adapter."""
    saved = checkpoint.identity
    prefix = f"{checkpoint.path} cannot be loaded"
    if saved.base.fingerprint != identity.base.fingerprint:
        checkpoint_too = "'s checkpoint" if RUN_REVISION.fullmatch(saved.base.revision or "") else ""
        was = saved.base.name + (f" at revision {saved.base.revision}" if saved.base.revision else "")
        raise CheckpointError(
            f"{prefix}: the base model has changed. It was trained on {was}, with other weights or another config than "
            f"{identity.base.name} has now. Point model.pretrained_model_name_or_path at the original{checkpoint_too}."
        )
    if saved.base.labels != identity.base.labels:
        had, needed = (
            f"a head for {listed(run.base.labels)}" if run.base.labels else "a language model's head"
            for run in (saved, identity)
        )
        raise CheckpointError(
            f"{prefix}: it has {had}, and the recipe needs {needed}. To put a new head on it, name it as "
            "model.pretrained_model_name_or_path instead."
        )
    if (saved.lora is None) != (identity.lora is None):
        raise CheckpointError(
            f"{prefix}: one of it and the recipe has a LoRA adapter and the other is a full fine-tune. Name it as "
            "model.pretrained_model_name_or_path instead."
        )
    if saved.lora and identity.lora:
        for key in _ADAPTER_KEYS:
            before = saved.lora.get(key)
            now = identity.lora.get(key)
            _require_same(f"{prefix}: the adapter's shape has changed", f"model.lora.args.{key}", before, now)
    before, now = (run.settings.get("model.train_vision", "none") for run in (saved, identity))
    _require_same(f"{prefix}: the trainable weights have changed", "model.train_vision", before, now)
    stored = checkpoint.weight_shapes
    if not identity.lora and now == "none":  # it does not matter whether towers that were never trained were saved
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
    before, now = (run.settings.get("model.processor_kwargs", {}) for run in (saved, identity))
    _require_same(f"{prefix}: the images have changed", "model.processor_kwargs", before, now)
    for key in ("quantization", "config_overrides"):
        before = getattr(saved.base, key)
        now = getattr(identity.base, key)
        _require_same(f"{prefix}: the base model has changed", f"model.{key}", before, now)


def _require_same(prefix: str, key: str, before: Any, now: Any) -> None:
    if before != now:
        raise CheckpointError(f"{prefix}: {key} was {before} and is now {now}. Set it back. {START_ANEW}")


def announce_resume(checkpoint: Checkpoint, recipe: Recipe, identity: RunIdentity) -> Progress:
    """Tells the user what has changed since the checkpoint, and returns the progress to continue from."""
    saved = checkpoint.identity
    progress = checkpoint.progress
    changed = _differences(checkpoint, recipe)
    digests = environment_digests(recipe.written, saved.run_id)
    written = {difference.key for difference in changed}
    changed += [
        Difference(key, "the environment gives it another value")
        for key, digest in saved.environment_digests.items()
        if digests.get(key, digest) != digest and key not in written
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
    keys = "; ".join(f"{difference.key}: {difference.change}" for difference in changed)
    in_recipe = f" The recipe differs in {keys}." if changed else ""
    of_mixture = ", or the weights and seeds of its mixture" if data.train.mixture else ""
    return (
        "the training data has changed (its rows or images, or the tokenizer, template or max_seq_len that turn "
        f"them into tokens{of_mixture}), so its place in the data means nothing.{in_recipe} Restore the data."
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
