"""Keeps two live runs out of one folder, without letting a killed run keep anyone out.

The holder rewrites a small file every few seconds, as a heartbeat. Another run on the same machine asks the kernel
whether the holder is alive, so it knows at once. A run elsewhere watches whether the file still changes. A holder that
finds another run's token in the file has lost the folder, and must not save there again.

filelock's `SoftFileLease` is no substitute. It cannot work on S3, it gives away the folder of a suspended run, it waits
out the lease in a copied folder or a restarted container, and it breaks a live lock of this format as malformed.
"""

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

from llmft import console, storage
from llmft.errors import CheckpointError, StorageError

LOCK = ".llmft-lock.json"
BEAT_SECONDS = 4.0
_MISSED_BEATS = 5
_ABANDONED_SECONDS = 600.0  # far beyond the difference between two machines' clocks
_DYING_SECONDS = 2.0  # a killed process takes a moment to let go
_SETTLE_SECONDS = 0.5


class Holder(BaseModel):
    """The contents of the lock file: which process holds the folder, and the time of its last heartbeat."""

    token: str
    folder: str
    host: str
    boot: str
    pid_namespace: str
    pid: int
    started: float
    beat: float


def read_holder(folder: str) -> Holder | None:
    with suppress(storage.MissingFile, ValidationError):
        return Holder.model_validate_json(storage.read_bytes(storage.join(folder, LOCK)))
    return None


class FolderLock:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._kernel_lock = ExitStack()
        self._has_kernel_lock = False
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_beating, name="llmft-lock", daemon=True)
        self.me = _this_process(folder)
        self.lost_to: Holder | None = None

    def acquire(self) -> None:
        try:
            self._lock_in_kernel()
            if (holder := read_holder(self._folder)) and self._is_live(holder):
                raise self._in_use_error(holder)
            self._write_heartbeat()
            if not self._has_kernel_lock:  # of two runs that started together, the later write wins
                time.sleep(_SETTLE_SECONDS)
            if (holder := read_holder(self._folder)) and holder.token != self.me.token:
                raise self._in_use_error(holder)
        except BaseException:
            self._kernel_lock.close()
            raise
        self._heartbeat.start()

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join(BEAT_SECONDS)
        with suppress(StorageError):  # a lock that stays behind goes stale
            if (holder := read_holder(self._folder)) and holder.token == self.me.token:
                storage.remove_file(storage.join(self._folder, LOCK))
        self._kernel_lock.close()

    def look(self) -> None:
        """Read the lock, and note if it is another run's now."""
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

    def _is_live(self, holder: Holder) -> bool:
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
        patience = BEAT_SECONDS * _MISSED_BEATS
        console.notice(
            f"{self._folder} was last used on {holder.host}; waiting up to {patience:.0f} s for a sign of it"
        )
        changed = _happens_within(patience, lambda: read_holder(self._folder) != holder)
        return changed and read_holder(self._folder) is not None

    def _write_heartbeat(self) -> None:
        record = self.me.model_copy(update={"beat": time.time()})
        storage.write_bytes(storage.join(self._folder, LOCK), record.model_dump_json().encode())

    def _keep_beating(self) -> None:
        while not self.lost_to and not self._released.wait(BEAT_SECONDS):
            with suppress(StorageError):  # a missed heartbeat is no reason to stop training
                self.look()
                if not self.lost_to and not self._released.is_set():
                    self._write_heartbeat()

    def _in_use_error(self, holder: Holder | None) -> CheckpointError:
        who = f" (process {holder.pid} on {holder.host})" if holder else ""
        return CheckpointError(
            f"{self._folder} is in use by another run{who}. Stop that run, or set another save_folder or run_name."
        )


def _this_process(folder: str) -> Holder:
    host = socket.gethostname()
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        pid_namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        boot, pid_namespace = f"{host}@{psutil.boot_time():.0f}", ""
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
