"""Lets a recipe name a run where it would name a model or an adapter, by exporting that run into the cache.

A run is treated like a repository on the Hub. Its revision is one checkpoint with a digest of that checkpoint's
weights, as in `ep1-ba300-5f2c9a01d3e7`. The next run records it, and so keeps its base when the first one trains on.
"""

import hashlib
import io
import time
from contextlib import redirect_stdout
from pathlib import Path

from filelock import FileLock

from llmft.checkpoint import catalog
from llmft.checkpoint.best import meant_by
from llmft.checkpoint.lock import BEAT_SECONDS, MISSED_BEATS, read_holder
from llmft.checkpoint.manifest import MANIFEST, read_manifest
from llmft.checkpoint.reader import read_state
from llmft.errors import CheckpointError, ExportError, ModelError, StorageError
from llmft.export.exporter import export_hf
from llmft.export.source import checkpoint_of
from llmft.io import console, storage
from llmft.io.repository import RUN_REVISION, Repository


def exported(run: Repository) -> Path:
    """Returns the folder of the run's export, which is named after its revision. Only one process writes it."""
    cache = storage.cache_root().absolute() / ("adapters" if run.is_adapter else "models")
    if run.revision and RUN_REVISION.fullmatch(run.revision) and (cache / run.revision).is_dir():
        return cache / run.revision
    try:
        checkpoint = _checkpoint_in(run)
        folder = cache / _revision_of(checkpoint)
        storage.make_folder(str(cache))
        with FileLock(f"{folder}.lock"):
            if not folder.is_dir():
                _export(run, checkpoint, folder)
    except (CheckpointError, ExportError, ModelError, StorageError) as error:
        raise ModelError(f"{run.key}: {error}") from None
    return folder


def require_trained_on(adapter: Repository, base_fingerprint: str) -> None:
    """Refuses a run's adapter on another base than its own, where it would load and yet be wrong."""
    trained_on = read_state(_checkpoint_in(adapter)).identity.base
    if trained_on.fingerprint != base_fingerprint:
        raise ModelError(
            f"{adapter.key}: {adapter.name} was trained on {trained_on.name}, and the recipe's base model is another. "
            "Name that one as model.pretrained_model_name_or_path."
        )


def _checkpoint_in(run: Repository) -> str:
    """Finds the checkpoint of the run's revision, or without one the checkpoint that `export-hf` would take."""
    path = storage.normalize(run.name)
    slots = catalog.slots(path)
    if run.revision:
        # Discarded checkpoints count too, since a run that began from one needs it for as long as it exists.
        candidates = [slot.path for slot in slots if catalog.has_manifest(slot)] if slots else [path]
        for candidate in filter(storage.exists, candidates):
            if f"{_revision_of(candidate)}-".startswith(f"{run.revision}-"):
                return candidate
        raise CheckpointError(
            f"{run.name} has no checkpoint of the revision {run.revision}. If it was removed or trained anew, restore "
            "it; or remove the revision from the recipe, and start a new run."
        )
    if not slots:
        return path if storage.exists(storage.join(path, MANIFEST)) else checkpoint_of(path).path  # which explains
    # Ranks that look at different moments would find different checkpoints.
    if (holder := read_holder(path)) and time.time() - holder.beat < MISSED_BEATS * BEAT_SECONDS:
        raise CheckpointError(f"{path} is still being trained. Wait for it, or name one of its ep*-ba* folders.")
    saved = catalog.finished_slots(path)
    newest = saved[0].path if saved else checkpoint_of(path).path
    state = read_state(newest)
    return meant_by(path, newest, state.identity, state.progress)


def _revision_of(checkpoint: str) -> str:
    state = read_state(checkpoint)
    weights = read_manifest(checkpoint).weight_digests
    digest = hashlib.sha256(f"{state.identity.run_id}{weights}".encode()).hexdigest()
    return f"{catalog.checkpoint_name(state.progress.epoch, state.progress.step)}-{digest[:12]}"


def _export(run: Repository, checkpoint: str, folder: Path) -> None:
    identity = read_state(checkpoint).identity
    if run.is_adapter and not identity.lora:
        raise ModelError(
            f"{run.name} is a full fine-tune, so it has no adapter. Name it as model.pretrained_model_name_or_path."
        )
    if identity.base.quantization and not run.is_adapter:
        console.notice(f"{run.name} was trained on a 4-bit base, and its adapter is merged into the unquantised one")
    console.remark("starting", f"exporting {checkpoint} to {folder.parent}, once ...")
    # What an export says about itself is meant for someone who is about to serve it.
    with redirect_stdout(io.StringIO()), console.remarks_to(lambda label, text: None):
        export_hf(checkpoint, folder, adapter=run.is_adapter, trust_remote_code=run.trusts_code)
