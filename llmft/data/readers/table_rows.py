"""Rows from CSV and TSV. Every cell stays the text that was written.

`csv` parses the cells. The delimiter is the one under which a line names usable columns, because `csv.Sniffer` gives up
on a title above the header and on a file of one column.
"""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from llmft.data.readers.files import DataFile, suffix_of
from llmft.data.readers.rows import (
    MAX_COLUMNS,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    TOO_WIDE,
    BadRow,
    HeaderTest,
    ReadOptions,
    Row,
    excerpt,
)
from llmft.data.tally import Tally
from llmft.errors import DataError

DELIMITERS = ",;\t|"
HEADER_SEARCH = 50
"""The header is among this many first records."""


class _Score(NamedTuple):
    fits: bool
    table_share: float
    named_cells: int
    earliness: int


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    has_quotes: bool = True
    is_spaced: bool = False
    """A space follows every delimiter."""


@dataclass(frozen=True)
class Record:
    line: int
    cells: list[str]
    fault: BadRow | None = None


def read_table(file: DataFile, options: ReadOptions, tally: Tally) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    if found := _find_header(file, options):
        dialect, header = found
        dialect = _refine_dialect(file, dialect, header, tally)
        fix = f"Put double quotes around a cell that holds {dialect.delimiter!r} or a line break."
        yield from rows_under(header, _records(file, dialect), f"{file.name}, line", tally, fix)


def rows_under(header: Record, records: Iterable[Record], where: str, tally: Tally, fix: str = "") -> Iterator[Row]:
    """Names each record's cells. `where` is a place without its number, and `fix` mends a row of another width."""
    names = [cell.strip() for cell in header.cells]
    repeated = [name for name, count in Counter(filter(None, names)).items() if count > 1]
    if repeated:
        raise DataError(f"{where} {header.line}: two columns are named {excerpt(repeated[0])}. Rename one.")
    width = max(index + 1 for index, name in enumerate(names) if name)

    for record in records:
        place = f"{where} {record.line}"
        if record.line < header.line:
            tally.note("a line above the header is left out", place)
        elif record.line == header.line:
            continue
        elif record.fault:
            yield Row(place, record.fault)
        elif [cell.strip() for cell in record.cells] == names:
            tally.note("a repeat of the header is left out", place)
        elif len(record.cells) < width or any(cell.strip() for cell in record.cells[width:]):
            yield Row(place, BadRow(f"the header has {width} cells and this row has {len(record.cells)}. {fix}"))
        else:
            cells = zip(names[:width], record.cells, strict=False)
            yield Row(place, {name or f"column {number}": cell for number, (name, cell) in enumerate(cells, 1)})


def score_headers(sample: list[Record], is_header: HeaderTest | None) -> Iterator[tuple[_Score, Record]]:
    """How likely each record is to be the header.

    One that names usable columns wins; failing that, the earliest that has as many cells as most others.
    """
    widths = Counter(len(record.cells) for record in sample)
    full_widths_above: set[int] = set()
    for record in sample:
        names, width = [cell.strip() for cell in record.cells], len(record.cells)
        fits = bool(is_header and is_header(names))
        if fits and is_header and width > 1 and width in full_widths_above and any(is_header([name]) for name in names):
            fits = False  # only a row in which some cell happens to say "text"
        if all(names):
            full_widths_above.add(width)
        is_table = width > 1 and all(len(name) < 100 for name in names)
        table_share = widths[width] / len(sample) if is_table else 0.0
        yield _Score(fits, table_share, min(sum(map(bool, names)), 2), -record.line), record


