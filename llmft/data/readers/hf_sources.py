"""Reads the data set that `hf_name` names, as `datasets.load_dataset` would find it.

`datasets` guesses a type for each column, which turns `007` into 7, and it cannot name a bad row's line. So where
`hf_name` stands for plain local files, `datasets` only says which files make up the split, and llmft reads them.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from llmft.config.data import DatasetKeys
from llmft.data.readers.arrow_rows import class_names, from_arrow
from llmft.data.readers.file_search import broken_links_in, find_files, refuse_broken_links
from llmft.data.readers.files import FORMATS, DataFile, has_word, suffix_of
from llmft.data.readers.rows import ReadOptions, Row
from llmft.data.readers.sources import Files, Source
from llmft.data.tally import Tally
from llmft.errors import DataError, LlmftError, did_you_mean
from llmft.io import hub_errors, storage

_FORMAT_OF_BUILDER = {"json": "json", "csv": "table", "parquet": "parquet", "text": "text"}
_CHOOSE_FILES = {"data_files", "data_dir", "name", "token", "cache_dir", "keep_in_memory", "num_proc", "streaming"}
_ONLY_FOR_LOADING = {"streaming", "num_proc", "keep_in_memory", "verification_mode", "save_infos"}
_CELLS_AS_TEXT = {"converters": dict.fromkeys(range(1000), str)}
"""pandas keeps a cell as text only if it is told so for that column."""
_COMMIT = re.compile("[0-9a-f]{40}")
_READING_DEFAULTS = {"field": None, "sep": ",", "column_names": None, "sample_by": "line", "columns": None}


def hf_source(dataset: DatasetKeys, default_split: str, key: str, token: bool | str | None, downloads: Path) -> Source:
    """Returns the source of a data set's rows. `key` is its section in the recipe, which errors name."""
    name = storage.normalize(dataset.hf_name or "")
    split = dataset.split or default_split
    if storage.is_remote(name) or os.path.isfile(name):
        return _files_by_name(name, split, dataset, key, downloads)
    if "split" in dataset.hf_kwargs:
        raise DataError(f"{key}.hf_kwargs.split: write it as {key}.split instead.")
    arguments = {"token": token or None, **dataset.hf_kwargs}
    if arguments.pop("streaming", False):
        raise DataError(f"{key}.hf_kwargs.streaming: all rows are tokenised before training starts. Remove it.")
    with _explained(name, key):
        if any(os.path.isfile(os.path.join(name, saved)) for saved in ("state.json", "dataset_dict.json")):
            return _load_from_disk(name, split, dataset, key)
        builder, arguments = _find_builder(name, arguments)
        if builder.name == "cache":
            builder = _cached_revision(builder, name, arguments.get("revision"), key)
        if os.path.isdir(name):  # `datasets` passes over a broken link.
            links = broken_links_in(name)
            refuse_broken_links([link for link in links if _is_data_of(builder.name, link)], f"{key}.hf_name")
        files_by_split = _files_by_split(builder, name, split, key)
        if files_by_split and all(_can_read_directly(builder, dataset, paths) for _, paths in files_by_split):
            return _direct_source(files_by_split, split, builder.name)
        if builder.name == "csv" and "features" not in arguments:
            arguments = _CELLS_AS_TEXT | arguments
        is_cached = builder.name == "cache"
        table = builder.as_dataset(split) if is_cached else datasets.load_dataset(name, split=split, **arguments)
    _refuse_reading_keys(dataset, name, key)
    commit = builder.hash if not os.path.isdir(name) and _COMMIT.fullmatch(builder.hash or "") else None
    return _Table(f"{name} ({split})", table, _guessed_types(builder.info.builder_name, arguments), commit)


def _files_by_split(builder: Any, name: str, split: str, key: str) -> list[tuple[str, list[str]]]:
    """Returns each part of a split such as `train[:10%]+test` with its files, or nothing if the builder lists none."""
    splits = {str(found): paths for found, paths in (builder.config.data_files or {}).items()}
    if not splits:
        return []
    wanted = list(splits) if split == "all" else [part.partition("[")[0].strip() for part in split.split("+")]
    for part in wanted:
        if part not in splits:
            raise _no_split(key, name, part, list(splits))
        if not splits[part]:
            raise DataError(
                f"{key}.hf_kwargs.data_files: no file was found for the split '{part}'. Check the pattern and, "
                "for an address, the connection."
            )
    return [(part, splits[part]) for part in wanted]


