"""Lists the checkpoints of a run folder, and removes those that it no longer needs. Nothing here is collective.

When a run restarts from an earlier step, the later checkpoints are at first only marked as discarded. They are removed
once that run has saved a whole checkpoint as planned, so that a mistaken or short-lived run destroys nothing.

The run folder's record lists each file before a save writes it, so it also covers a save that never got its manifest.
A checkpoint that was copied in has only its manifest to say which files are llmft's.
"""

import hashlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from llmft.checkpoint.manifest import MANIFEST, is_own_file, read_manifest
from llmft.errors import CheckpointError, Damage
from llmft.io import console, storage
from llmft.io.records import Record

DISCARDED = "discarded_checkpoints.json"
_NAME = re.compile(r"ep(\d+)-ba(\d+)")


class Slot(NamedTuple):
    """A folder that has a checkpoint's name, whether or not it holds a whole checkpoint."""

    step: int
    epoch: int
    name: str
    path: str


def checkpoint_name(epoch: int, step: int) -> str:
    return f"ep{epoch}-ba{step}"


def is_checkpoint_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def slots(folder: str) -> list[Slot]:
    """Returns the slots of a run folder, newest first."""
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


def finished_slots(folder: str) -> list[Slot]:
    """Returns the current slots whose save finished, newest first. Some may have been damaged since."""
    return [slot for slot in current_slots(folder) if has_manifest(slot)]


def stored_bytes(checkpoints: list[Slot]) -> int:
    return sum(
        entry.size for slot in checkpoints for entry in storage.list_folder(slot.path) if is_own_file(entry.name)
    )


def listed_files(slot: Slot) -> list[str]:
    """Returns the files in a slot's manifest, as the run's record names them. An unreadable manifest lists none."""
    with suppress(Damage):
        return [f"{slot.name}/{name}" for name in read_manifest(slot.path).files]
    return []


def require_own_manifests(record: Record) -> None:
    """Raises `ForeignFile` for a manifest that is neither readable nor recorded, since it may be another program's."""
    unlisted = set(record.foreign_among(f"{slot.name}/{MANIFEST}" for slot in slots(record.folder)))
    for slot in slots(record.folder):
        if f"{slot.name}/{MANIFEST}" in unlisted and not storage.is_link(slot.path):
            try:
                read_manifest(slot.path)
            except Damage:
                record.require_listed([f"{slot.name}/{MANIFEST}"])


def discard_after(record: Record, step: int) -> list[str]:
    """Marks the checkpoints after `step` as discarded, or all of them for step 0, and returns the marked names.

    It also removes the files that killed saves left behind.
    """
    folder = record.folder
    marked = discarded_slots(folder)
    recorded = _recorded_by_slot(record)
    marks: dict[str, str | None] = {}
    for slot in slots(folder):
        if recorded[slot.name] and not has_manifest(slot):
            console.notice(f"removing what an unfinished save left in {slot.path}")
        _sweep(record, slot, recorded[slot.name])
        if (slot.step > step or step == 0 or slot in marked) and (digest := _manifest_digest(slot)):
            marks[slot.name] = digest
    _write_marks(record, marks)
    return list(marks)


def remove_discarded(record: Record, spared_names: Collection[str | None]) -> None:
    for slot in discarded_slots(record.folder):
        if slot.name not in spared_names:
            _remove(record, slot)


def tidy(record: Record, newest: str, keep: int, spared_step: int | None, spared_name: str | None) -> None:
    """Removes the last autosave, and the checkpoints beyond `keep`.

    Call it once the checkpoint named `newest` is whole. `spared_step` is the best step, and `spared_name` is the
    checkpoint that `load_path` names.
    """
    folder = record.folder
    # The marks of the discarded checkpoints that are still there have to stay.
    _write_marks(record, {slot.name: _manifest_digest(slot) for slot in discarded_slots(folder) if slot.name != newest})
    current = current_slots(folder)
    older = current[[slot.name for slot in current].index(newest) + 1 :]
    autosaves = list(itertools.takewhile(_is_autosave, older))
    surplus = list(autosaves)
    kept = 1  # the newest
    planned_saves = older[len(autosaves) :] if keep >= 0 else []  # with -1, all of them stay
    for slot in planned_saves:
        with suppress(CheckpointError):  # a checkpoint in a newer format is left alone
            is_complete = _is_complete(slot.path)
            if kept < keep:
                kept += is_complete
            else:
                surplus.append(slot)
    for slot in surplus:
        if slot.step != spared_step and slot.name != spared_name:
            _remove(record, slot)


def set_aside(path: str, suffix: str) -> str:
    """Frees a checkpoint's name, without losing what has it now. Returns the new path."""
    targets = (f"{path}.{suffix}{number if number > 1 else ''}" for number in itertools.count(1))
    target = next(target for target in targets if not (storage.exists(target) or storage.is_link(target)))
    storage.move_folder(path, target)
    return target


def sweep(record: Record, slot: Slot) -> None:
    """Removes the files of a checkpoint's folder that the record lists, and that its manifest does not."""
    _sweep(record, slot, _recorded_by_slot(record)[slot.name])


def _recorded_by_slot(record: Record) -> dict[str, set[str]]:
    recorded = defaultdict(set)
    for name in record.names():
        recorded[name.partition("/")[0]].add(name)
    return recorded


def _sweep(record: Record, slot: Slot, listed: set[str]) -> None:
    manifest = f"{slot.name}/{MANIFEST}"
    is_whole = has_manifest(slot)
    kept = {manifest, *listed_files(slot)} if is_whole else set()
    if not listed or kept == {manifest}:  # a manifest that cannot be read may yet be mended
        return
    for entry in storage.list_folder(slot.path):
        name = f"{slot.name}/{entry.name}"
        intended = f"{slot.name}/{storage.intended_name(entry.name)}"
        if not entry.is_folder and (name in listed - kept or intended in listed):
            storage.remove_file(record.path_of(name))
    if not is_whole:
        storage.remove_folder_if_empty(slot.path)
    if listed - kept:
        record.forget(listed - kept)


def _remove(record: Record, slot: Slot) -> None:
    """Removes a checkpoint. Its manifest goes first, so that a kill leaves an unfinished save and no damaged one."""
    manifest = f"{slot.name}/{MANIFEST}"
    files = listed_files(slot)
    if storage.is_link(slot.path) or not (files or _recorded_by_slot(record)[slot.name]):
        return
    record.add([manifest, *files])
    storage.remove_file(record.path_of(manifest))
    sweep(record, slot)


def _is_autosave(slot: Slot) -> bool:
    with suppress(CheckpointError):
        return read_manifest(slot.path).is_autosave
    return False


def _is_complete(checkpoint: str) -> bool:
    """Checks that every file is there with the right size. Checksums would read each old checkpoint at every save."""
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


def _write_marks(record: Record, marks: dict[str, str | None]) -> None:
    if marks:
        record.require_listed([DISCARDED])
        record.add([DISCARDED])
        storage.write_bytes(record.path_of(DISCARDED), json.dumps({"manifest_sha256": marks}, indent=1).encode())
    elif storage.exists(record.path_of(DISCARDED)):
        record.require_listed([DISCARDED])
        storage.remove_file(record.path_of(DISCARDED))
        record.forget([DISCARDED])
