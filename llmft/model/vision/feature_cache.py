"""Keeps what a frozen tower has computed on disk, for later epochs and for other runs on this machine.

Each entry is one safetensors file. When the cache is full, entries that this run has not used are deleted. Those that
it has used stay: an epoch goes through all images, so replacing one of them with another would gain nothing.
"""

import math
import os
import re
import shutil
import time
import zlib
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from filelock import FileLock

from llmft.errors import RecipeError
from llmft.io import console
from llmft.io.storage import cache_root
from llmft.model.vision.features import Tensors

LIMIT_VARIABLE = "LLMFT_IMAGE_CACHE_GB"
_DEFAULT_GB = 20
_FREE_SPACE_SHARE = 0.25  # checkpoints may need the same disk
_ENTRY = re.compile(r"[0-9a-f]{64}\.features")
_CHECKSUM_BYTES = 4


class FeatureCache:
    """Any thread may read. A failure to read or write only means that an image is computed again."""

    def __init__(self) -> None:
        self._folder = cache_root() / "images"
        self._limit = _stated_limit()
        self._started = time.time()
        self._is_full = self._limit == 0
        self._is_counted = False

    def read(self, key: str) -> Tensors | None:
        if self._limit == 0:
            return None
        path = self._path_of(key)
        with suppress(OSError):
            content = path.read_bytes()
            if content[:_CHECKSUM_BYTES] == _checksum(content[_CHECKSUM_BYTES:]):
                with suppress(OSError):
                    os.utime(path)
                return safetensors.torch.load(content[_CHECKSUM_BYTES:])
        return None

    def write(self, key: str, tensors: Tensors) -> None:
        if self._is_full:
            return
        content = safetensors.torch.save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "lock"):
                self._is_full = not self._reserve(len(content) + _CHECKSUM_BYTES)
                if not self._is_full:  # a reader that comes too early, or after a crash, finds a wrong checksum
                    self._path_of(key).write_bytes(_checksum(content) + content)
        except OSError:
            self._is_full = True
        if self._is_full:
            console.notice(
                f"{self._folder} has no room for more images' features, so the others are computed in each epoch. "
                f"{LIMIT_VARIABLE} sets its size, and LLMFT_CACHE its place"
            )

    def _path_of(self, key: str) -> Path:
        return self._folder / f"{key}.features"

    def _reserve(self, size: int) -> bool:
        """Adds `size` bytes to the tally that all processes share, and returns False instead if they do not fit.

        The tally may be stale, so a process measures the entries before its first write, and when room runs out.
        """
        tally = self._folder / "bytes"
        used = None
        with suppress(OSError, ValueError):
            used = int(tally.read_text()) if self._is_counted else None
        if used is None or used + size > self._room(used):
            used = self._make_room(size)
            self._is_counted = True
        fits = used + size <= self._room(used)
        tally.write_text(str(used + size if fits else used))
        return fits

    def _room(self, used: int) -> float:
        return min(self._limit, _FREE_SPACE_SHARE * (shutil.disk_usage(self._folder).free + used))

    def _make_room(self, size: int) -> int:
        """Deletes old entries if needed, and returns the bytes in use. It frees a tenth at once, as listing is slow."""
        entries = [(path.stat(), path) for path in self._folder.iterdir() if _ENTRY.fullmatch(path.name)]
        used = sum(status.st_size for status, _ in entries)
        room = self._room(used)
        if used + size <= room:
            return used
        for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
            if status.st_mtime >= self._started or used + size <= 0.9 * room:
                break
            path.unlink()
            used -= status.st_size
        return used


def _stated_limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GB)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 1e9
    raise RecipeError(f"{LIMIT_VARIABLE} is '{text:.40}'. Set it to a number of gigabytes, or to 0 for no cache.")


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