def _direct_source(files_by_split: list[tuple[str, list[str]]], split: str, builder_name: str) -> Source:
    """Returns a source that reads a split's files with llmft's own readers."""
    files = {part: Files([_data_file(path, builder_name) for path in paths]) for part, paths in files_by_split}
    if "[" in split:
        return _Slices(files, datasets.ReadInstruction.from_spec(split))
    return Files([file for part, _ in files_by_split for file in files[part].files])


def _guessed_types(builder_name: str, arguments: dict[str, Any]) -> tuple[str, ...]:
    """Returns the types that this builder of `datasets` may give to a column that was written as text."""
    if builder_name == "json":
        return ("float", "timestamp")
    if builder_name == "csv" and not arguments.keys() & {"converters", "features"}:
        return ("float", "int", "bool")
    return ()


def _cached_revision(newest: Any, name: str, revision: str | None, key: str) -> Any:
    """Returns the builder of the cached copy of `revision`, which lies in a folder named after its commit.

    Without the Hub, `datasets` takes its newest copy, whatever revision is asked for.
    """
    if revision is None:
        return newest
    copies = Path(newest.cache_dir).parent
    commits = [copy.name for copy in copies.iterdir() if copy.is_dir() and copy.name.startswith(revision)]
    if len(commits) != 1 or len(revision) < 7:
        raise DataError(
            f"{key}.hf_kwargs.revision: the Hub cannot be reached, and no cached copy of '{name}' is known to be "
            f"'{revision}'. Try again with the Hub, or name a commit that is cached, such as {newest.hash}."
        )
    return type(newest)(
        cache_dir=str(copies.parents[2]),
        repo_id=name,
        dataset_name=newest.dataset_name,
        config_name=copies.parent.name,
        version=copies.name,
        hash=commits[0],
    )


