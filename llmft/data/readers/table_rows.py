"""Reads rows from CSV and TSV. Every cell stays the text that was written.

`csv` parses the cells. The delimiter is the one under which a line names usable columns. `csv.Sniffer` and clevercsv go
by the shape of the rows instead, and cells of prose mislead them: their commas, apostrophes and line breaks look like
the table's own. Neither finds a header that stands below a title.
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
"""The header is looked for among this many records at the start of a table."""
_LONGEST_NAME = 99
"""A cell that is longer than this is prose, and no column's name."""


class HeaderScore(NamedTuple):
    """How much a record looks like the header. Scores compare as tuples, so each field only breaks the ties above."""

    names_usable_columns: bool
    table_share: float
    """The share of the sampled records that have as many cells as this one, or 0 if it has one cell or a long one."""
    named_cells: int
    """This counts up to 2, which tells a header from a title that a spreadsheet padded with empty cells."""
    earliness: int


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    has_quotes: bool = True
    is_spaced: bool = False
    """Whether a space follows every delimiter."""


@dataclass(frozen=True)
class Record:
    """The cells of one line of a table, before they have names. Quoted line breaks make it span several lines."""

    line: int
    cells: list[str]
    fault: BadRow | None = None

    @property
    def names(self) -> list[str]:
        """The names of the columns, if this record is the header."""
        return [cell.strip() for cell in self.cells]


class _Candidate(NamedTuple):
    score: HeaderScore
    delimiter: str
    header: Record


def read_table(file: DataFile, options: ReadOptions, tally: Tally) -> Iterator[Row]:
    """Finds the delimiter and the header, and yields the rows below it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    if found := _find_header(file, options):
        dialect, header = found
        dialect = _refine_dialect(file, dialect, header, tally)
        fix = f"Put double quotes around a cell that holds {dialect.delimiter!r} or a line break."
        yield from rows_under(header, _records(file, dialect), f"{file.name}, line", tally, fix)


def rows_under(header: Record, records: Iterable[Record], where: str, tally: Tally, fix: str = "") -> Iterator[Row]:
    """Turns the records below a header into rows.

    `where` is a place without its number, such as `a.csv, line`. `fix` is the advice for a row of the wrong width.
    """
    names = header.names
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
        elif record.names == names:
            tally.note("a repeat of the header is left out", place)
        elif len(record.cells) < width or any(cell.strip() for cell in record.cells[width:]):
            yield Row(place, BadRow(f"the header has {width} cells and this row has {len(record.cells)}. {fix}"))
        else:
            cells = zip(names[:width], record.cells, strict=False)
            yield Row(place, {name or f"column {number}": cell for number, (name, cell) in enumerate(cells, 1)})


def score_headers(sample: list[Record], is_header: HeaderTest | None) -> Iterator[tuple[HeaderScore, Record]]:
    """Yields each record with a score for how likely it is to be the header.

    One that names usable columns wins. Failing that, the earliest one that has as many cells as most others wins.
    """
    widths = Counter(len(record.cells) for record in sample)
    full_widths_above: set[int] = set()
    for record in sample:
        names = record.names
        width = len(names)
        is_usable = False
        if is_header and is_header(names):
            # Below a full record of the same width, this may only be a row in which some cell happens to say "text".
            is_in_a_table = width > 1 and width in full_widths_above
            is_usable = not (is_in_a_table and any(is_header([name]) for name in names))
        if all(names):
            full_widths_above.add(width)
        is_table = width > 1 and all(len(name) <= _LONGEST_NAME for name in names)
        score = HeaderScore(
            names_usable_columns=is_usable,
            table_share=widths[width] / len(sample) if is_table else 0.0,
            named_cells=min(sum(map(bool, names)), 2),
            earliness=-record.line,
        )
        yield score, record


def _records(file: DataFile, dialect: _Dialect, strict: bool = True) -> Iterator[Record]:
    """Parses the file in one dialect, and yields the records that are not blank."""
    overlong: list[BadRow] = []  # `csv` takes only text, so it gets a blank line in place of one past the limit.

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
            if "limit" in str(error):  # A cell that long, over several lines, has most likely swallowed the rows below.
                reason = f"{reason} If it is closed, {TOO_LARGE}" if reader.line_num > line else TOO_LARGE
            if reader.line_num > line:  # There is no telling which of these lines were rows, so none can be skipped.
                raise DataError(f"{file.name}, line {line}: {reason}") from None
            yield Record(line, [], BadRow(reason))
            continue
        if cells is None:
            return
        if overlong:
            yield Record(line, [], overlong.pop())
        elif (joined := "".join(cells)).strip().strip("\x1a"):  # DOS programs end a file with \x1a.
            yield Record(line, cells, file.fault_in(joined))


def _find_header(file: DataFile, options: ReadOptions) -> tuple[_Dialect, Record] | None:
    """Returns the likeliest header under any delimiter, or None for a file without records."""
    # Of delimiters that score alike, the first wins.
    delimiters = options.delimiter or ("\t,;|" if suffix_of(file.name) == ".tsv" else DELIMITERS)
    candidates = [
        _Candidate(score, delimiter, record)
        for delimiter in delimiters
        for score, record in score_headers(_first_records(file, delimiter), options.is_header)
    ]
    if not candidates:  # Any record that the file has must then be a broken one.
        if broken := next(_records(file, _Dialect(",")), None):
            raise DataError(f"{file.name}, line {broken.line}: {broken.fault}")
        return None
    best = max(candidates, key=lambda candidate: candidate.score)
    is_usable = options.is_header is not None and options.is_header(best.header.names)
    if not is_usable and all(candidate.score.table_share <= 0.5 for candidate in candidates):
        # No delimiter gives most records one width. So the file has one column, and its commas are only punctuation.
        best = min(candidates, key=lambda candidate: candidate.header.line)
    return _Dialect(best.delimiter), best.header


def _first_records(file: DataFile, delimiter: str) -> list[Record]:
    """Returns the records that could be the header under this delimiter, and refuses a table that is too wide."""
    sample: list[Record] = []
    cell_count = 0
    with suppress(DataError):  # The quotes may only look wrong under this delimiter.
        for record in islice(_records(file, _Dialect(delimiter), strict=False), HEADER_SEARCH):
            sample.append(record)
            cell_count += len(record.cells)
            if cell_count > 2 * HEADER_SEARCH * MAX_COLUMNS:  # More of such records would fill the memory.
                break
    # A long text may hold that many commas too, but only a table has the same number on line after line.
    too_wide = [record for record in sample if len(record.cells) > MAX_COLUMNS]
    if too_wide and (too_wide[0] is sample[0] or len(too_wide) > len({len(record.cells) for record in too_wide})):
        raise DataError(f"{file.name}, line {too_wide[0].line}: {TOO_WIDE}")
    return [record for record in sample if 0 < len(record.cells) <= MAX_COLUMNS]


def _refine_dialect(file: DataFile, dialect: _Dialect, header: Record, tally: Tally) -> _Dialect:
    """Detects two variants from the rows: a space after each delimiter, and tab-separated cells without quoting."""
    if len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]):
        sample = islice(_records(file, dialect, strict=False), HEADER_SEARCH)
        rows = [record for record in sample if record.line > header.line]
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
    """Tells whether every row has as many cells as the header in this dialect."""
    try:
        return all(len(row.cells) == len(header.cells) for row in _records(file, dialect) if row.line > header.line)
    except DataError:
        return False
