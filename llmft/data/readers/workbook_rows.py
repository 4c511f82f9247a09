"""Reads rows from an Excel workbook. Each cell is the text that the user sees: 7 in the format `000` is `007`."""

import datetime
import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from llmft.data.readers.files import EVALUATION_WORDS, DataFile, has_word
from llmft.data.readers.number_formats import Moment, UnknownFormat, format_moment, format_number, general
from llmft.data.readers.rows import MAX_COLUMNS, BadRow, HeaderTest, Row, UnreadableCell
from llmft.data.readers.table_rows import HEADER_SEARCH, Record, rows_under, score_headers
from llmft.data.rows.column_advice import plain
from llmft.data.tally import Tally
from llmft.errors import DataError

# These are openpyxl's names for the two formats that Excel shows by the settings of the user's computer.
_REGIONAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}
# These are the ids of the built-in formats of East Asian and Thai editions, all of which openpyxl calls General.
_ASIAN_TIMES = {32: "h:mm", 33: "h:mm:ss", 75: "h:mm", 76: "h:mm:ss", 78: "mm:ss", 79: "[h]:mm:ss", 80: "mm:ss.0"}
_ASIAN_DATES = {*range(27, 32), 36, 50, 51, 54, 57, 58, *range(71, 75), 77, 81}
_ASIAN_DATES_OR_TIMES = {34, 35, 52, 53, 55, 56}
"""Whether one of these shows a date or a time depends on the edition of Excel."""
_MISSPELLED_BY_OPENPYXL = {44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)', 47: "mm:ss.0"}
"""In openpyxl's table of built-in formats, the first lacks its semicolons and the second its colon."""
_RANGES = re.compile(rb"""<(?:\w+:)?(?:mergeCell|hyperlink)\s[^<>]*?\bref=["']([$\w]+:[$\w]+)""")
_EXCEL_ROWS = 2**20
_MAX_MERGED_CELLS = 200_000
_MAX_CELLS = 20_000_000
_MAX_XML_BYTES = 256 * 2**20


def read_workbook(file: DataFile, is_header: HeaderTest | None, tally: Tally) -> Iterator[Row]:
    """Yields the rows of the sheets that hold the data, and tells the user which sheets are left out."""
    headers = {sheet: header for sheet in _sheets(file) if (header := sheet.header(is_header))}
    data_sheets = _data_sheets(headers, is_header)
    if not data_sheets:
        return
    if others := [repr(sheet.title) for sheet in headers if sheet not in data_sheets]:
        tally.tell(f"{file.name}: these sheets are not read: {', '.join(others)}")
    for sheet in data_sheets:
        for row in rows_under(headers[sheet], sheet.records(tally), sheet.where, tally):
            # Only a column that is used makes its row bad, but a preprocessing_fn may use any of them.
            yield row if is_header else _bad_if_any_cell_is_unreadable(row)


def _data_sheets(headers: dict["_Sheet", Record], is_header: HeaderTest | None) -> list["_Sheet"]:
    """Chooses the first visible sheet that has usable columns, or else the first that has any cells.

    Further sheets with the same header continue its rows, unless they are named as a split for evaluation.
    """
    visible = [sheet for sheet in headers if sheet.is_visible]
    if not visible:
        return []
    chosen = next((sheet for sheet in visible if is_header and is_header(headers[sheet].cells)), visible[0])
    names = {sheet: sorted(map(plain, header.cells)) for sheet, header in headers.items()}
    alike = [sheet for sheet in visible if names[sheet] == names[chosen]]
    return [sheet for sheet in alike if not has_word(sheet.title, EVALUATION_WORDS)] or alike


def _bad_if_any_cell_is_unreadable(row: Row) -> Row:
    if isinstance(row.content, dict):
        for cell in row.content.values():
            if isinstance(cell, UnreadableCell):
                return Row(row.place, BadRow(cell))
    return row


def _sheets(file: DataFile) -> list["_Sheet"]:
    """Loads the sheets, twice if they have formulas.

    openpyxl gives either the formulas or their results, and it takes both to tell a missing result from a blank cell.
    """
    workbook = _load(file, data_only=False)
    filled = {}
    has_formulas = False
    for sheet in workbook.worksheets:
        cells = sheet._cells.values()  # `iter_rows` would make every cell up to the last styled one, maybe billions.
        filled[sheet.title] = [(cell.row, cell.column) for cell in cells if cell.value is not None]
        has_formulas = has_formulas or any(cell.data_type == "f" for cell in cells)
    if has_formulas:
        workbook = _load(file, data_only=True)
    return [_Sheet(file, sheet, filled[sheet.title]) for sheet in workbook.worksheets]


def _load(file: DataFile, data_only: bool) -> Any:
    """Loads the whole workbook, because openpyxl's streaming mode does not know which cells are merged."""
    import openpyxl

    with file.open() as source:
        content = io.BytesIO(source.read())
    try:
        _require_within_limits(file, content)
        with warnings.catch_warnings(action="ignore"):  # They are about styles and drawings that it would not save.
            return openpyxl.load_workbook(content, data_only=data_only, keep_links=False)
    except DataError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        raise DataError(
            f"{file.name} is not a readable Excel workbook ({error}). Save it again as .xlsx, or save the sheet as CSV."
        ) from None


