"""Claims a run's `save_folder` for one live run, and checks before the first step that saving there will work."""

import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from llmft.checkpoint import catalog
from llmft.checkpoint.lock import LOCK, FolderLock, read_holder
from llmft.checkpoint.upgrade import files_without_a_record
from llmft.distributed.agreement import on_every_rank, on_first_rank
from llmft.distributed.topology import Topology
from llmft.errors import CheckpointError, StorageError
from llmft.io import console, stalls, storage
from llmft.io.records import ForeignFile, Record

VISIBLE_WITHIN_SECONDS = 5.0  # a network file system may take a moment to show another node's file
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
RUN_SUMMARY = "run.json"
EVAL_SUMMARY = "eval.json"  # `llmft eval` writes this one
WRITTEN_BY = "the run"  # the key under which the record has the id of the run that wrote a log


@dataclass(frozen=True)
class SpaceNeeds:
    """What a run will save, from which `check_space` works out the disk space that it needs."""

    checkpoint_bytes: int
    start_step: int
    saves: int
    """The number of saves after `start_step`, at `save_interval` and at the end."""
    keep: int
    """How many checkpoints are kept, or -1 for all."""
    keeps_best: bool = False
    autosaves: bool = False


class RunFolder:
    """A run's `save_folder`. Every rank has one of these, and the first rank holds the folder's lock."""

    def __init__(self, path: str | os.PathLike[str], topology: Topology) -> None:
        self.path = storage.normalize(path)
        self.is_local = not storage.is_remote(self.path)
        self.record = Record(self.path, if_missing=lambda: files_without_a_record(self.path))
        """The record of what llmft wrote here. Only the first rank changes it."""
        self._channel = topology.channel
        self._lock: FolderLock | None = None
        self._is_new = False

    def logged_run(self) -> str | None:
        """Returns the id of the run whose metrics the folder holds, if the record knows it."""
        return self.record.details(METRICS).settings.get(WRITTEN_BY)

    def claim(self) -> None:
        """Creates and locks the folder, and proves that all ranks can write to it. Every rank must call this."""
        try:
            token = on_first_rank(self._channel, self._create_and_lock)
            if self._channel.group is not None:
                self._require_shared(token)
                on_every_rank(self._channel, self._try_writing)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Gives the folder up. This waits for no other rank, and is harmless when nothing is claimed."""
        if self._lock:
            self._lock.release()
            self._lock = None
            if self._is_new:
                storage.remove_folder_if_empty(self.path)

    def require_claim(self, look: bool = False) -> None:
        """Raises on rank 0 if another run has taken the folder over.

        With `look` the lock file is read now. Without it, the answer is what the last heartbeat saw.
        """
        if lock := self._lock:
            if look:
                with suppress(StorageError):  # the write that follows waits longer for an outage to end
                    lock.look()
            lock.require_held()

    def has_checkpoints(self) -> bool:
        """Returns whether the folder holds a finished save, even a damaged one. This waits for no other rank."""
        return bool(catalog.finished_slots(self.path))

    def check_space(self, needs: SpaceNeeds, taken: int = 0) -> int:
        """Refuses a disk that the run is known to fill, and returns the bytes that it will take.

        `taken` is what the job's other adapters will take of the same disk. Every rank must call this.
        """
        if not (self.is_local and needs.saves):
            return 0
        return int(on_first_rank(self._channel, lambda: self._check_space(needs, taken)))

    def discard_after(self, step: int, spared: str | None = None) -> None:
        """Makes `step` the folder's newest step, or with 0 starts the folder anew. Every rank must call this.

        Later checkpoints stay on disk, and open by their own path, until this run has saved a whole one. The one
        named `spared` stays for good.
        """
        names = on_first_rank(self._channel, lambda: self._discard_after(step))
        if names := [name for name in names if name != spared]:
            listed = ", ".join(names[:3])
            if len(names) > 3:
                listed += f" and {len(names) - 3} more"
            console.notice(f"{listed} in {self.path} will be removed at this run's first planned save")

    def read_file(self, name: str) -> bytes | None:
        with suppress(storage.MissingFile):
            return storage.read_bytes(storage.join(self.path, name))
        return None

    def require_own(self, *names: str) -> None:
        """Refuses a folder in which a file of these names, or a checkpoint's manifest, is not llmft's to replace."""
        with self.refusing_foreign_files():
            self.record.require_listed([catalog.DISCARDED])
            catalog.require_own_manifests(self.record)
            for name in names:
                self.record.require_replaceable(name)

    @contextmanager
    def refusing_foreign_files(self) -> Iterator[None]:
        try:
            yield
        except ForeignFile as error:
            raise CheckpointError(
                f"save_folder: {error} Training would replace it. Move it away, or choose another save_folder."
            ) from None

    def write_file(self, name: str, data: bytes) -> None:
        self.require_claim()
        with stalls.watched(f"writing {self.record.path_of(name)}"):
            self.record.write(name, data)

    def _discard_after(self, step: int) -> list[str]:
        """Removes what killed writes left behind, discards the later checkpoints, and returns their names."""
        ours = {self.record.name, *self.record.names()}
        for entry in storage.list_folder(self.path):
            if storage.intended_name(entry.name) in ours or entry.name.startswith((f".{LOCK}.", f"{LOCK}.")):
                storage.remove_file(storage.join(self.path, entry.name))
        return catalog.discard_after(self.record, step)

    def _create_and_lock(self) -> str:
        try:
            entry = storage.stat(self.path)
            if entry and not entry.is_folder:
                raise StorageError(f"{self.path} is a file. Name a folder.")
            self._is_new = entry is None
            storage.make_folder(self.path)
            lock = FolderLock(self.path)
            lock.acquire()
        except StorageError as error:
            raise StorageError(f"save_folder: {error}") from error
        self._lock = lock
        return lock.me.token

    def _require_shared(self, token: str) -> None:
        views = on_every_rank(self._channel, lambda: [self._sees(token), socket.gethostname()])
        cut_off = [f"{rank} (on {host})" for rank, (sees, host) in enumerate(views) if not sees]
        if cut_off:
            others = " and others" if len(cut_off) > 4 else ""
            raise CheckpointError(
                f"save_folder: the ranks do not share {self.path}. What rank 0 wrote there is not seen by rank "
                f"{', '.join(cut_off[:4])}{others}. Each rank saves its own shards, "
                "so use a shared file system or s3://."
            )

    def _sees(self, token: str) -> bool:
        """Returns whether rank 0's lock file shows up on this rank, which proves that the two share the folder."""
        deadline = time.monotonic() + VISIBLE_WITHIN_SECONDS
        while not ((holder := read_holder(self.path)) and holder.token == token):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
            if self.is_local:  # listing a folder makes NFS forget that a name was missing from it
                for folder in (os.path.dirname(os.path.abspath(self.path)), self.path):
                    with suppress(OSError):
                        os.listdir(folder)
        return True

    def _try_writing(self) -> None:
        probe = storage.join(self.path, f"{LOCK}.rank{self._channel.rank}")
        try:
            storage.write_bytes(probe, b"")
        except StorageError as error:
            raise StorageError(f"save_folder: {error}") from error
        with suppress(StorageError):
            storage.remove_file(probe)

    def _check_space(self, needs: SpaceNeeds, taken: int) -> int:
        disk = shutil.disk_usage(self.path)
        slots = catalog.slots(self.path)
        size = needs.checkpoint_bytes
        copies = sum(slot.step <= needs.start_step for slot in slots) + needs.saves + needs.autosaves
        if needs.keep >= 0:  # an old one goes only once a newer one is whole
            copies = min(copies, needs.keep + 1)
        copies += needs.keeps_best
        stored = catalog.stored_bytes(slots)
        needed = max(size, size * copies - stored)
        if not disk.total or disk.free >= taken + needed:  # some mounts of object stores report no size at all
            return needed
        fitting = (disk.free - taken + stored) // size - needs.keeps_best
        fewer = ""
        if fitting > 1 and disk.free - taken >= size:
            fewer = f", set save_num_checkpoints_to_keep to {fitting - 1:,} or less"
        elif fitting == 1 and not slots:
            fewer = ", save only at the end with save_interval: 0 and autosave_minutes: 0"
        others = f", after {console.format_bytes(taken)} for the adapters before it," if taken else ""
        raise StorageError(
            f"save_folder: {self.path} has {console.format_bytes(disk.free)} free, but{others} needs "
            f"{console.format_bytes(needed)} to hold {console.counted(copies, 'checkpoint')} of "
            f"{console.format_bytes(size)}. Free some space{fewer}, or use another folder."
        )
