"""Reads rows from plain text and Markdown: one for each line, each paragraph or each file."""

from collections.abc import Iterator
from itertools import groupby, islice

from llmft.data.readers.files import DataFile
from llmft.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, ReadOptions, Row
from llmft.data.readers.table_rows import DELIMITERS
from llmft.data.tally import Tally
from llmft.errors import DataError

_TOO_LARGE = (
    f"the text is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. To read a file of any length, set "
    "`sample_by: document` and `overlong: split`."
)


def read_text(file: DataFile, sample_by: str, options: ReadOptions, tally: Tally) -> Iterator[Row]:
    """Yields a row for each `line`, `paragraph` or `document`, as `sample_by` says."""
    if sample_by == "document":
        return _document(file, options.splits_documents)
    if not options.sample_by:
        tally.tell("each line of a plain text file is one example; for longer ones, set sample_by")
        _refuse_table(file, options)
    return _paragraphs(file) if sample_by == "paragraph" else _lines(file)


def _row(file: DataFile, place: str, text: str) -> Row:
    return Row(place, file.fault_in(text) or {"text": text})


def _lines(file: DataFile) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if isinstance(line, BadRow):
            yield Row(f"{file.name}, line {number}", BadRow(_TOO_LARGE))
        elif line.strip():
            yield _row(file, f"{file.name}, line {number}", line.removesuffix("\n"))


def _paragraphs(file: DataFile) -> Iterator[Row]:
    """Yields a row for each run of lines that are not blank."""

    def is_blank(numbered: tuple[int, str | BadRow]) -> bool:
        return isinstance(numbered[1], str) and not numbered[1].strip()

    for is_gap, group in groupby(enumerate(file.lines(), 1), key=is_blank):
        if is_gap:
            continue
        place = ""
        lines = []
        size = 0
        for number, line in group:
            place = place or f"{file.name}, line {number}"
            if isinstance(line, BadRow) or (size := size + len(line)) > MAX_ROW_CHARACTERS:
                yield Row(place, BadRow(_TOO_LARGE))
                break
            lines.append(line)
        else:
            yield _row(file, place, "".join(lines).removesuffix("\n"))


def _document(file: DataFile, is_split: bool) -> Iterator[Row]:
    """Yields the whole file as one row. It may have any length if it will be split into pieces."""
    with file.text() as stream:
        text = stream.read(-1 if is_split else MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS and not is_split:
        yield Row(file.name, BadRow(_TOO_LARGE))
    elif text.strip():
        yield _row(file, file.name, text.removeprefix("\ufeff"))


def _refuse_table(file: DataFile, options: ReadOptions) -> None:
    """Refuses a text file that looks like a table, since Excel saves a sheet with tabs between its cells as `.txt`."""
    first = list(islice((line for line in file.lines() if isinstance(line, str) and line.strip()), 3))
    if not first:
        return
    for delimiter in DELIMITERS:
        names = [name.strip(' "\n') for name in first[0].split(delimiter)]
        is_header = len(names) > 1 and options.is_header and options.is_header(names)
        if is_header or (delimiter == "\t" and all("\t" in line.strip() for line in first)):
            spelled = "tab" if delimiter == "\t" else f'"{delimiter}"'
            raise DataError(
                f"{file.name} looks like a table. To read its columns, set `delimiter: {spelled}`. To learn each line "
                "as text, set `sample_by: line`."
            )
