"""Makes each cache entry once, whole or not at all, however many ranks and runs ask for it together."""

import functools
import hashlib
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from llmft.data.store.example_set import DESCRIPTION, read_description
from llmft.errors import StorageError
from llmft.io import console, storage
from llmft.io.records import Record, scratch_folder

_LIBRARIES = ("transformers", "tokenizers", "chardet", "openpyxl", "pillow")
UNUSED_DAYS = 30
_FIX = "Free some space, or set LLMFT_CACHE to another folder."


@contextmanager
def cache_folder(name: str = "data") -> Iterator[Path]:
    """Yields the token cache's folder. Any `OSError` in the block is reported as a failure to write the cache."""
    folder = storage.cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise StorageError(f"cannot write the token cache in {folder}: {error.strerror or error}. {_FIX}") from error
    except StorageError as error:
        if str(folder) not in str(error):  # The error is about the data, not the cache.
            raise
        raise StorageError(f"cannot write the token cache: {error} {_FIX}") from error


def cache_key(inputs: Any) -> str:
    return hashlib.sha256(json.dumps([inputs, _code_digest()], default=str).encode()).hexdigest()[:32]


@functools.cache
def _code_digest() -> str:
    """Digests the code that tokenises, so that an upgrade never reuses an entry that older code wrote."""
    digest = hashlib.sha256(str([version(name) for name in _LIBRARIES]).encode())
    for module in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(module.read_bytes())
    return digest.hexdigest()


def fill_once(entry: Path, write: Callable[[Path], None]) -> dict[str, Any]:
    """Returns the description of the cache entry `entry`, creating the entry first if it is missing or damaged.

    `write` fills a temporary folder, which is then renamed, so no reader sees half an entry. Only the process that
    holds the lock writes; the others wait for it and then find the entry there.
    """
    with suppress(OSError):
        os.utime(entry)  # This tells `prune_cache` that the entry is in use.
    if description := read_description(entry):
        return description
    with FileLock(entry.with_suffix(".lock")):
        if description := read_description(entry):
            return description
        if entry.exists():
            console.notice(f"the token cache in {entry} is damaged, so the data is tokenised again")
            Record(str(entry)).remove_all()
        if entry.exists():  # The files that are left are not known to be llmft's, so they are only moved aside.
            entry.rename(f"{entry}.{secrets.token_hex(4)}.damaged")
        with scratch_folder(str(entry.parent)) as partial:
            write(Path(partial))
            names = os.listdir(partial)
            for name in names:
                storage.sync(os.path.join(partial, name))
            Record(partial).add(names)
            os.rename(partial, entry)
    if description := read_description(entry):
        return description
    raise StorageError(f"{entry} was removed as soon as it was written. Set LLMFT_CACHE to a folder that lasts.")


def prune_cache() -> None:
    """Removes the entries that no start has used for a month. A run that has one memory-mapped can still read it."""
    with cache_folder() as folder:
        for entry in list(folder.iterdir()):
            # Another process may be pruning too, or may own the files. Neither is a reason to stop a run.
            with suppress(OSError, StorageError, Timeout):
                if is_unused(entry) and _is_an_entry(entry):
                    with FileLock(entry.with_suffix(".lock"), timeout=0):
                        if is_unused(entry):
                            Record(str(entry)).remove_all()
                            entry.with_suffix(".lock").unlink()


def is_unused(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > UNUSED_DAYS * 24 * 3600


def _is_an_entry(path: Path) -> bool:
    """Whether the folder's record lists a store's description. A run folder that is kept here has a record too."""
    return not path.is_symlink() and DESCRIPTION in Record(str(path)).names()
