"""Keeps rows that were given in Python in the cache, and reads them from there.

A recipe names them by their digest. So ranks, a resume and `llmft eval` all find the same rows, and the recipe that a
checkpoint stores stays small.
"""

import base64
import datetime
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image as Pillow

from llmft.config.data import STORED_ROWS
from llmft.data.images.files import as_png
from llmft.data.readers.arrow_rows import read_parquet
from llmft.data.readers.files import DataFile
from llmft.data.readers.rows import BadRow, ReadOptions, Row, check_depth, parse_json
from llmft.data.store.cache import cache_folder, is_unused
from llmft.data.tally import Tally
from llmft.errors import DataError, RecipeError
from llmft.io import storage
from llmft.io.records import scratch_folder


def store_rows(rows: Any, key: str) -> str:
    """Writes a list of dicts or a `datasets.Dataset` to the cache, and returns the name that stands for it."""
    is_dataset = hasattr(rows, "to_parquet") and hasattr(rows, "features") and hasattr(rows, "__len__")
    if not (is_dataset or isinstance(rows, list | tuple)):
        raise RecipeError(
            f"{key} is a {type(rows).__name__}. Give a list of dicts, as in frame.to_dict('records'), or one "
            "datasets.Dataset, as in splits['train']."
        )
    if not len(rows):
        raise DataError(f"{key} is empty. Give it some rows.")
    with cache_folder("rows") as cache, scratch_folder(str(cache)) as scratch:
        # Parquet keeps the names of a ClassLabel, but would ignore `with_transform`.
        if is_dataset and rows.format["type"] != "custom":
            path = Path(scratch, "rows.parquet")
            _write_parquet(rows, path)
        else:
            path = Path(scratch, "rows.jsonl")
            write_lines(rows, path, key)
        name = storage.sha256(str(path))[:32] + path.suffix
        storage.sync(path)
        os.replace(path, cache / name)
        _remove_unused(cache)
    return name


def write_lines(rows: Iterable[Any], path: Path, key: str) -> None:
    with path.open("w") as file:
        file.writelines(_as_line(row, f"{key}[{index}]") for index, row in enumerate(rows))


def _write_parquet(dataset: Any, path: Path) -> None:
    """The dataset's own `to_parquet` would draw a progress bar."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(path, dataset.features.arrow_schema) as writer:
        for batch in dataset.with_format("arrow").iter(256):
            writer.write_table(batch)


def _as_line(row: Any, place: str) -> str:
    if not isinstance(row, Mapping):
        raise DataError(f"{place} is a {type(row).__name__}. Give a dict of columns, as in {{'text': ...}}.")
    try:
        check_depth(dict(row))
        return json.dumps(dict(row), default=_as_json) + "\n"
    except (BadRow, TypeError, ValueError) as error:
        raise DataError(f"{place}: {error}") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, Pillow.Image):
        return {"bytes": as_png(value)}
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, os.PathLike | datetime.date | datetime.time):
        return str(value) if value == value else None  # pandas' missing date is not equal to itself
    if hasattr(value, "tolist"):  # numpy's and torch's arrays and numbers
        return value.tolist()
    raise TypeError(f"a cell holds a {type(value).__name__}. Give text, numbers, images, or lists and dicts of them.")


def _remove_unused(cache: Path) -> None:
    for path in cache.iterdir():
        with suppress(OSError):
            if STORED_ROWS.fullmatch(path.name) and is_unused(path):
                path.unlink()


@dataclass(frozen=True)
class StoredRows:
    """A source of rows. Their places are their indices in Python, and their images' paths start where it runs."""

    name: str
    """The recipe's key, or the argument, that the rows were given as."""
    path: Path

    @classmethod
    def named(cls, stored_name: str, key: str) -> "StoredRows":
        path = storage.cache_root() / "rows" / stored_name
        if not path.is_file():
            raise DataError(
                f"{key}: these rows were given in Python, and are not in this machine's cache. Give them again in "
                "Python, or save them to a file and name that as path."
            )
        with suppress(OSError):
            os.utime(path)  # they are in use
        return cls(key, path)

    def digest(self, options: ReadOptions) -> str:
        return f"{self.name} {self.path.name} {os.getcwd()}"

    def rows(self, options: ReadOptions, tally: Tally) -> Iterator[Row]:
        rows = read_parquet(DataFile(self.name, str(self.path))) if self.path.suffix == ".parquet" else self._lines()
        folder = os.getcwd()
        for index, row in enumerate(rows):
            yield replace(row, place=f"{self.name}[{index}]", folder=folder)

    def _lines(self) -> Iterator[Row]:
        with self.path.open() as file:
            yield from (Row("", parse_json(line)) for line in file)
