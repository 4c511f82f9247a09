"""Makes each cache entry once, whole or not at all, however many ranks and runs ask for it together."""

import functools
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llmft import console, storage
from llmft.data.store import read_description
from llmft.errors import StorageError

_LIBRARIES = ("transformers", "tokenizers", "chardet", "openpyxl", "xlfmt")
_UNUSED_DAYS = 30
_OWN_NAME = re.compile(r"(?P<entry>[0-9a-f]{32})(\.partial|\.lock)?|tmp\w{8}")
"""An entry, what goes with it, or the downloads of a process that was killed. Nothing else is ever removed."""


@contextmanager
def cache_folder() -> Iterator[Path]:
    """Yields the token cache's folder. Any `OSError` in the block is reported as a failure to write the cache."""
    folder = Path(os.environ.get("LLMFT_CACHE") or "~/.cache/llmft").expanduser() / "data"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise StorageError(
            f"cannot write the token cache in {folder}: {error.strerror or error}. Free some space, or set LLMFT_CACHE "
            "to another folder."
        ) from error


def cache_key(inputs: Any) -> str:
    return hashlib.sha256(json.dumps([inputs, _code_digest()], default=str).encode()).hexdigest()[:32]


@functools.cache
def _code_digest() -> str:
    """A digest of the code that tokenises, so that an upgrade never reuses an entry that older code wrote."""
    digest = hashlib.sha256(str([version(name) for name in _LIBRARIES]).encode())
    for module in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(module.read_bytes())
    return digest.hexdigest()


def fill_once(entry: Path, write: Callable[[Path], None]) -> dict[str, Any]:
    """Returns the description of the cache entry `entry`, creating the entry first if it is missing or damaged.

    `write` fills a temporary folder, which is then renamed, so no reader sees half an entry. Only the process that
    holds the lock writes; the others wait for it and then find the entry there.
    """
    with suppress(OSError):
        os.utime(entry)  # marks it as in use, for `prune_cache`
    if description := read_description(entry):
        return description
    with FileLock(entry.with_suffix(".lock")):
        if description := read_description(entry):
            return description
        if entry.exists():
            console.notice(f"the token cache in {entry} is damaged, so the data is tokenised again")
        partial = entry.with_suffix(".partial")
        for leftover in (entry, partial):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        try:
            write(partial)
            for path in partial.iterdir():
                storage.sync(path)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    if description := read_description(entry):
        return description
    raise StorageError(f"{entry} was removed as soon as it was written. Set LLMFT_CACHE to a folder that lasts.")


def prune_cache() -> None:
    """Removes what no start has used for a month. A run that has an entry mapped keeps reading it all the same."""
    with cache_folder() as folder:
        for found in list(os.scandir(folder)):
            # Another process may be pruning too, or may own the file. Neither is a reason to stop a run.
            with suppress(OSError, Timeout):
                if _is_unused(found.path) and (name := _OWN_NAME.fullmatch(found.name)):
                    _remove(Path(found.path), name["entry"])


def _is_unused(path: str | Path) -> bool:
    return time.time() - os.stat(path).st_mtime > _UNUSED_DAYS * 24 * 3600


def _remove(path: Path, entry: str | None) -> None:
    if entry is None:
        shutil.rmtree(path)
        return
    lock = path.with_suffix(".lock")
    with FileLock(lock, timeout=0):
        if path != lock and _is_unused(path):
            shutil.rmtree(path)
        if not path.with_name(entry).exists():
            lock.unlink()
