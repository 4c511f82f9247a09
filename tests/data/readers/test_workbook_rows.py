import datetime
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from openpyxl.styles.numbers import BUILTIN_FORMATS

from llmft.errors import DataError
from tests.data.support import learned, prepare, targets, told

SHOWN = [
    (7, "General", "7"),
    (0.1 + 0.2, "General", "0.3"),
    ("007", "@", "007"),
    (7, "000", "007"),
    (1.5, "0.00", "1.50"),
    (2.675, "0.00", "2.68"),
    (0.075, "0.0%", "7.5%"),
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (1234.5, "#,##0.00 [$€-407]", "1,234.50 €"),
    (-1234, "#,##0_);(#,##0)", "(1,234)"),
    (5551234567, "(000) 000-0000", "(555) 123-4567"),
    (True, "General", "TRUE"),
    (datetime.date(2024, 3, 1), "dd/mm/yyyy", "01/03/2024"),
    (datetime.date(2024, 3, 1), "dd.mm.yyyy", "01.03.2024"),
    (datetime.date(2024, 3, 1), "d mmmm yyyy", "1 March 2024"),
    (datetime.date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
    (datetime.time(14, 5), "h:mm AM/PM", "2:05 PM"),
    (datetime.timedelta(hours=30), "[h]:mm:ss", "30:00:00"),
    (datetime.time(14, 5, 45), "h:mm", "14:05"),
    (1234.5, BUILTIN_FORMATS[44], "$1,234.50"),
    (datetime.time(0, 1, 2, 300_000), BUILTIN_FORMATS[47], "01:02.3"),
    ("two_x000D_\nlines", "General", "two\nlines"),
]


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_cells_are_read_as_the_user_sees_them():
    book = workbook(["prompt", "response"], *(["q", value] for value, _, _ in SHOWN))
    for row, (_, format_, _) in enumerate(SHOWN, 2):
        book.active.cell(row, 2).number_format = format_
    book.save("a.xlsx")
    assert [targets(text)[0] for text in learned("a.xlsx")] == [f"{text}</s>" for _, _, text in SHOWN]


@pytest.mark.parametrize(("value", "code"), [(1.5, "# ?/?"), (-0.25, "h:mm")])
def test_a_format_that_is_not_understood_is_refused_only_where_its_column_is_used(value, code):
    book = workbook(["prompt", "response", "amount"], ["a", "b", value])
    book.active["C2"].number_format = code
    book.save("a.xlsx")
    assert learned("a.xlsx") == ["<s>a⟦b</s>⟧"]
    with pytest.raises(DataError, match=rf"a.xlsx, row 2: .* C2 .* '{re.escape(code)}'.* save the sheet as CSV"):
        prepare("a.xlsx", columns={"response": "amount"})


def test_the_table_is_found_among_sheets_titles_and_gaps():
    book = workbook(["Read me first"])
    sheet = book.create_sheet("Rows")
    for row in (
        ["Questions"],
        [],
        [None, "Prompt", "Response"],
        [None, "a", "same"],
        [None, "b"],
        [],
        [None, "c", "d"],
    ):
        sheet.append(row)
    sheet.merge_cells("C4:C5")
    sheet["XFD1048576"].number_format = "0.00"
    Path("d").mkdir()
    book.save("d/data.xlsx")
    Path("d/README.txt").write_text("About the data")
    assert learned("d") == ["<s>a⟦same</s>⟧", "<s>b⟦same</s>⟧", "<s>c⟦d</s>⟧"]
    data = prepare("d")
    assert data.train.place(2) == "d/data.xlsx, sheet 'Rows', row 7"
    assert told(data, "these sheets are not read: 'Sheet'")


def test_a_formula_gives_its_saved_result_and_without_one_a_bad_row():
    workbook(["prompt", "response", "unused"], ["a", "=1+1", "#N/A"]).save("a.xlsx")
    with pytest.raises(DataError, match="row 2: the formula in B2 has no saved result"):
        prepare("a.xlsx")
    with zipfile.ZipFile("a.xlsx") as unsaved, zipfile.ZipFile("b.xlsx", "w") as saved:
        for name in unsaved.namelist():
            saved.writestr(name, unsaved.read(name).replace(b"<v />", b"<v>2</v>").replace(b"<v></v>", b"<v>2</v>"))
    assert learned("b.xlsx") == ["<s>a⟦2</s>⟧"]
    with pytest.raises(DataError, match="C2 shows the error #N/A"):
        prepare("b.xlsx", columns={"response": "unused"})


def test_sheets_with_one_header_are_all_read_apart_from_a_test_split():
    book = workbook(["prompt", "response"], ["a", "A"])
    for title, row in {"February": ["B", "b"], "test": ["C", "c"]}.items():
        sheet = book.create_sheet(title)
        sheet.append(["Response", "Prompt"])
        sheet.append(row)
    book.save("a.xlsx")
    assert learned("a.xlsx") == ["<s>a⟦A</s>⟧", "<s>b⟦B</s>⟧"]


@pytest.mark.parametrize(
    ("format_id", "value", "text"), [(31, 45356, "2024-03-05"), (32, 0.5625, "13:30"), (55, 1, None)]
)
def test_an_east_asian_built_in_format_is_never_a_serial_number(format_id, value, text):
    book = workbook(["prompt", "response"], ["When?", value])
    cell = book.active["B2"]
    cell.number_format = "0.00"
    cell._style.numFmtId = format_id
    book.save("a.xlsx")
    if text:
        assert learned("a.xlsx") == [f"<s>When?⟦{text}</s>⟧"]
    else:
        with pytest.raises(DataError, match="B2 shows a date or a time"):
            prepare("a.xlsx")