def _find_builder(name: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the builder, and the arguments with which to load it.

    Without the Hub, `datasets` finds a cached copy only by the arguments that made it. For CSV, llmft added its own.
    """

    def find(arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        for_builder = {key: value for key, value in arguments.items() if key not in _ONLY_FOR_LOADING}
        return datasets.load_dataset_builder(name, **for_builder), arguments

    try:
        builder, _ = find(arguments)
    except ValueError:
        with suppress(ValueError):
            return find(_CELLS_AS_TEXT | arguments)
        raise
    if builder.name == "cache" and builder.info.builder_name == "csv":
        # This is another program's copy, with guessed types, so llmft's own is better if there is one.
        with suppress(ValueError):
            return find(_CELLS_AS_TEXT | arguments)
    return builder, arguments


def _is_data_of(builder_name: str, path: str) -> bool:
    return FORMATS.get(suffix_of(path)) == _FORMAT_OF_BUILDER.get(builder_name, builder_name)


def _refuse_reading_keys(dataset: DatasetKeys, name: str, key: str) -> None:
    """Refuses the keys of llmft's own readers, which would have no effect on a data set that `datasets` reads."""
    for option in ("encoding", "delimiter", "sample_by"):
        if getattr(dataset, option):
            raise DataError(f"{key}.{option}: `datasets` reads '{name}' itself. Write it as {key}.hf_kwargs.{option}.")


def _can_read_directly(builder: Any, dataset: DatasetKeys, paths: list[str]) -> bool:
    """Tells whether these are local files, in a format and with options that llmft's own readers handle."""
    options = {option: getattr(builder.config, option, default) for option, default in _READING_DEFAULTS.items()}
    if options["sep"] == "\t":  # `datasets` sets this by itself for a .tsv file.
        options["sep"] = ","
    is_default = options == _READING_DEFAULTS and dataset.hf_kwargs.keys() <= _CHOOSE_FILES
    are_local = all(os.path.isfile(path) and not path.endswith((".zip", ".lz4")) for path in paths)
    return builder.name in _FORMAT_OF_BUILDER and is_default and are_local


def _data_file(path: str, builder_name: str) -> DataFile:
    name = os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else str(path)
    return DataFile(name, str(path), _FORMAT_OF_BUILDER[builder_name])


def _files_by_name(name: str, split: str, dataset: DatasetKeys, key: str, downloads: Path) -> Files:
    """Returns the one file `name` or, as in llm-foundry, the files of a remote folder that are named for the split."""
    is_folder = storage.is_folder(name)
    if dataset.hf_kwargs or (not is_folder and dataset.split not in (None, "train")):
        raise DataError(f"{key}: hf_kwargs and split have no meaning for '{name}'. Give its files as {key}.path.")
    if not is_folder:
        return find_files([name], f"{key}.hf_name", downloads)
    files = [path for path in storage.list_files(name) if suffix_of(path) in FORMATS]
    found = [path for path in files if split.isidentifier() and has_word(path.removeprefix(name), split)]
    # A workbook or a page with the split's name most likely goes with its other files, as their origin or description.
    found = [path for path in found if FORMATS[suffix_of(path)] in _FORMAT_OF_BUILDER.values()] or found
    if not found:
        raise _no_split(key, name, split, sorted({Path(path).name.partition(".")[0] for path in files})[:20])
    return find_files(found, f"{key}.hf_name", downloads)


def _load_from_disk(name: str, split: str, dataset: DatasetKeys, key: str) -> Source:
    """Loads a split from a folder that `save_to_disk` wrote."""
    table = datasets.load_from_disk(name, **dataset.hf_kwargs)
    splits = table if isinstance(table, datasets.DatasetDict) else {"train": table}
    if split not in splits:
        raise _no_split(key, name, split, list(splits))
    _refuse_reading_keys(dataset, name, key)
    return _Table(f"{name} ({split})", splits[split])


def _no_split(key: str, name: str, split: str, splits: list[str]) -> DataError:
    have = f"It has: {', '.join(splits) or 'none'}.{did_you_mean(split, splits)}"
    return DataError(f"{key}.split: '{name}' has no split '{split}'. {have}")


@contextmanager
def _explained(name: str, key: str) -> Iterator[None]:
    """Turns any error of `datasets` into a `DataError` with a fix, and hides its progress bars off a terminal."""
    hides_bars = not sys.stderr.isatty() and datasets.is_progress_bar_enabled()
    if hides_bars:
        datasets.disable_progress_bars()
    try:
        yield
    except LlmftError:
        raise
    except Exception as error:  # `datasets` passes on whatever its readers and the Hub's client raise.
        if outage := hub_errors.find_outage(error):
            raise DataError(
                f"{key}.hf_name: '{name}' is not in the cache, and the Hub cannot be reached: "
                + hub_errors.explain_outage(outage)
            ) from error
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
        fix = (
            f"Check the name, split and hf_kwargs; for a private data set, {hub_errors.LOG_IN}. "
            f"Your own files are better given as {key}.path."
        )
        reason = hub_errors.explain_download(cause or error, f"datasets/{name}", f"{key}.hf_kwargs.revision", fix)
        raise DataError(f"{key}.hf_name: '{name}' cannot be loaded: {reason}") from error
    finally:
        if hides_bars:
            datasets.enable_progress_bars()


@dataclass(frozen=True)
class _Slices:
    """The rows of a split such as `train[:10%]`, taken from files that llmft reads itself."""

    splits: dict[str, Files]
    instruction: Any

    @property
    def name(self) -> str:
        return " + ".join(files.name for files in self.splits.values())

    def digest(self, options: ReadOptions) -> str:
        return f"{[files.digest(options) for files in self.splits.values()]} {self.instruction}"

    def rows(self, options: ReadOptions, tally: Tally) -> Iterator[Row]:
        sizes = {split: sum(1 for _ in files.rows(options, Tally())) for split, files in self.splits.items()}
        try:
            parts = self.instruction.to_absolute(sizes)
        except ValueError as error:
            raise DataError(f"split: '{self.instruction}' cannot be taken from {self.name}: {error}") from None
        for part in parts:
            yield from islice(self.splits[part.splitname].rows(options, tally), part.from_, part.to)


@dataclass(frozen=True)
class _Table:
    """A data set that `datasets` has loaded."""

    name: str
    table: Any
    guessed_types: tuple[str, ...] = ()
    """The types that `datasets` may have guessed for a column of text, which may change how a value is spelled."""
    commit: str | None = None
    """The commit that was loaded, if the data set is on the Hub."""

    def digest(self, options: ReadOptions) -> str:
        digest = hashlib.sha256(json.dumps([self.name, str(self.table.features), self.guessed_types]).encode())
        for batch in self.table.with_format("arrow").iter(16 if "Image(" in str(self.table.features) else 1024):
            for part in batch.combine_chunks().to_batches():
                digest.update(part.serialize())
        return digest.hexdigest()

    def rows(self, options: ReadOptions, tally: Tally) -> Iterator[Row]:
        for column, feature in self.table.features.items():
            if getattr(feature, "dtype", "").startswith(self.guessed_types):
                tally.tell(f"`datasets` read the column '{column}' as {feature.dtype}, which may respell its values")
        classes = class_names(self.table.features.arrow_schema)
        table = self.table.with_format(None)
        # llmft decodes images itself. A preprocessing_fn, which has no `is_header`, gets them as `datasets` gives them.
        if options.is_header and "Image(" in str(table.features):
            table = table.to_iterable_dataset().decode(False)
        for number, row in enumerate(table, 1):
            yield Row(f"{self.name}, row {number}", from_arrow(row, classes))
