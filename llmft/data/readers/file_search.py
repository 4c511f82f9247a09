"""Finds the files that a `path` stands for: itself, the matches of a glob, or the data files of a folder."""

import glob
import hashlib
import json
import os
import posixpath
import re
import shutil
import string
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from llmft.data.readers.files import EVALUATION_WORDS, FORMATS, SUFFIXES, DataFile, has_word, suffix_of
from llmft.data.readers.rows import MAX_ROW_CHARACTERS
from llmft.data.readers.sources import Files
from llmft.data.tally import Tally
from llmft.errors import DataError, StorageError, did_you_mean
from llmft.io import records, storage

_ABOUT_THE_DATA = re.compile(r"(read_?me|licen[cs]e|copying|notice)(\.\w+)*", re.IGNORECASE)
_SHARD_NUMBER = r"([-_.]?\d+([-_]of[-_]\d+)?(-[0-9a-f]+)?)?"
_ZSTD = re.compile(r"\.zstd?$", re.IGNORECASE)


def find_files(
    paths: Iterable[str],
    key: str,
    downloads: Path,
    split: str = "train",
    wants_documents: bool = False,
    eval_paths: Iterable[str] = (),
) -> Files:
    """Returns the data files of these paths. `key` is the recipe's key for them, which errors name.

    Remote files are copied into `downloads`, because readers pass over a file more than once.

    `split` is the one to take from a folder or a glob that has several: `train` or `test`. With `wants_documents`, all
    of a folder's text and Markdown files are data. What `eval_paths` name is left out of a folder or a glob.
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
            found = _without_run_files(_matches_of(path), is_folder=False)
        else:
            refuse_broken_links([path], key)
            beside = [entry.name for entry in storage.list_folder(posixpath.dirname(path) or ".")]
            raise DataError(f"{key}: '{path}' does not exist.{did_you_mean(posixpath.basename(path), beside)}")
        if not found:
            raise DataError(f"{key}: '{path}' has no data files. They end in {SUFFIXES}.")
        refuse_broken_links(found, key)
        of_split = _for_training(path, found, key, eval_paths) if split == "train" else _for_testing(path, found)
        if left_out := sorted(set(found) - set(of_split)):
            tally.tell(f"of '{path}', these belong to another split, and are not read: {_first_few(left_out)}")
        names += of_split
    if repeated := len(names) - len(set(names)):
        noun = "files" if repeated > 1 else "file"
        tally.tell(f"path names {repeated} {noun} more than once, and each mention is read; `mix` takes weights")
    return Files([DataFile(name, _local_copy(name, downloads)) for name in names], tally)


def _matches_of(pattern: str) -> list[str]:
    """Returns the files that match a glob, and also the broken links, which `storage.glob` leaves out."""
    local_matches = [] if storage.is_remote(pattern) else glob.glob(pattern, recursive=True)
    return storage.glob(pattern) + [name for name in local_matches if not os.path.exists(name)]


def require_no_input(output: str, paths: Iterable[str]) -> None:
    """Refuses an output that is one of the command's inputs, or would become one the next time."""
    target = _absolute(storage.normalize(output))
    for path in paths:
        given = _absolute(storage.normalize(path))
        is_read = suffix_of(target) in FORMATS and not re.search(r"/\.", target.removeprefix(given))
        # `*` must not span folders, which it does for fnmatch.
        is_matched = fnmatchcase(target, given.replace("**/", "*")) and (
            "**" in given or target.count("/") == given.count("/")
        )
        if storage.is_same(output, path) or is_matched or (is_read and target.startswith(f"{given.rstrip('/')}/")):
            raise DataError(
                f"--output: {output} would be read as a part of the input, {path}. Write it somewhere else."
            )


def _without_run_files(names: list[str], is_folder: bool) -> list[str]:
    """Leaves out what llmft wrote, so that a run whose folder lies among the data never trains on its own logs.

    `is_folder` is false for a glob, which may well be meant to find a run's samples.
    """
    written: set[str] = set()
    parents = {posixpath.dirname(name) for name in names}
    for place in parents | set(map(posixpath.dirname, parents)):  # A checkpoint's files lie one folder further down.
        with suppress(StorageError):  # The folder above the data may be closed to the user.
            if recorded := records.Record(place).names():
                run_files = [name for name in [records.NAME, *recorded] if is_folder or name != "samples.jsonl"]
                written.update(storage.join(place, name) for name in run_files)
    checkpoints = {posixpath.dirname(name) for name in written if name.endswith("/manifest.json")}
    return [name for name in names if name not in written and posixpath.dirname(name) not in checkpoints]


def _for_training(path: str, found: list[str], key: str, eval_paths: Iterable[str]) -> list[str]:
    """Leaves out the files that are meant for evaluation, and refuses those of which that is unclear."""
    patterns = [_absolute(storage.normalize(eval_path)) for eval_path in eval_paths]
    # An eval loader that names this same folder, or one above it, takes only the test files from it.
    patterns += [f"{pattern}/*" for pattern in patterns if not f"{_absolute(path)}/".startswith(f"{pattern}/")]
    patterns = [pattern for pattern in patterns if pattern != _absolute(path)]
    kept = [name for name in found if not any(_is_among(_absolute(name), pattern) for pattern in patterns)]
    has_training_file = any(has_word(_below(path, name), "train|training") for name in found)
    found_names = {name.lower() for name in found}
    held_out = set()
    for name in kept:
        below = _below(path, name)
        if not has_word(below, EVALUATION_WORDS) or has_word(below, "train|training"):
            continue
        is_prose = FORMATS.get(suffix_of(name)) in ("text", "markdown")  # `unit-test-guide.md` is just a document.
        has_twin = bool(found_names & {_renamed(name, below, word) for word in ("train", "training")})
        if _is_named(below, EVALUATION_WORDS) or (has_twin if is_prose else has_training_file):
            held_out.add(name)
        elif not is_prose:
            raise DataError(
                f"{key}: '{path}' takes in {name}, which may be meant for evaluation. List the files to train on."
            )
    kept = [name for name in kept if name not in held_out]
    if not kept:
        raise DataError(
            f"{key}: all the files of '{path}' are meant for evaluation: {_first_few(found)}. To train on one all the "
            "same, name the file itself."
        )
    return kept


