"""Where a data set's rows come from: the files that `path` names, and `preprocessing_fn` on top of any source."""

import hashlib
import importlib
import io
import json
import os
import posixpath
import random
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from llmft import storage
from llmft.data.readers.files import FORMATS, DataFile, suffix_of
from llmft.data.readers.formats import read_rows
from llmft.data.readers.rows import BadRow, Row, check_depth, kind_of
from llmft.data.readers.table_rows import HeaderTest
from llmft.data.tally import Tally
from llmft.errors import DataError, RecipeError, did_you_mean


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def digest(self) -> str:
        """Changes whenever the rows, or the places named in messages, would."""

    def rows(self, is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]: ...


@dataclass(frozen=True)
class Files:
    files: list[DataFile]
    notices: list[str]

    @property
    def name(self) -> str:
        others = len(self.files) - 1
        if not others:
            return self.files[0].name
        return f"{self.files[0].name} and {others} more {'files' if others > 1 else 'file'}"

    def digest(self) -> str:
        parts: list[Any] = [self.notices]
        for file in self.files:
            with storage.open_file(file.local) as content:
                digest = hashlib.file_digest(cast(io.BufferedReader, content), "sha256")
            parts.append([file.name, file.format, digest.hexdigest()])
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def rows(self, is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]:
        for notice in self.notices:
            tally.tell(notice)
        for file in self.files:
            has_rows = False
            for row in read_rows(file, is_header, tally):
                has_rows = True
                yield row
            if not has_rows:
                tally.tell(f"{file.name} has no rows")


def find_files(paths: Iterable[str], key: str, downloads: Path) -> Files:
    """Remote files are copied into `downloads`, because readers pass over a file more than once."""
    names: list[str] = []
    notices: list[str] = []
    for path in map(storage.normalize, paths):
        entry = storage.stat(path)
        if entry and not entry.is_folder:
            names.append(path)
            continue
        if entry:
            found = _data_files_in(path, notices)
        elif re.search(r"[*?\[]", path):
            found = storage.glob(path)
        else:
            beside = [entry.name for entry in storage.list_folder(posixpath.dirname(path) or ".")]
            raise DataError(f"{key}: '{path}' does not exist.{did_you_mean(posixpath.basename(path), beside)}")
        if not found:
            raise DataError(
                f"{key}: '{path}' has no data files. They end in .jsonl, .json, .csv, .tsv, .parquet, .txt."
            )
        held_out = [name for name in found if has_word(name.removeprefix(path), "test|val|valid|validation|eval|dev")]
        if held_out and any(has_word(name.removeprefix(path), "train") for name in set(found) - set(held_out)):
            notices.append(f"'{path}' takes in {held_out[0]} as well as the training files; name only those you mean")
        names += found
    if repeated := len(names) - len(set(names)):
        noun = "files" if repeated > 1 else "file"
        notices.append(f"path names {repeated} {noun} more than once, and each mention is read")
    return Files([DataFile(name, _local_copy(name, downloads)) for name in names], notices)


def has_word(name: str, words: str) -> bool:
    return re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()) is not None


def _data_files_in(folder: str, notices: list[str]) -> list[str]:
    names = [name for name in storage.list_files(folder) if not re.search(r"/(\.|~\$)", name.removeprefix(folder))]
    data = [name for name in names if suffix_of(name) in FORMATS]
    # In a folder that has other data files, a text file is most likely a README or a licence.
    data = [name for name in data if FORMATS[suffix_of(name)] != "text"] or data
    if others := sorted(set(names) - set(data)):
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        notices.append(f"these files are not read as data: {', '.join(others[:5])}{more}")
    return data


def _local_copy(name: str, downloads: Path) -> str:
    if not storage.is_remote(name):
        if not os.path.isfile(name):
            raise DataError(f"{name} is a pipe or a device, which can be read only once. Write its rows to a file.")
        return name
    local = downloads / hashlib.sha256(name.encode()).hexdigest()
    with local.open("wb") as copy, storage.open_file(name) as remote:
        shutil.copyfileobj(remote, copy, 1 << 23)
    return str(local)


@dataclass(frozen=True)
class Preprocessed:
    """`preprocessing_fn` applied to each row."""

    source: Source
    function: Callable[[dict[str, Any]], Any]
    seed: int

    @property
    def name(self) -> str:
        return self.source.name

    def digest(self) -> str:
        # A function may depend on any module or file, so only its results show whether it has changed.
        digest = hashlib.sha256(self.source.digest().encode())
        for row in self.rows(None, Tally()):
            digest.update(ascii(row.content).encode())
        return digest.hexdigest()

    def rows(self, is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]:
        # A function that draws a prompt at random must draw the same on every rank and at every start.
        states = random.getstate(), np.random.get_state()
        random.seed(self.seed)
        np.random.seed(self.seed % 2**32)
        try:
            for row in self.source.rows(None, tally):
                yield row if isinstance(row.content, BadRow) else Row(row.place, self._apply(row.content))
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    def _apply(self, row: dict[str, Any]) -> dict[str, Any] | BadRow:
        columns = ", ".join(map(str, row))[:200]
        try:
            result = self.function(row)
        except Exception as error:
            return BadRow(f"preprocessing_fn raised {type(error).__name__}: {error}. The columns are: {columns}.")
        if not isinstance(result, Mapping):
            return BadRow(f"preprocessing_fn returned {kind_of(result)}. It must return a dict of columns.")
        try:
            check_depth(dict(result))
        except BadRow as fault:
            return fault
        return dict(result)


def import_function(name: str, key: str) -> Callable[[dict[str, Any]], Any]:
    module_name, _, function_name = name.partition(":")
    if not module_name or not function_name:
        raise RecipeError(
            f"{key}: '{name}' is not module:function. No functions are registered by a data set's name; to rename "
            "columns, use `columns`."
        )
    sys.path.insert(0, os.getcwd())  # an installed command does not search the working directory
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name.removesuffix(".py").removeprefix("./").replace("/", "."))
    except Exception as error:
        raise RecipeError(
            f"{key}: '{module_name}' cannot be imported: {type(error).__name__}: {error}. It must be installed, or "
            f"lie in {os.getcwd()}."
        ) from None
    finally:
        sys.path.remove(os.getcwd())
    function = getattr(module, function_name, None)
    if not callable(function):
        suggestion = did_you_mean(function_name, dir(module))
        raise RecipeError(f"{key}: '{module_name}' has no function '{function_name}'.{suggestion}")
    return function
