"""The record of what llmft wrote. llmft replaces or removes a file only if a record lists it.

A record is a JSON file in the folder that it describes, so it moves and is copied with that folder:

    {"files": ["loss.png", "metrics.jsonl"], "details": {"loss.png": {"versions": [[20480, "<sha256>"]]}}}

A name is listed before its file is first written. So after a kill at any moment, the record covers all that is ours.
`details` are optional. They tell whether a file is still the one that llmft wrote, and which settings it was made with.
"""

import hashlib
import json
import os
import posixpath
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from llmft.errors import StorageError
from llmft.io import storage

NAME = "llmft-files.json"
_NO_NAMES = {"", ".", ".."}
_SCRATCH = ".llmft-scratch-"
_IDLE_SECONDS = 1800
_REMOTE_IDLE_SECONDS = 24 * 3600
_CHANGING = threading.Lock()  # a run's main thread and its saving thread share a record


class ForeignFile(StorageError):
    """A file is in the way, and no record shows it to be llmft's."""


class Details(BaseModel):
    """What a record knows about one file, besides its name."""

    versions: list[tuple[int, str]] = []
    """The size and SHA-256 of each content that the file may have. There are two while it is being replaced."""
    grows: bool = False
    """Whether `versions` describe only the file's start, as for a log."""
    settings: dict[str, Any] = {}
    """What the content depends on, such as the model."""
    starts: dict[int, str] = {}
    """For a log, a digest of the values in its first 1, 2, 4, 8, ... lines. Saving the file anew does not change it."""


class Listing(BaseModel):
    """The content of a record's JSON file."""

    model_config = ConfigDict(extra="allow")  # an export's `llmft.json` says more

    files: list[str]
    details: dict[str, Details] = {}
    scratch_since: float | None = None
    """When a scratch folder was made. Only a scratch folder has this, and all of its content is llmft's."""


class Record:
    """Reads and changes the record of one folder.

    It keeps nothing in memory, so every call sees the file as it is. Only one process at a time may change a record.
    """

    def __init__(self, folder: str, name: str = NAME, if_missing: Callable[[], Iterable[str]] = tuple) -> None:
        """`if_missing` names the files that are known to be llmft's while there is no record."""
        self.folder = folder
        self.name = name
        self._if_missing = if_missing

    @classmethod
    def beside(cls, path: str) -> tuple["Record", str]:
        """Returns a hidden record for a single file in a folder of the user's, together with that file's name."""
        folder, name = posixpath.split(storage.normalize(path))
        return cls(folder, f".{name}.{NAME}"), name

    def path_of(self, name: str) -> str:
        return storage.join(self.folder, name)

    def read(self) -> Listing | None:
        """Returns the listing, or None if a file that is no record has the record's name."""
        try:
            return Listing.model_validate_json(storage.read_bytes(self.path_of(self.name)))
        except storage.MissingFile:
            return Listing(files=list(self._if_missing()))
        except ValidationError:
            return None

    def names(self) -> list[str]:
        """Returns the listed names. A record may come from anyone, so one that leads out of the folder is left out."""
        listing = self.read()
        if listing is None:
            return []
        is_inside = cache(self._is_inside)  # a checkpoint has many files in one subfolder
        names = []
        for name in listing.files:
            subfolder, slash, last = name.rpartition("/")
            if last not in _NO_NAMES and (not slash or is_inside(subfolder)):
                names.append(name)
        return names

    def details(self, name: str) -> Details:
        listing = self.read()
        return listing.details.get(name, Details()) if listing else Details()

    def foreign_among(self, names: Iterable[str]) -> list[str]:
        """Returns those of the names that exist in the folder, and that the record does not list."""
        ours = set(self.names())
        if self.read():
            ours.add(self.name)
        return sorted(name for name in set(names) - ours if self._is_there(name))

    def require_listed(self, names: Iterable[str]) -> None:
        """Raises `ForeignFile` if a file of one of these names exists, and the record does not list it."""
        if foreign := self.foreign_among([self.name, *names]):
            raise ForeignFile(f"{self.path_of(foreign[0])} was not written by llmft, as far as its record shows.")

    def require_replaceable(self, name: str) -> None:
        """Raises `ForeignFile`, unless there is no such file or it is still as llmft wrote it."""
        self.require_listed([name])
        details = self.details(name)
        entry = storage.stat(self.path_of(name))
        if entry and entry.size and details.versions and not self._present_versions(name, details):
            raise ForeignFile(f"{self.path_of(name)} has been changed since llmft wrote it.")

    def add(self, names: Iterable[str], details: Details | None = None) -> None:
        """Lists files. Call this before they are written, and only for names that are free or already llmft's."""
        names = list(names)
        with self._changing() as listing:
            listing.files = sorted({*listing.files, *names})
            if details:
                listing.details |= dict.fromkeys(names, details)

    def forget(self, names: Iterable[str]) -> None:
        names = set(names)
        with self._changing() as listing:
            listing.files = [name for name in listing.files if name not in names]
            listing.details = {name: details for name, details in listing.details.items() if name not in names}

    def write(self, name: str, data: bytes, settings: dict[str, Any] | None = None) -> None:
        """Replaces a file in one step. Raises `ForeignFile` if the one that is there is not ours."""
        self.require_replaceable(name)
        versions = [*self._present_versions(name, self.details(name)), version_of(data)]
        self.add([name], Details(versions=versions, settings=settings or {}))
        storage.write_bytes(self.path_of(name), data)

    def remove_all(self) -> None:
        """Removes the listed files and the record, and the folder if nothing else is in it."""
        if names := self.names():
            for name in (*names, self.name):
                storage.remove_file(self.path_of(name))
            storage.remove_folder_if_empty(self.folder)

    def _is_there(self, name: str) -> bool:
        return storage.exists(self.path_of(name)) or storage.is_link(self.path_of(name))

    def _is_inside(self, subfolder: str) -> bool:
        """Returns whether a subfolder is reached without a `..` or a link, either of which could lead anywhere."""
        parts = subfolder.split("/")
        on_the_way = (self.path_of("/".join(parts[: depth + 1])) for depth in range(len(parts)))
        return _NO_NAMES.isdisjoint(parts) and not any(map(storage.is_link, on_the_way))

    def _present_versions(self, name: str, details: Details) -> list[tuple[int, str]]:
        """Returns the recorded versions that the file matches now. If none is recorded, any content matches."""
        path = self.path_of(name)
        if (entry := storage.stat(path)) is None or entry.is_folder:
            return []
        if details.grows:
            starts = storage.read_ranges(path, [(0, size) for size, _ in details.versions])
            return [version for version in map(version_of, starts) if version in details.versions]
        present = (entry.size, storage.sha256(path))
        return [present] if present in details.versions or not details.versions else []

    @contextmanager
    def _changing(self) -> Iterator[Listing]:
        with _CHANGING:
            if (listing := self.read()) is None:
                raise ForeignFile(f"{self.path_of(self.name)} is not a record of llmft's. Move it away.")
            yield listing
            text = listing.model_dump_json(indent=1, exclude_defaults=True)
            storage.write_bytes(self.path_of(self.name), f"{text}\n".encode())


