"""Keeps two live runs out of one folder, without letting a killed run keep anyone out.

A run claims a folder by creating a small file in it, and then rewrites that file every few seconds as a heartbeat. In a
local folder it also holds the kernel's lock, through filelock. A second run on the same machine asks the kernel whether
the holder is alive, so it knows at once. A run elsewhere watches whether the file still changes. A holder that finds
another run's token in the file has lost the folder, and must not save there again.

filelock's soft locks cannot replace the boot id and the pid namespace in that file. They do not work on S3, and they
know a machine by its host name: a live run on another machine of the same name counts as dead, and a killed run in a
container of another name counts as alive. So does a killed process that its parent has not yet waited for.
"""

import hashlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from llmft.errors import CheckpointError, StorageError
from llmft.io import console, storage

LOCK = ".llmft-lock.json"
BEAT_SECONDS = 4.0
MISSED_BEATS = 5
_ABANDONED_SECONDS = 600.0  # far beyond the difference between two machines' clocks
_DYING_SECONDS = 2.0  # a killed process takes a moment to let go


class Holder(BaseModel):
    """The lock file says which process holds the folder, and when its heart last beat."""

    token: str
    """A random text that no other run has."""
    folder: str
    """The folder that was claimed. A lock file in any other folder is a copy."""
    host: str
    boot: str
    """Identifies the running kernel, which the containers of one machine share."""
    pid_namespace: str
    """`pid` names the same process only for processes in this namespace."""
    pid: int
    started: float
    """When the process started, in seconds since the boot."""
    beat: float


def read_holder(folder: str) -> Holder | None:
    """Returns None if the folder has no lock file, or one that cannot be understood."""
    return _holder_in(_read(storage.join(folder, LOCK)))


class FolderLock:
    """One run's claim on a folder, from `acquire` to `release`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path = storage.join(folder, LOCK)
        self._kernel_lock = ExitStack()
        self._has_kernel_lock = False
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_beating, name="llmft-lock", daemon=True)
        self.me = _this_process(folder)
        self.lost_to: Holder | None = None

    def acquire(self) -> None:
        try:
            self._lock_in_kernel()
            self._take(self._path)
        except BaseException:
            self._kernel_lock.close()
            raise
        self._heartbeat.start()

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join(BEAT_SECONDS)
        with suppress(StorageError):  # a lock that stays behind goes stale
            if (holder := read_holder(self._folder)) and holder.token == self.me.token:
                storage.remove_file(self._path)
        self._kernel_lock.close()

    def look(self) -> None:
        """Reads the lock file, and sets `lost_to` if another run has taken the folder."""
        if (holder := read_holder(self._folder)) and holder.token != self.me.token:
            self.lost_to = holder

    def require_held(self) -> None:
        if self.lost_to:
            raise CheckpointError(
                f"another run (process {self.lost_to.pid} on {self.lost_to.host}) has taken over {self._folder}, "
                "so this one stops. Give each run its own save_folder."
            )

    def _lock_in_kernel(self) -> None:
        if storage.is_remote(self._folder):
            return
        try:
            self._has_kernel_lock = _happens_within(_DYING_SECONDS, self._try_kernel_lock)
        except OSError:  # the file system has no locks, so the file alone decides
            return
        if not self._has_kernel_lock:
            raise self._in_use_error(read_holder(self._folder))

    def _try_kernel_lock(self) -> bool:
        try:
            self._kernel_lock.enter_context(storage.lock(self._folder))
        except BlockingIOError:
            return False
        return True

    def _take(self, path: str) -> None:
        """Makes the file at `path` name this run, or raises if a live run has it or gets it first."""
        found = _read(path)
        if found is not None:
            if (holder := _holder_in(found)) and self._is_live(holder, path):
                raise self._in_use_error(holder)
            self._replace_abandoned(path, found)
        storage.write_if_absent(path, self._heartbeat_record())
        winner = _holder_in(_read(path))
        if winner is None or winner.token != self.me.token:
            raise self._in_use_error(winner)

    def _replace_abandoned(self, path: str, abandoned: bytes) -> None:
        """Replaces the file that a dead run left, unless another run has done so meanwhile.

        Several runs may find the same abandoned file, and a slow one must not replace the file of a quick one. So they
        first compete for a second file, which is named after the content that they want to replace.
        """
        permit = f"{path}.after-{hashlib.sha256(abandoned).hexdigest()[:8]}"
        self._take(permit)
        try:
            if _read(path) == abandoned:
                storage.write_bytes(path, self._heartbeat_record())
        finally:
            with suppress(StorageError):  # a permit that stays behind is for content that is gone, or goes stale
                storage.remove_file(permit)

    def _is_live(self, holder: Holder, path: str) -> bool:
        """Returns whether the run that the file at `path` names is alive, which may take some heartbeats to tell."""
        if holder.boot == self.me.boot and self._has_kernel_lock:
            # A live holder on this machine would have the kernel's lock. So it is dead, or this folder is a copy.
            return False
        if (holder.boot, holder.pid_namespace) == (self.me.boot, self.me.pid_namespace):
            if _happens_within(_DYING_SECONDS, lambda: not _is_running(holder)):
                return False
            if holder.folder == self.me.folder:
                return True
        if time.time() - holder.beat > _ABANDONED_SECONDS:
            return False
        patience = BEAT_SECONDS * MISSED_BEATS
        console.notice(
            f"{self._folder} was last used on {holder.host}; waiting up to {patience:.0f} s for a sign of it"
        )
        changed = _happens_within(patience, lambda: _holder_in(_read(path)) != holder)
        return changed and _holder_in(_read(path)) is not None

    def _heartbeat_record(self) -> bytes:
        return self.me.model_copy(update={"beat": time.time()}).model_dump_json().encode()

    def _keep_beating(self) -> None:
        while not self.lost_to and not self._released.wait(BEAT_SECONDS):
            with suppress(StorageError):  # a missed heartbeat is no reason to stop training
                self.look()
                if not self.lost_to and not self._released.is_set():
                    storage.write_bytes(self._path, self._heartbeat_record())

    def _in_use_error(self, holder: Holder | None) -> CheckpointError:
        who = f" (process {holder.pid} on {holder.host})" if holder else ""
        return CheckpointError(
            f"{self._folder} is in use by another run{who}. Stop that run, or set another save_folder or run_name."
        )


def _read(path: str) -> bytes | None:
    with suppress(storage.MissingFile):
        return storage.read_bytes(path)
    return None


def _holder_in(content: bytes | None) -> Holder | None:
    with suppress(ValidationError):
        return Holder.model_validate_json(content or b"")
    return None


def _this_process(folder: str) -> Holder:
    host = socket.gethostname()
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pid_namespace = os.readlink("/proc/self/ns/pid")
    except OSError:  # only Linux has these files
        boot = f"{host}@{psutil.boot_time():.0f}"
        pid_namespace = ""
    return Holder(
        token=secrets.token_hex(16),
        folder=folder if storage.is_remote(folder) else os.path.realpath(folder),
        host=host,
        boot=boot,
        pid_namespace=pid_namespace,
        pid=os.getpid(),
        started=psutil.Process().create_time() - psutil.boot_time(),
        beat=time.time(),
    )


def _is_running(holder: Holder) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(holder.pid)
        is_same = abs(process.create_time() - psutil.boot_time() - holder.started) < 2  # pids are reused
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _happens_within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(seconds / 40)
    return True
