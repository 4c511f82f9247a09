"""Which checkpoints a run folder holds, and their removal. Nothing here is collective.

When a run restarts from an earlier step, the later checkpoints are at first only marked as discarded. They are removed
once that run has saved a whole checkpoint, so that a mistaken or short-lived run destroys nothing.
"""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from llmft import console, storage
from llmft.checkpoint.manifest import MANIFEST, is_own_file, read_manifest
from llmft.errors import CheckpointError, Damage

DISCARDED = "discarded_checkpoints.json"
_NAME = re.compile(r"ep(\d+)-ba(\d+)")


class Slot(NamedTuple):
    """A folder with a checkpoint's name, whole or not."""

    step: int
    epoch: int
    name: str
    path: str


def checkpoint_name(epoch: int, step: int) -> str:
    return f"ep{epoch}-ba{step}"


def is_checkpoint_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def slots(folder: str) -> list[Slot]:
    """Newest first."""
    found = [
        Slot(int(match[2]), int(match[1]), entry.name, storage.join(folder, entry.name))
        for entry in storage.list_folder(folder)
        if entry.is_folder and (match := _NAME.fullmatch(entry.name))
    ]
    return sorted(found, reverse=True)


def discarded_slots(folder: str) -> list[Slot]:
    marks = _read_marks(folder)
    return [slot for slot in slots(folder) if slot.name in marks and marks[slot.name] == _manifest_digest(slot)]


def current_slots(folder: str) -> list[Slot]:
    discarded = discarded_slots(folder)
    return [slot for slot in slots(folder) if slot not in discarded]


def has_manifest(slot: Slot) -> bool:
    return storage.exists(storage.join(slot.path, MANIFEST))


def stored_bytes(checkpoints: list[Slot]) -> int:
    return sum(
        entry.size for slot in checkpoints for entry in storage.list_folder(slot.path) if is_own_file(entry.name)
    )


def discard_after(folder: str, step: int) -> list[str]:
    """Marks the checkpoints after `step` as discarded, or all of them for step 0, and returns the marked names.

    It also removes the files that killed writes left behind.
    """
    marked = discarded_slots(folder)
    marks: dict[str, str | None] = {}
    for slot in slots(folder):
        if not has_manifest(slot) and _has_own_files(slot.path):
            console.notice(f"removing what an unfinished save left in {slot.path}")
        sweep(slot.path)
        if (slot.step > step or step == 0 or slot in marked) and (digest := _manifest_digest(slot)):
            marks[slot.name] = digest
    _write_marks(folder, marks)
    for entry in storage.list_folder(folder):
        if storage.intended_name(entry.name):
            storage.remove_file(storage.join(folder, entry.name))
    return list(marks)


def tidy(folder: str, newest: str, keep: int, spared_step: int | None, spared_name: str | None) -> None:
    """Once the checkpoint named `newest` is whole: remove the discarded ones, and the oldest beyond `keep`."""
    for slot in discarded_slots(folder):
        if slot.name not in (newest, spared_name):
            _remove(slot.path)
    # The marks of those that are still there have to stay: the spared one, and any link.
    _write_marks(folder, {slot.name: _manifest_digest(slot) for slot in discarded_slots(folder) if slot.name != newest})
    if keep < 0:
        return
    current = current_slots(folder)
    kept = 1
    older = current[[slot.name for slot in current].index(newest) + 1 :]
    for slot in older:
        with suppress(CheckpointError):  # a checkpoint in a newer format is left alone
            is_complete = _is_complete(slot.path)
            if kept < keep:
                if is_complete:
                    kept += 1
            elif slot.step != spared_step and slot.name != spared_name:
                _remove(slot.path)


def set_aside_if_discarded(folder: str, name: str) -> None:
    """Frees the name of an earlier run's checkpoint for this run's, without losing it."""
    if name in (slot.name for slot in discarded_slots(folder)):
        path = storage.join(folder, name)
        targets = (f"{path}.loaded{number if number > 1 else ''}" for number in itertools.count(1))
        target = next(target for target in targets if not storage.exists(target))
        storage.move_folder(path, target)
        console.notice(f"this run now saves {path} itself, so the checkpoint that load_path named is now {target}")


def sweep(checkpoint: str) -> None:
    """Remove the files of unfinished or replaced saves from one checkpoint's folder."""
    if not storage.exists(storage.join(checkpoint, MANIFEST)):
        _remove(checkpoint)
    elif _is_complete(checkpoint):
        _remove_unlisted(checkpoint, read_manifest(checkpoint).files)


def _remove_unlisted(checkpoint: str, listed: Collection[str]) -> None:
    if os.path.islink(checkpoint):
        return
    for entry in storage.list_folder(checkpoint):
        if is_own_file(entry.name) and entry.name not in listed and not entry.is_folder:
            storage.remove_file(storage.join(checkpoint, entry.name))


def _remove(checkpoint: str) -> None:
    """The manifest goes first, so that a kill leaves an unfinished save and not a damaged checkpoint."""
    if os.path.islink(checkpoint):
        return
    if _has_own_files(checkpoint):
        storage.remove_file(storage.join(checkpoint, MANIFEST))
        _remove_unlisted(checkpoint, ())
    storage.remove_folder_if_empty(checkpoint)


def _has_own_files(checkpoint: str) -> bool:
    return any(is_own_file(entry.name) for entry in storage.list_folder(checkpoint))


def _is_complete(checkpoint: str) -> bool:
    """Whether every file is there with the right size. Checksums would read each old checkpoint at every save."""
    try:
        files = read_manifest(checkpoint).files
    except Damage:
        return False
    sizes = {entry.name: entry.size for entry in storage.list_folder(checkpoint)}
    return all(sizes.get(name) == record.size for name, record in files.items())


def _manifest_digest(slot: Slot) -> str | None:
    """Identifies one save, so that a mark on a discarded checkpoint does not apply to a later one of its name."""
    with suppress(storage.MissingFile):
        return hashlib.sha256(storage.read_bytes(storage.join(slot.path, MANIFEST))).hexdigest()
    return None


def _read_marks(folder: str) -> dict[str, str]:
    path = storage.join(folder, DISCARDED)
    try:
        return dict(json.loads(storage.read_bytes(path))["manifest_sha256"])
    except storage.MissingFile:
        return {}
    except (ValueError, LookupError, TypeError):
        raise CheckpointError(
            f"{path} should list the checkpoints that a later run discarded, and cannot be read. "
            "Remove it, together with any checkpoint there that you no longer want."
        ) from None


def _write_marks(folder: str, marks: dict[str, str | None]) -> None:
    path = storage.join(folder, DISCARDED)
    if marks:
        storage.write_bytes(path, json.dumps({"manifest_sha256": marks}, indent=1).encode())
    elif storage.exists(path):
        storage.remove_file(path)
