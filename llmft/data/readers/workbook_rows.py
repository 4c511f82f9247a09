"""Rows from an Excel workbook. Each cell is the text that the user sees: 7 in the format `000` is `007`."""

import datetime
import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

from llmft.data.column_advice import plain
from llmft.data.readers.files import EVALUATION_WORDS, DataFile, has_word
from llmft.data.readers.rows import MAX_COLUMNS, BadRow, HeaderTest, Row, UnreadableCell
from llmft.data.readers.table_rows import HEADER_SEARCH, Record, rows_under, score_headers
from llmft.data.tally import Tally
from llmft.errors import DataError

# openpyxl's names for the two formats that Excel shows by the settings of the user's computer.
_REGIONAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
# The built-in formats of East Asian and Thai editions, by id. openpyxl does not know them, and calls them General.
_ASIAN_TIMES = {32: "h:mm", 33: "h:mm:ss", 75: "h:mm", 76: "h:mm:ss", 78: "mm:ss", 79: "[h]:mm:ss", 80: "mm:ss.0"}
_ASIAN_DATES = {*range(27, 32), 36, 50, 51, 54, 57, 58, *range(71, 75), 77, 81}
_ASIAN_DATES_OR_TIMES = {34, 35, 52, 53, 55, 56}
"""Which of the two these are depends on the edition."""
_DOT_IN_DATE = re.compile(r'("[^"]*"|\\.|\[[^\]]*\])|\.(?!0)')
_RANGES = re.compile(rb"""<(?:\w+:)?(?:mergeCell|hyperlink)\s[^<>]*?\bref=["']([$\w]+:[$\w]+)""")
_EXCEL_ROWS = 2**20
_MOST_MERGED_CELLS, _MOST_CELLS, _MOST_XML_BYTES = 200_000, 20_000_000, 256 * 2**20
_AS_CSV = "Save the sheet as CSV."


def read_workbook(file: DataFile, is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]:
    """Reads the first visible sheet that has usable columns, or else the first that has any cells.

    Further sheets with the same header go on with its rows, unless they are named as a split for evaluation.
    """
    sheets = _sheets(file, tally)
    headers = {sheet: header for sheet in sheets if (header := sheet.header(is_header))}
    visible = [sheet for sheet in headers if sheet.values.sheet_state == "visible"]
    if not visible:
        return
    chosen = next((sheet for sheet in visible if is_header and is_header(headers[sheet].cells)), visible[0])
    names = {sheet: sorted(map(plain, header.cells)) for sheet, header in headers.items()}
    alike = [sheet for sheet in visible if names[sheet] == names[chosen]]
    read = [sheet for sheet in alike if not has_word(sheet.values.title, EVALUATION_WORDS)] or alike
    if others := [repr(sheet.values.title) for sheet in headers if sheet not in read]:
        tally.tell(f"{file.name}: these sheets are not read: {', '.join(others)}")
    for row in chain.from_iterable(rows_under(headers[sheet], sheet.records(), sheet.where, tally) for sheet in read):
        cells = row.content.values() if isinstance(row.content, dict) else ()
        unreadable = next((cell for cell in cells if isinstance(cell, UnreadableCell)), None)
        # Only a column that is used makes its row bad, but there is no telling which a preprocessing_fn uses.
        yield Row(row.place, BadRow(unreadable)) if unreadable and not is_header else row


def _sheets(file: DataFile, tally: Tally) -> list["_Sheet"]:
    """openpyxl gives either formulas or their results. Both are needed to tell a missing result from a blank cell."""
    workbook = _load(file, data_only=False)
    # `iter_rows` would make every cell up to the last one that has a style, which can be billions.
    cells = {sheet.title: sheet._cells.values() for sheet in workbook.worksheets}
    filled = {title: [(c.row, c.column) for c in own if c.value is not None] for title, own in cells.items()}
    if any(cell.data_type == "f" for own in cells.values() for cell in own):
        workbook = _load(file, data_only=True)
    return [_Sheet(file, sheet, filled[sheet.title], tally) for sheet in workbook.worksheets]


def _load(file: DataFile, data_only: bool) -> Any:
    """The whole workbook, because openpyxl's streaming mode does not know which cells are merged."""
    import openpyxl

    with file.open() as source:
        content = io.BytesIO(source.read())
    try:
        _require_within_limits(file, content)
        with warnings.catch_warnings(action="ignore"):  # they are about styles and drawings that it would not save
            return openpyxl.load_workbook(content, data_only=data_only, keep_links=False)
    except DataError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise DataError(
            f"{file.name} is not a readable Excel workbook ({error}). Save it again as .xlsx, or save the sheet as CSV."
        ) from None