def _require_within_limits(file: DataFile, content: io.BytesIO) -> None:
    """Refuses a workbook that would fill the memory.

    A small file can stand for billions of cells, since openpyxl makes each cell of a merged or linked range.
    """
    from openpyxl.utils import range_boundaries

    with zipfile.ZipFile(content) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > _MAX_XML_BYTES:
            raise DataError(
                f"{file.name} unpacks to over {_MAX_XML_BYTES >> 20} MiB, which is the limit. Save the sheet as CSV."
            )
        cells = 0
        for cell_range in (found.decode() for part in parts for found in _RANGES.findall(archive.read(part))):
            left, top, right, bottom = range_boundaries(cell_range)
            cells += ((right or MAX_COLUMNS) - (left or 1) + 1) * ((bottom or _EXCEL_ROWS) - (top or 1) + 1)
            if cells > _MAX_MERGED_CELLS:
                raise DataError(
                    f"{file.name} has over {_MAX_MERGED_CELLS:,} merged or linked cells, which is the limit, as in "
                    f"{cell_range}. Unmerge them, or save the sheet as CSV."
                )


class _Sheet:
    """Presents a worksheet as the records of a table."""

    def __init__(self, file: DataFile, worksheet: Any, filled: list[tuple[int, int]]) -> None:
        """`filled` lists the row and column of each cell that has a value or a formula."""
        self._worksheet = worksheet
        self._filled = filled
        self.title: str = worksheet.title
        self.is_visible: bool = worksheet.sheet_state == "visible"
        has_others = len(worksheet.parent.worksheets) > 1
        self.where = f"{file.name}, sheet '{self.title}', row" if has_others else f"{file.name}, row"
        if len({row for row, _ in filled}) * len({column for _, column in filled}) > _MAX_CELLS:
            raise DataError(
                f"{file.name}: the rows and columns that '{self.title}' uses span over {_MAX_CELLS:,} cells, "
                "which is the limit. Remove the columns that you do not need."
            )

    def header(self, is_header: HeaderTest | None) -> Record | None:
        """Returns the record that most likely names the columns, or None if the sheet is blank."""
        sample = list(islice(self.records(Tally()), HEADER_SEARCH))
        if not sample:
            return None
        _, header = max(score_headers(sample, is_header), key=lambda scored: scored[0])
        return replace(header, cells=[name or f"column {number}" for number, name in enumerate(header.cells, 1)])

    def records(self, tally: Tally) -> Iterator[Record]:
        """Yields the text of each row, and leaves out blank rows and blank columns."""
        dimensions = self._worksheet.row_dimensions
        for number, cells in sorted(self._filled_cells.items()):
            place = f"{self.where} {number}"
            texts = {column: _cell_text(cell, place, tally) for column, cell in cells.items()}
            if any(text.strip() for text in texts.values()):
                if number in dimensions and dimensions[number].hidden:
                    tally.note("a hidden or filtered row is read too", place)
                yield Record(number, [texts.get(column, "") for column in self._columns])

    @cached_property
    def _filled_cells(self) -> dict[int, dict[int, Any]]:
        """Holds the cells by row and column. A cell that is merged with those below it stands in each of their rows."""
        filled: dict[int, dict[int, Any]] = defaultdict(dict)
        for row, column in self._filled:
            filled[row][column] = self._worksheet.cell(row, column)
        for merged in self._worksheet.merged_cells.ranges:
            cell = filled.get(merged.min_row, {}).get(merged.min_col)
            for row in range(merged.min_row, merged.max_row + 1):
                if cell is not None and row in filled:
                    filled[row][merged.min_col] = cell
        return filled

    @cached_property
    def _columns(self) -> list[int]:
        return sorted({column for cells in self._filled_cells.values() for column in cells})


def _cell_text(cell: Any, place: str, tally: Tally) -> str:
    """Returns the text that Excel shows in a cell, or an `UnreadableCell` that says why that is not known."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None and cell.data_type == "str":  # This is a formula whose result is "".
        return ""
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
    try:
        return _formatted_value(cell, place, tally)
    except UnknownFormat:
        return UnreadableCell(
            f"llmft cannot tell what the cell {cell.coordinate} shows in its number format, '{cell.number_format}'. "
            "Give it a plainer format, or save the sheet as CSV."
        )


def _formatted_value(cell: Any, place: str, tally: Tally) -> str:
    """Applies a cell's number format to its number, date or time."""
    from openpyxl.utils.datetime import from_excel

    value = cell.value
    epoch = cell.parent.parent.epoch
    format_id = cell._style.numFmtId if cell.has_style else 0
    code = _MISSPELLED_BY_OPENPYXL.get(format_id, cell.number_format)
    if format_id in _ASIAN_DATES_OR_TIMES:
        return UnreadableCell(
            f"the cell {cell.coordinate} shows a date or a time, by the edition of Excel. Give it a custom format."
        )
    if (format_id in _ASIAN_DATES or format_id in _ASIAN_TIMES) and not isinstance(value, Moment):
        code = _ASIAN_TIMES.get(format_id, "General")
        value = from_excel(value, epoch, timedelta=code.startswith("[h]"))
    if not isinstance(value, Moment):
        return general(value) if code in ("General", "@") else format_number(value, code)
    if isinstance(value, datetime.datetime) and value < epoch:
        raise UnknownFormat  # The cell holds a negative number, which openpyxl would turn from -6:00 into 18:00.
    if code in _REGIONAL_DATES or code == "General":
        tally.note("a date that Excel shows by the computer's region is read as year-month-day", place)
        code = _REGIONAL_DATES.get(code, "yyyy-mm-dd")
    return format_moment(value, code)
