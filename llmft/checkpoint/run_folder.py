"""A run's `save_folder`: claimed by one live run, and checked before the first step."""

import os
import shutil
import socket
import time
from contextlib import suppress

from llmft import console, storage
from llmft.checkpoint import catalog
from llmft.checkpoint.agreement import on_every_rank, on_first_rank
from llmft.checkpoint.lock import FolderLock, read_holder
from llmft.errors import CheckpointError, StorageError
from llmft.topology import Topology

VISIBLE_WITHIN_SECONDS = 5.0  # a network file system may take a moment to show another node's file


class RunFolder:
    def __init__(self, path: str | os.PathLike[str], topology: Topology) -> None:
        self.path = storage.normalize(path)
        self.is_local = not storage.is_remote(self.path)
        self._channel = topology.channel
        self._lock: FolderLock | None = None
        self._is_new = False

    def claim(self) -> None:
        """Create and lock the folder, and prove that every rank can write to this very one. Collective."""
        try:
            token = on_first_rank(self._channel, self._create_and_lock)
            if self._channel.group is not None:
                self._require_shared(token)
                on_every_rank(self._channel, self._try_writing)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Not collective, and harmless when nothing is claimed."""
        if self._lock:
            self._lock.release()
            self._lock = None
            if self._is_new:
                storage.remove_folder_if_empty(self.path)

    def require_claim(self, look: bool = False) -> None:
        """Raise on rank 0 if another run has taken the folder over.

        With `look` the lock file is read now. Without it, the answer is what the last heartbeat saw.
        """
        if lock := self._lock:
            if look:
                with suppress(StorageError):  # the write that follows waits longer for an outage to end
                    lock.look()
            lock.require_held()

    def has_checkpoints(self) -> bool:
        """Whether a save ever finished here, damaged since or not. Not collective."""
        return any(catalog.has_manifest(slot) for slot in catalog.current_slots(self.path))

    def require_space(self, checkpoint_bytes: int, copies: int) -> None:
        """`copies` is the most checkpoints that the folder will hold at once, those there now included. Collective."""
        if self.is_local:
            on_first_rank(self._channel, lambda: self._require_space(checkpoint_bytes, copies))

    def discard_after(self, step: int) -> None:
        """Make `step` the folder's newest, or with 0 start it anew. Collective.

        Later checkpoints stay on disk, and open by their own path, until this run has saved a whole one.
        """
        names = on_first_rank(self._channel, lambda: catalog.discard_after(self.path, step))
        if names:
            listed = ", ".join(names[:3])
            if len(names) > 3:
                listed += f" and {len(names) - 3} more"
            console.notice(f"{listed} in {self.path} will be removed once this run has saved a checkpoint")

    def read_file(self, name: str) -> bytes | None:
        with suppress(storage.MissingFile):
            return storage.read_bytes(storage.join(self.path, name))
        return None

    def write_file(self, name: str, data: bytes) -> None:
        self.require_claim()
        storage.write_bytes(storage.join(self.path, name), data)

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
        """Whether the lock file that rank 0 wrote shows up on this rank, which proves that they share the folder."""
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
        probe = storage.join(self.path, f".rank{self._channel.rank}.{0:08}.partial")  # swept up if a kill leaves it
        try:
            storage.write_bytes(probe, b"")
        except StorageError as error:
            raise StorageError(f"save_folder: {error}") from error
        with suppress(StorageError):
            storage.remove_file(probe)

    def _require_space(self, checkpoint_bytes: int, copies: int) -> None:
        needed = max(checkpoint_bytes, checkpoint_bytes * copies - catalog.stored_bytes(self.path))
        disk = shutil.disk_usage(self.path)
        if disk.total and disk.free < needed:  # some mounts of object stores report no size at all
            keeping_fewer_helps = disk.free >= checkpoint_bytes and copies > 2
            fewer = ", lower save_num_checkpoints_to_keep" if keeping_fewer_helps else ""
            noun = "checkpoint" if copies == 1 else "checkpoints"
            raise StorageError(
                f"save_folder: {self.path} has {console.format_bytes(disk.free)} free, but needs "
                f"{console.format_bytes(needed)} to hold {copies} {noun} of "
                f"{console.format_bytes(checkpoint_bytes)}. Free some space{fewer}, or use another folder."
            )