def _records(file: DataFile, dialect: _Dialect, strict: bool = True) -> Iterator[Record]:
    """Parses the file in one dialect, and yields the records that are not blank."""
    overlong: list[BadRow] = []

    def lines() -> Iterator[str]:
        for line in file.lines():
            if isinstance(line, BadRow):
                overlong.append(line)
            yield line if isinstance(line, str) else "\n"

    reader = csv.reader(
        lines(),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE,
        skipinitialspace=dialect.is_spaced,
        strict=strict,
    )
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            reason = 'a quote is not closed, or not doubled. Inside a quoted cell, write " as "".'
            if "limit" in str(error):  # a cell that runs over that many lines has most likely swallowed the rows below
                reason = f"{reason} If it is closed, {TOO_LARGE}" if reader.line_num > line else TOO_LARGE
            if reader.line_num > line:  # No one can say which of the lines since were rows, so none can be skipped.
                raise DataError(f"{file.name}, line {line}: {reason}") from None
            yield Record(line, [], BadRow(reason))
            continue
        if cells is None:
            return
        if overlong:
            yield Record(line, [], overlong.pop())
        elif (joined := "".join(cells)).strip().strip("\x1a"):
            yield Record(line, cells, file.fault_in(joined))


def _find_header(file: DataFile, options: ReadOptions) -> tuple[_Dialect, Record] | None:
    """The likeliest of the first lines under any delimiter. Returns None for a file without records."""
    is_header = options.is_header
    candidates = []
    for delimiter in options.delimiter or ("\t,;|" if suffix_of(file.name) == ".tsv" else DELIMITERS):
        sample: list[Record] = []
        with suppress(DataError):  # the quotes may only look wrong under this delimiter
            records = islice(_records(file, _Dialect(delimiter), strict=False), HEADER_SEARCH)
            for record in records:
                sample.append(record)
                if sum(len(own.cells) for own in sample) > 2 * HEADER_SEARCH * MAX_COLUMNS:
                    break
        # A long text may hold that many commas too, but only a table has the same number on line after line.
        too_wide = [record for record in sample if len(record.cells) > MAX_COLUMNS]
        if too_wide and (too_wide[0] is sample[0] or len(too_wide) > len({len(own.cells) for own in too_wide})):
            raise DataError(f"{file.name}, line {too_wide[0].line}: {TOO_WIDE}")
        scored = score_headers([record for record in sample if 0 < len(record.cells) <= MAX_COLUMNS], is_header)
        candidates += [(score, delimiter, record) for score, record in scored]
    if not candidates:
        for record in _records(file, _Dialect(",")):
            raise DataError(f"{file.name}, line {record.line}: {record.fault}")
        return None
    _, delimiter, header = max(candidates, key=lambda candidate: candidate[0])
    if not is_header or not is_header([cell.strip() for cell in header.cells]):
        first = min(candidates, key=lambda candidate: candidate[2].line)
        # In a one-column file a delimiter is only punctuation.
        if max(score.table_share for score, _, _ in candidates) <= 0.5:
            _, delimiter, header = first
    return _Dialect(delimiter), header


def _refine_dialect(file: DataFile, dialect: _Dialect, header: Record, tally: Tally) -> _Dialect:
    """Detects two variants from the rows: a space after each delimiter, and tab-separated cells without quoting."""
    if len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]):
        rows = [record for record in islice(_records(file, dialect, False), HEADER_SEARCH) if record.line > header.line]
        starts = [cell[0] for record in rows for cell in record.cells[1:2] if cell]
        if starts.count(" ") * 2 > len(starts):
            tally.tell(f"{file.name}: spaces after a {dialect.delimiter!r} are not read as part of the cell")
            dialect = replace(dialect, is_spaced=True)
    # Many programs write tab-separated files with no quoting at all, so that a cell may simply begin with a quote.
    if dialect.delimiter == "\t" and not _is_regular(file, dialect, header):
        literal = replace(dialect, has_quotes=False)
        if _is_regular(file, literal, header):
            tally.tell(f"{file.name}: its quotes do not enclose cells, so they are read as text")
            return literal
    return dialect


def _is_regular(file: DataFile, dialect: _Dialect, header: Record) -> bool:
    """Whether every row has as many cells as the header in this dialect."""
    try:
        return all(len(row.cells) == len(header.cells) for row in _records(file, dialect) if row.line > header.line)
    except DataError:
        return False
