"""Picks the reader for a file, and holds the two that need no file of their own: Parquet and plain text."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from llmft.data.readers.files import FORMATS, DataFile, fault_in, suffix_of
from llmft.data.readers.json_rows import read_json
from llmft.data.readers.rows import BadRow, Row
from llmft.data.readers.table_rows import HeaderTest, read_table
from llmft.data.tally import Tally
from llmft.errors import DataError

_NOT_DATA = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it, or use gzip",
    b"%PDF-": "is a PDF. Extract its text first",
    b"version https://git-lfs": "is only a Git LFS pointer. Run `git lfs pull`",
    b"<!DOCTYPE html": "is a web page. Download the raw file instead",
}


def read_rows(file: DataFile, is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]:
    """The file's rows, whatever its format.

    `is_header` says whether a set of column names is one that llmft can train on. It is None when a `preprocessing_fn`
    reads the rows, since that may take any columns.
    """
    format_ = _format_of(file)
    if format_ == "parquet":
        return _read_parquet(file)
    if file.encoding == "cp1252":
        tally.tell(f"{file.name} is not UTF-8, and is read as Windows-1252. If that is wrong, save it as UTF-8")
    if format_ == "json":
        return _unwrapped(read_json(file), is_header, tally)
    return read_table(file, is_header, tally) if format_ == "table" else _read_text(file, tally)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, set to null. Those were never in the data."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    """Cleans a row that Arrow read. A NaN becomes None, because pandas writes NaN for a missing cell."""
    return {
        name: None if isinstance(value, float) and math.isnan(value) else _without_nulls(value)
        for name, value in row.items()
    }


def _format_of(file: DataFile) -> str:
    head = file.head()
    if head.startswith(b"PAR1") and b"\x00" in head:
        return "parquet"
    format_ = file.format or FORMATS.get(suffix_of(file.name))
    for magic, reason in _NOT_DATA.items():
        if head.startswith(magic) and not (format_ == "text" and magic.startswith(b"<")):
            raise DataError(f"{file.name} {reason}.")
    if format_ in (None, "text") and not file.format:
        with file.text() as text:
            start = "".join(text.read(200).split())
        if start.startswith(('{"', '[{"')):
            return "json"
    if format_ is None:
        raise DataError(
            f"{file.name}: the name does not say what format this is. End it in .jsonl, .json, .csv, .tsv, .parquet "
            "or .txt, with .gz after that if it is compressed."
        )
    return format_


def _unwrapped(rows: Iterator[Row], is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]:
    """If the file is one object around a list of rows, as in `{"data": [...]}`, the rows of that list."""
    first = list(islice(rows, 2))
    if len(first) == 1 and is_header and isinstance(whole := first[0].content, dict) and not is_header(whole):
        lists = [key for key, value in whole.items() if isinstance(value, list) and value]
        lists = [key for key in lists if all(isinstance(item, dict) for item in whole[key])]
        name = first[0].place.rpartition(", line")[0]
        if len(lists) == 1:
            tally.tell(f"{name}: the rows are those under its key '{lists[0]}'")
            return (Row(f"{name}, item {at} of '{lists[0]}'", row) for at, row in enumerate(whole[lists[0]], 1))
    return chain(first, rows)


def _read_text(file: DataFile, tally: Tally) -> Iterator[Row]:
    tally.tell("each line of a plain text file is one example; for longer ones, use JSON Lines with a `text` key")
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, BadRow):
            yield Row(f"{file.name}, line {number}", line)
        elif line.strip():
            yield Row(f"{file.name}, line {number}", fault_in(line) or {"text": line.removesuffix("\n")})


def _read_parquet(file: DataFile) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with file.open() as source:
            parquet = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            for batch in parquet.iter_batches(256, use_threads=False):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield Row(f"{file.name}, row {number}", from_arrow(row))
    except (pyarrow.ArrowException, UnicodeDecodeError, KeyError) as error:
        raise DataError(f"{file.name} is not a readable Parquet file: {error} Copy or write it again.") from None