def _require_within_limits(file: DataFile, content: io.BytesIO) -> None:
    """A small file can stand for billions of cells, since openpyxl makes each cell of a merged or linked range."""
    from openpyxl.utils import range_boundaries

    with zipfile.ZipFile(content) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > _MOST_XML_BYTES:
            raise DataError(f"{file.name} unpacks to over {_MOST_XML_BYTES >> 20} MiB, which is the limit. {_AS_CSV}")
        cells = 0
        for cell_range in (found.decode() for part in parts for found in _RANGES.findall(archive.read(part))):
            left, top, right, bottom = range_boundaries(cell_range)
            cells += ((right or MAX_COLUMNS) - (left or 1) + 1) * ((bottom or _EXCEL_ROWS) - (top or 1) + 1)
            if cells > _MOST_MERGED_CELLS:
                raise DataError(
                    f"{file.name} has over {_MOST_MERGED_CELLS:,} merged or linked cells, which is the limit, as in "
                    f"{cell_range}. Unmerge them, or save the sheet as CSV."
                )


class _Sheet:
    def __init__(self, file: DataFile, values: Any, filled: list[tuple[int, int]], tally: Tally) -> None:
        """`filled` is the row and column of each cell that has a value or a formula."""
        self.values, self._filled, self._tally = values, filled, tally
        has_others = len(values.parent.worksheets) > 1
        self.where = f"{file.name}, sheet '{values.title}', row" if has_others else f"{file.name}, row"
        if len({row for row, _ in filled}) * len({column for _, column in filled}) > _MOST_CELLS:
            raise DataError(
                f"{file.name}: the rows and columns that '{values.title}' uses span over {_MOST_CELLS:,} cells, "
                "which is the limit. Remove the columns that you do not need."
            )

    def header(self, is_header: HeaderTest | None) -> Record | None:
        sample = list(islice(self.records(Tally()), HEADER_SEARCH))
        if not sample:
            return None
        _, header = max(score_headers(sample, is_header), key=lambda scored: scored[0])
        return replace(header, cells=[name or f"column {number}" for number, name in enumerate(header.cells, 1)])

    def records(self, tally: Tally | None = None) -> Iterator[Record]:
        """The rows that are not blank, without the columns that are."""
        for number, cells in sorted(self._filled_cells.items()):
            place = f"{self.where} {number}"
            shown = {column: self._shown(cell, place, tally or self._tally) for column, cell in cells.items()}
            texts = [shown.get(column, "") for column in self._columns]
            if any(text.strip() for text in shown.values()):
                if number in self.values.row_dimensions and self.values.row_dimensions[number].hidden:
                    (tally or self._tally).note("a hidden or filtered row is read too", place)
                yield Record(number, texts)

    @cached_property
    def _filled_cells(self) -> dict[int, dict[int, Any]]:
        """By row and column. A cell that is merged with those below it stands in each of their rows."""
        filled: dict[int, dict[int, Any]] = defaultdict(dict)
        for row, column in self._filled:
            filled[row][column] = self.values.cell(row, column)
        for merged in self.values.merged_cells.ranges:
            if (cell := filled.get(merged.min_row, {}).get(merged.min_col)) is not None:
                for number in filter(filled.__contains__, range(merged.min_row, merged.max_row + 1)):
                    filled[number][merged.min_col] = cell
        return filled

    @cached_property
    def _columns(self) -> list[int]:
        return sorted({column for cells in self._filled_cells.values() for column in cells})

    def _shown(self, cell: Any, place: str, tally: Tally) -> str:
        from openpyxl.utils.datetime import from_excel, to_excel
        from openpyxl.utils.escape import unescape
        from xlfmt import format_value

        if cell.value is None and cell.data_type == "str":  # a formula whose result is ""
            return ""
        value, format_ = cell.value, cell.number_format
        if value is None:
            return UnreadableCell(
                f"the formula in {cell.coordinate} has no saved result. Open the workbook in Excel, and save it."
            )
        if cell.data_type == "e":
            return UnreadableCell(f"the cell {cell.coordinate} shows the error {value}. Mend its formula.")
        if isinstance(value, str):
            return re.sub("\r\n?", "\n", unescape(value))
        if isinstance(value, bool):
            return str(value).upper()
        if (format_id := cell._style.numFmtId if cell.has_style else 0) in _ASIAN_DATES_OR_TIMES:
            return UnreadableCell(
                f"the cell {cell.coordinate} shows a date or a time, by the edition of Excel. Give it a custom format."
            )
        if format_id in {*_ASIAN_DATES, *_ASIAN_TIMES} and isinstance(value, int | float):
            value, format_ = from_excel(value, self.values.parent.epoch), _ASIAN_TIMES.get(format_id, "General")
        if format_ in ("General", "@") and isinstance(value, int | float):
            # Excel's 15 digits, as in its formula bar: how many of them the cell shows depends on the column's width.
            return str(value) if isinstance(value, int) else f"{value:.15G}"
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            if format_ in _REGIONAL_DATES or format_ == "General":
                tally.note("a date that Excel shows by the computer's region is read as year-month-day", place)
                format_ = _REGIONAL_DATES.get(format_, "yyyy-mm-dd")
            # xlfmt would take the dots of `dd.mm.yyyy` for decimal points.
            format_, value = _DOT_IN_DATE.sub(lambda found: found[1] or r"\.", format_), to_excel(value)
        return str(format_value(value, format_)).strip()  # formats pad with spaces to line numbers up
