"""Picks the reader for a file, by its first bytes, its name and the recipe."""

from collections.abc import Iterator
from dataclasses import replace

from llmft.data.readers.arrow_rows import read_arrow, read_parquet
from llmft.data.readers.files import FORMATS, SUFFIXES, DataFile, suffix_of
from llmft.data.readers.json_rows import read_json
from llmft.data.readers.rows import MAX_COLUMNS, TOO_WIDE, ReadOptions, Row
from llmft.data.readers.table_rows import read_table
from llmft.data.readers.text_rows import read_text
from llmft.data.readers.workbook_rows import read_workbook
from llmft.data.tally import Tally
from llmft.errors import DataError

_ZIP = b"PK\x03\x04"
_NOT_DATA = {
    _ZIP: "is a zip archive, or a document that is one. Unpack it, or save its rows as .xlsx or CSV",
    b"\xd0\xcf\x11\xe0": "is an old or a password-protected Office file. Save it as .xlsx, or save the sheet as CSV",
    b"%PDF-": "is a PDF. Extract its text first",
    b"version https://git-lfs": "is only a Git LFS pointer. Run `git lfs pull`",
    b"<!DOCTYPE html": "is a web page. Download the raw file instead",
}
_PROSE = ("text", "markdown")
_FORMATS_BY_KEY = {"encoding": ("json", "table", *_PROSE), "delimiter": ("table",), "sample_by": _PROSE}
"""These are the formats on which each key of the recipe has an effect."""


def read_rows(file: DataFile, options: ReadOptions, tally: Tally) -> Iterator[Row]:
    """Yields the file's rows, whatever its format."""
    folder = file.folder
    for row in _read_by_format(file, options, tally):
        if isinstance(row.content, dict) and len(row.content) > MAX_COLUMNS:
            raise DataError(f"{row.place}: {TOO_WIDE}")
        yield Row(row.place, row.content, folder)


def _read_by_format(file: DataFile, options: ReadOptions, tally: Tally) -> Iterator[Row]:
    file = replace(file, stated_encoding=options.encoding)
    format_ = _format_of(file, options)
    for key, formats in _FORMATS_BY_KEY.items():
        if getattr(options, key) and format_ not in formats:
            tally.tell(f"{key} has no effect on {format_} files")
    if format_ == "parquet":
        return read_parquet(file)
    if format_ == "arrow":
        return read_arrow(file)
    if format_ == "workbook":
        return read_workbook(file, options.is_header, tally)
    if file.is_taken_for_a_code_page:
        tally.tell(f"{file.name} is not UTF-8, and is read as {file.encoding}; `encoding` names another")
    if format_ == "json":
        return read_json(file, options.is_header, tally)
    if format_ == "table":
        return read_table(file, options, tally)
    return read_text(file, options.sample_by or ("document" if format_ == "markdown" else "line"), options, tally)


def _format_of(file: DataFile, options: ReadOptions) -> str:
    """Returns one of the values of `FORMATS`, or raises `DataError` for a file that is no data."""
    head = file.head()
    if head.startswith(b"PAR1") and b"\x00" in head:
        return "parquet"
    format_ = file.format or FORMATS.get(suffix_of(file.name))
    if format_ == "workbook" and head.startswith(_ZIP):
        return format_
    for magic, reason in _NOT_DATA.items():
        may_be_prose = format_ in _PROSE and magic.startswith(b"<")  # A text file may well hold HTML.
        if head.startswith(magic) and not may_be_prose:
            raise DataError(f"{file.name} {reason}.")
    if format_ and (format_ != "text" or file.format):
        return format_
    # The file is named `.txt`, or has no known suffix, and people save all kinds of rows under such names.
    if options.delimiter:
        return "table"
    if options.sample_by:
        return "text"
    with file.text() as text:
        start = "".join(text.read(200).split())
    if start.startswith(('{"', '[{"')):
        return "json"
    if format_ is None:
        raise DataError(
            f"{file.name}: the name does not say what format this is. End it in {SUFFIXES}, with .gz or .zst after "
            "that if it is compressed."
        )
    return "table" if options.names_columns else "text"
