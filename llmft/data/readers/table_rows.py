"""Rows from CSV and TSV. Every cell stays the text that was written."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from llmft.data.readers.files import DataFile, fault_in, suffix_of
from llmft.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row, excerpt
from llmft.data.tally import Tally
from llmft.errors import DataError

HeaderTest = Callable[[Iterable[str]], bool]

_DELIMITERS = ",;\t|"
_SAMPLE = 50


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    has_quotes: bool = True
    is_spaced: bool = False
    """A space follows every delimiter."""


@dataclass(frozen=True)
class _Record:
    line: int
    cells: list[str]
    fault: BadRow | None = None


def read_table(file: DataFile, is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    if not (found := _find_header(file, is_header)):
        return
    dialect, header = found
    dialect = _refine_dialect(file, dialect, header, tally)
    names = [cell.strip() for cell in header.cells]
    repeated = [name for name, count in Counter(filter(None, names)).items() if count > 1]
    if repeated:
        raise DataError(f"{file.name}, line {header.line}: two columns are named {excerpt(repeated[0])}. Rename one.")
    width = max(index + 1 for index, name in enumerate(names) if name)

    for record in _records(file, dialect):
        place = f"{file.name}, line {record.line}"
        if record.line < header.line:
            tally.note("a line above the header is left out", place)
        elif record.line == header.line:
            continue
        elif record.fault:
            yield Row(place, record.fault)
        elif [cell.strip() for cell in record.cells] == names:
            tally.note("a repeat of the header is left out", place)
        elif len(record.cells) < width or any(cell.strip() for cell in record.cells[width:]):
            count = f"the header has {width} cells and this row has {len(record.cells)}"
            fix = f"Put double quotes around a cell that holds {dialect.delimiter!r} or a line break."
            yield Row(place, BadRow(f"{count}. {fix}"))
        else:
            cells = zip(names[:width], record.cells, strict=False)
            yield Row(place, {name or f"column {number}": cell for number, (name, cell) in enumerate(cells, 1)})


def _records(file: DataFile, dialect: _Dialect, strict: bool = True) -> Iterator[_Record]:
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
            reason = TOO_LARGE if "limit" in str(error) else reason
            if reader.line_num > line:  # No one can say which of the lines since were rows, so none can be skipped.
                raise DataError(f"{file.name}, line {line}: {reason}") from None
            yield _Record(line, [], BadRow(reason))
            continue
        if cells is None:
            return
        if overlong:
            yield _Record(line, [], overlong.pop())
        elif (joined := "".join(cells)).strip().strip("\x1a"):
            yield _Record(line, cells, fault_in(joined))


def _find_header(file: DataFile, is_header: HeaderTest | None) -> tuple[_Dialect, _Record] | None:
    """Guesses the delimiter and the header line. Returns None for a file without records.

    Each of the first lines is scored under each delimiter. A line that names usable columns wins; failing that, the
    earliest line that has as many cells as most others.
    """
    candidates = []
    for delimiter in "\t,;|" if suffix_of(file.name) == ".tsv" else _DELIMITERS:
        sample: list[_Record] = []
        with suppress(DataError):  # the quotes may only look wrong under this delimiter
            sample.extend(islice(_records(file, _Dialect(delimiter), strict=False), _SAMPLE))
        sample = [record for record in sample if record.cells]
        widths = Counter(len(record.cells) for record in sample)
        full_widths_above: set[int] = set()
        for record in sample:
            names, width = [cell.strip() for cell in record.cells], len(record.cells)
            fits = bool(is_header and is_header(names))
            if is_header and width > 1 and width in full_widths_above and any(is_header([name]) for name in names):
                fits = False  # only a row in which some cell happens to say "text"
            if all(names):
                full_widths_above.add(width)
            is_table = width > 1 and all(len(name) < 100 for name in names)
            named = min(sum(map(bool, names)), 2)
            # In a one-column file a delimiter is only punctuation, so the last term decides: the earliest line wins.
            score = (fits, is_table and widths[width] / len(sample), named, -record.line)
            candidates.append((score, delimiter, record))
    if not candidates:
        for record in _records(file, _Dialect(",")):
            raise DataError(f"{file.name}, line {record.line}: {record.fault}")
        return None
    _, delimiter, header = max(candidates, key=lambda candidate: candidate[0])
    if not is_header or not is_header([cell.strip() for cell in header.cells]):
        first = min(candidates, key=lambda candidate: candidate[2].line)
        if max(score[1] for score, _, _ in candidates) <= 0.5:
            _, delimiter, header = first
    return _Dialect(delimiter), header


def _refine_dialect(file: DataFile, dialect: _Dialect, header: _Record, tally: Tally) -> _Dialect:
    """Detects two variants from the rows: a space after each delimiter, and tab-separated cells without quoting."""
    if len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]):
        rows = [record for record in islice(_records(file, dialect, False), _SAMPLE) if record.line > header.line]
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


def _is_regular(file: DataFile, dialect: _Dialect, header: _Record) -> bool:
    """Whether every row has as many cells as the header in this dialect."""
    try:
        return all(len(row.cells) == len(header.cells) for row in _records(file, dialect) if row.line > header.line)
    except DataError:
        return False
