"""A run's `save_folder`: claimed by one live run, and checked before the first step."""

import os
import shutil
import socket
import time
from contextlib import suppress

from llmft import console, stalls, storage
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

    def check_space(self, checkpoint_bytes: int, start_step: int, saves: int, keep: int, keeps_best: bool) -> None:
        """Refuses a disk that cannot hold `keep` checkpoints, out of the `saves` that come after `start_step`.

        With -1 all are kept. That gets only a warning while two fit, since space can be freed meanwhile. Collective.
        """
        if self.is_local and saves:
            arguments = (checkpoint_bytes, start_step, saves, keep, keeps_best)
            on_first_rank(self._channel, lambda: self._check_space(*arguments))

    def discard_after(self, step: int, spared: str | None = None) -> None:
        """Make `step` the folder's newest, or with 0 start it anew. Collective.

        Later checkpoints stay on disk, and open by their own path, until this run has saved a whole one. The one
        named `spared` stays for good.
        """
        names = on_first_rank(self._channel, lambda: catalog.discard_after(self.path, step))
        if names := [name for name in names if name != spared]:
            listed = ", ".join(names[:3])
            if len(names) > 3:
                listed += f" and {len(names) - 3} more"
            console.notice(f"{listed} in {self.path} will be removed once this run has saved a checkpoint")

    def read_file(self, name: str) -> bytes | None:
        with suppress(storage.MissingFile):
            return storage.read_bytes(storage.join(self.path, name))
        return None

    def foreign_file(self, name: str) -> CheckpointError:
        """The error for another program's file that has the name of one of llmft's."""
        return CheckpointError(
            f"save_folder: {storage.join(self.path, name)} was not written by llmft, and training would replace it. "
            "Move it away, or choose another save_folder."
        )

    def write_file(self, name: str, data: bytes) -> None:
        self.require_claim()
        path = storage.join(self.path, name)
        with stalls.watched(f"writing {path}"):
            storage.write_bytes(path, data)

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

    def _check_space(self, checkpoint_bytes: int, start_step: int, saves: int, keep: int, keeps_best: bool) -> None:
        disk, slots = shutil.disk_usage(self.path), catalog.slots(self.path)
        if not disk.total:  # some mounts of object stores report no size at all
            return
        free, size = console.format_bytes(disk.free), console.format_bytes(checkpoint_bytes)
        earlier = sum(slot.step <= start_step for slot in slots)
        copies = min(earlier + saves, max(keep, 1) + 1) + keeps_best  # an old one goes once a newer one is whole
        needed = max(checkpoint_bytes, checkpoint_bytes * copies - catalog.stored_bytes(slots))
        if disk.free < needed:
            fewer = ", lower save_num_checkpoints_to_keep" if disk.free >= checkpoint_bytes and copies > 2 else ""
            raise StorageError(
                f"save_folder: {self.path} has {free} free, but needs {console.format_bytes(needed)} to hold {copies} "
                f"{'checkpoint' if copies == 1 else 'checkpoints'} of {size}. Free some space{fewer}, or use another "
                "folder."
            )
        to_be_removed = catalog.stored_bytes([slot for slot in slots if slot.step > start_step])
        fitting = (disk.free + to_be_removed) // checkpoint_bytes
        if keep < 0 and fitting < saves:
            console.warn(
                f"save_folder: {self.path} has {free} free, which holds {fitting:,} of this run's {saves:,} "
                f"checkpoints of {size}, and all are kept. Set save_num_checkpoints_to_keep, or raise save_interval."
            )
