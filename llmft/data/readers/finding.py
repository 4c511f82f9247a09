"""Which files a `path` stands for: itself, the matches of a glob, or the data files of a folder."""

import glob
import hashlib
import json
import os
import posixpath
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from llmft import storage
from llmft.data.readers.files import FORMATS, SUFFIXES, DataFile, suffix_of
from llmft.data.readers.rows import MAX_ROW_CHARACTERS
from llmft.data.readers.sources import Files
from llmft.data.tally import Change, Tally
from llmft.errors import DataError, did_you_mean

_ABOUT_THE_DATA = re.compile(r"(read_?me|licen[cs]e|copying|notice)(\.\w+)*", re.IGNORECASE)
_ZSTD = re.compile(r"\.zstd?$", re.IGNORECASE)


def find_files(
    paths: Iterable[str], key: str, downloads: Path, split: str = "train", wants_documents: bool = False
) -> Files:
    """Remote files are copied into `downloads`, because readers pass over a file more than once.

    `split` is the one to take from a folder that `save_to_disk` wrote. With `wants_documents`, all of a folder's text
    and Markdown files are data.
    """
    names: list[str] = []
    tally = Tally()
    for path in map(storage.normalize, paths):
        entry = storage.stat(path)
        if entry and not entry.is_folder:
            names.append(path)
            continue
        if entry:
            found = _saved_shards(path, split, key, tally) or _data_files_in(path, wants_documents, tally)
        elif re.search(r"[*?\[]", path):
            matches = [] if storage.is_remote(path) else glob.glob(path, recursive=True)
            found = storage.glob(path) + [name for name in matches if not os.path.exists(name)]
        else:
            refuse_broken_links([path], key)
            beside = [entry.name for entry in storage.list_folder(posixpath.dirname(path) or ".")]
            raise DataError(f"{key}: '{path}' does not exist.{did_you_mean(posixpath.basename(path), beside)}")
        if not found:
            raise DataError(f"{key}: '{path}' has no data files. They end in {SUFFIXES}.")
        refuse_broken_links(found, key)
        held_out = [name for name in found if has_word(name.removeprefix(path), "test|val|valid|validation|eval|dev")]
        if held_out and any(has_word(name.removeprefix(path), "train") for name in set(found) - set(held_out)):
            tally.tell(f"'{path}' takes in {held_out[0]} as well as the training files; name only those you mean")
        names += found
    if repeated := len(names) - len(set(names)):
        noun = "files" if repeated > 1 else "file"
        tally.tell(f"path names {repeated} {noun} more than once, and each mention is read; `mix` takes weights")
    return Files([DataFile(name, _local_copy(name, downloads)) for name in names], tally)


def has_word(name: str, words: str) -> bool:
    return re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()) is not None


def broken_links_in(folder: str) -> list[str]:
    """Listings leave them out, so a shard on a disk that is not mounted would go unnoticed."""
    names = (os.path.join(parent, name) for parent, _, files in os.walk(folder, followlinks=True) for name in files)
    return [name for name in names if not os.path.exists(name)]


def refuse_broken_links(names: Iterable[str], key: str) -> None:
    for name in names:
        if os.path.islink(name) and not os.path.exists(name):
            raise DataError(
                f"{key}: '{name}' is a link to '{os.readlink(name)}', which does not exist. Restore that, or remove "
                "the link."
            )


def _saved_shards(folder: str, split: str, key: str, tally: Tally) -> list[str]:
    """The Arrow files of a folder that `save_to_disk` wrote, in their order. Empty for any other folder."""
    if splits := _listed_in(storage.join(folder, "dataset_dict.json"), "splits"):
        if split not in splits:
            raise DataError(
                f"{key}: '{folder}' has no split '{split}'. It has: {', '.join(splits)}. Name one, as in "
                f"'{storage.join(folder, splits[0])}'."
            )
        if len(splits) > 1:
            tally.tell(f"of the splits in '{folder}' ({', '.join(splits)}), only {split} is read")
        folder = storage.join(folder, split)
    shards = _listed_in(storage.join(folder, "state.json"), "_data_files")
    return [storage.join(folder, shard["filename"]) for shard in shards]


def _listed_in(path: str, key: str) -> list[Any]:
    """The list under `key` in a file of `save_to_disk`. A data file may have the same name."""
    entry = storage.stat(path)
    if entry is None or entry.is_folder or entry.size > MAX_ROW_CHARACTERS:
        return []
    try:
        return list(json.loads(storage.read_bytes(path))[key])
    except (ValueError, KeyError, TypeError):
        return []


def _data_files_in(folder: str, wants_documents: bool, tally: Tally) -> list[str]:
    listed = sorted([*storage.list_files(folder), *broken_links_in(folder)])
    names = [name for name in listed if not re.search(r"/(\.|~\$)", name.removeprefix(folder))]
    data = _choose_data(names, wants_documents)
    if others := sorted(set(names) - set(data)):
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        fix = "; to read one, list it in path" if any(suffix_of(name) in FORMATS for name in others) else ""
        tally.tell(f"these files are not read as data: {', '.join(others[:5])}{more}{fix}")

    for name in filter(_ZSTD.search, data):
        tally.changed(Change.ZSTD_SHARD, name)
    if not any(FORMATS[suffix_of(name)] in ("json", "table", "parquet") for name in data):
        for name in others:
            if FORMATS.get(suffix_of(name)) == "text":
                tally.changed(Change.README, name)
    return data


def _choose_data(names: list[str], wants_documents: bool) -> list[str]:
    """Only the likeliest kind of file is data: a workbook beside a CSV is often its origin, and a text its README."""
    present = set(names)
    arrow_folders = {posixpath.dirname(name) for name in names if suffix_of(name) == ".arrow"}

    def having(*formats: str) -> list[str]:
        found = [name for name in names if FORMATS.get(suffix_of(name)) in formats]
        return [name for name in found if not is_left_by_a_tool(name)]

    def is_left_by_a_tool(name: str) -> bool:
        if _ZSTD.search(name):  # zstd keeps the file that it packed or unpacked
            return _ZSTD.sub("", name) in present
        parent, base = posixpath.split(name)
        return base == "dataset_dict.json" or (parent in arrow_folders and base in ("state.json", "dataset_info.json"))

    def is_about_the_data(name: str) -> bool:
        return _ABOUT_THE_DATA.fullmatch(posixpath.basename(name)) is not None

    if tables := having("json", "table", "parquet") or having("workbook", "arrow"):
        return tables
    documents = having("text", "markdown")
    if all(map(is_about_the_data, documents)):  # the data is then in a format that llmft does not read
        return documents if len(documents) == len(names) else []
    if wants_documents:
        return documents
    return [name for name in having("text") if not is_about_the_data(name)] or having("markdown")


def _local_copy(name: str, downloads: Path) -> str:
    if not storage.is_remote(name):
        if os.path.exists(name) and not os.path.isfile(name):
            raise DataError(f"{name} is a pipe or a device, which can be read only once. Write its rows to a file.")
        return name
    local = downloads / hashlib.sha256(name.encode()).hexdigest()
    with local.open("wb") as copy, storage.open_file(name) as remote:
        shutil.copyfileobj(remote, copy, 1 << 23)
    return str(local)