def _for_testing(path: str, found: list[str]) -> list[str]:
    """Returns the test files, or else those for validation. Without training files among them, all are returned."""
    if not any(has_word(_below(path, name), "train|training") for name in found):
        return found
    for_testing = [name for name in found if has_word(_below(path, name), "test")]
    for_evaluation = [name for name in found if has_word(_below(path, name), EVALUATION_WORDS)]
    return for_testing or for_evaluation or found


def _below(path: str, name: str) -> str:
    """Returns the part of a file's name that the user did not write."""
    written, *patterns = re.split(r"[*?\[]", path)
    if patterns:  # `t*` may go on as `train` or as `test`.
        written = written.rstrip(string.ascii_letters)
    return name.removeprefix(written) if name.startswith(written) else posixpath.basename(name)


def _renamed(name: str, below: str, word: str) -> str:
    """Returns the name in lower case, with `word` in place of the one that marks a file for evaluation."""
    return name.removesuffix(below).lower() + re.sub(rf"(?<![a-z])({EVALUATION_WORDS})(?![a-z])", word, below.lower())


def _is_named(below: str, words: str) -> bool:
    """Tells whether the file, or a folder on the way to it, has just one of the words as its name."""
    return any(re.fullmatch(rf"({words}){_SHARD_NUMBER}(\..*)?", part) for part in below.lower().split("/"))


def _absolute(path: str) -> str:
    return path if storage.is_remote(path) else os.path.realpath(path)


def _is_among(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def broken_links_in(folder: str) -> list[str]:
    """Finds the broken links that listings leave out, or a shard on a disk that is not mounted would go unnoticed."""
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
    """Returns the Arrow files of a folder that `save_to_disk` wrote, in their order, and none for any other folder."""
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
    """Returns the list under `key` in a file of `save_to_disk`. It is empty if a data file merely has that name."""
    entry = storage.stat(path)
    if entry is None or entry.is_folder or entry.size > MAX_ROW_CHARACTERS:
        return []
    try:
        return list(json.loads(storage.read_bytes(path))[key])
    except (ValueError, KeyError, TypeError):
        return []


def _data_files_in(folder: str, wants_documents: bool, tally: Tally) -> list[str]:
    """Returns a folder's data files, without hidden files and the lock files that Office names `~$...`."""
    listed = sorted([*storage.list_files(folder), *broken_links_in(folder)])
    names = [name for name in listed if not re.search(r"/(\.|~\$)", name.removeprefix(folder))]
    names = _without_run_files(names, is_folder=True)
    data = _choose_data(names, wants_documents)
    if others := sorted(set(names) - set(data)):
        fix = "; to read one, list it in path" if any(suffix_of(name) in FORMATS for name in others) else ""
        tally.tell(f"these files are not read as data: {_first_few(others)}{fix}")
    return data


def _choose_data(names: list[str], wants_documents: bool) -> list[str]:
    """Keeps only the likeliest kind of file, since a workbook beside a CSV is often its origin, and a text a README."""
    present = set(names)
    arrow_folders = {posixpath.dirname(name) for name in names if suffix_of(name) == ".arrow"}

    def having(*formats: str) -> list[str]:
        found = [name for name in names if FORMATS.get(suffix_of(name)) in formats]
        return [name for name in found if not is_left_by_a_tool(name)]

    def is_left_by_a_tool(name: str) -> bool:
        if _ZSTD.search(name):  # zstd keeps the file that it packed or unpacked.
            return _ZSTD.sub("", name) in present
        parent, base = posixpath.split(name)
        return base == "dataset_dict.json" or (parent in arrow_folders and base in ("state.json", "dataset_info.json"))

    def is_about_the_data(name: str) -> bool:
        return _ABOUT_THE_DATA.fullmatch(posixpath.basename(name)) is not None

    if tables := having("json", "table", "parquet") or having("workbook", "arrow"):
        return tables
    documents = having("text", "markdown")
    if all(map(is_about_the_data, documents)):  # Any data is then in a format that llmft does not read.
        return documents if len(documents) == len(names) else []
    if wants_documents:
        return documents
    return [name for name in having("text") if not is_about_the_data(name)] or having("markdown")


def _local_copy(name: str, downloads: Path) -> str:
    """Returns a path from which the file can be read many times, and downloads it to there if it is remote."""
    if not storage.is_remote(name):
        if os.path.exists(name) and not os.path.isfile(name):
            raise DataError(f"{name} is a pipe or a device, which can be read only once. Write its rows to a file.")
        return name
    local = downloads / hashlib.sha256(name.encode()).hexdigest()
    with local.open("wb") as copy, storage.open_file(name) as remote:
        shutil.copyfileobj(remote, copy, 1 << 23)
    return str(local)