def version_of(data: bytes) -> tuple[int, str]:
    return len(data), hashlib.sha256(data).hexdigest()


@contextmanager
def scratch_folder(parent: str) -> Iterator[str]:
    """Makes an empty folder in `parent`, and removes it when the block ends.

    If the process is killed, a later call for the same `parent` removes the folder.
    """
    _remove_abandoned_scratch(parent)
    home = storage.join(parent, f"{_SCRATCH}{secrets.token_hex(4)}")
    with ExitStack() as cleanup:
        cleanup.callback(_remove_scratch, home)
        storage.write_bytes(storage.join(home, NAME), json.dumps({"files": [], "scratch_since": time.time()}).encode())
        if not storage.is_remote(home):
            storage.make_folder(storage.join(home, "files"))
            with suppress(OSError):  # on a file system without locks, nothing counts as abandoned
                cleanup.enter_context(storage.lock(home))
        yield storage.join(home, "files")


def scratch_since(path: str) -> float | None:
    """Returns the time at which `scratch_folder` made this folder, or None if it is any other folder."""
    is_candidate = posixpath.basename(path).startswith(_SCRATCH) and not storage.is_link(path)
    listing = Record(path).read() if is_candidate else None
    return listing.scratch_since if listing else None


def _remove_abandoned_scratch(parent: str) -> None:
    """Removes the scratch folders that killed processes left in `parent`.

    A live process holds its folder's lock. Another machine may not see that lock, so a folder must also have been idle.
    """
    with suppress(StorageError):  # such as a folder that may be written, but not listed
        for path in [storage.join(parent, entry.name) for entry in storage.list_folder(parent) if entry.is_folder]:
            with suppress(OSError, StorageError):
                if (since := scratch_since(path)) is None:
                    continue
                if storage.is_remote(path):
                    if time.time() - since > _REMOTE_IDLE_SECONDS:
                        _remove_scratch(path)
                elif time.time() - max(file.stat().st_mtime for file in Path(path).rglob("*")) > _IDLE_SECONDS:
                    with storage.lock(path):
                        _remove_scratch(path)


def _remove_scratch(home: str) -> None:
    """Removes a scratch folder. Its record goes last, so that a removal that is cut short can be finished later."""
    files = storage.join(home, "files")
    with suppress(StorageError):
        if storage.is_remote(home):
            for path in storage.list_files(files):
                storage.remove_file(path)
            storage.remove_file(storage.join(home, NAME))
        elif os.path.isdir(storage.absolute(home)):
            for folder in (files, home):
                shutil.rmtree(storage.absolute(folder), ignore_errors=True)
