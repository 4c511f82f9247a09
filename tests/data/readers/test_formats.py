"""Files as people save them give the tokens of the clean file, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from llmft.data.readers import json_rows
from llmft.data.readers.files import DataFile
from llmft.data.readers.formats import read_rows
from llmft.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, ReadOptions
from llmft.data.tally import Tally
from llmft.errors import DataError
from tests.data.support import prepare, shown, told

PAIRS = [
    ("The café's code?", "007"),
    ('Say "hi", please', "Hi; there, ok"),
    ("Two\nlines", "NA"),
    ("When?", "2020-01-01"),
    ("In €?", "1.50"),
    ("Nothing", "null"),
]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
EXPECTED = [f"<s>{prompt}⟦{response}</s>⟧" for prompt, response in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(header=("prompt", "response"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *PAIRS])
    return text.getvalue()


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


WAYS_TO_SAVE = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", JSONL), ("a.json", ARRAY), ("a.csv", table())], ids=range(3))
def test_the_way_of_saving_changes_no_token(name, text, way):
    data = prepare(saved(name, WAYS_TO_SAVE[way](text)))
    assert shown(data.train) == EXPECTED
    assert told(data, "is not UTF-8") == (way == "windows-1252")


LAYOUTS = {
    "lines.json": JSONL,
    "array.jsonl": ARRAY,
    "one-line-array.json": json.dumps(ROWS),
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "json-in.txt": JSONL,
    "no-suffix": JSONL,
    "joined-with-boms.jsonl": "".join(f"\ufeff{line}\n" for line in JSONL.splitlines()),
    "UPPER.JSONL.GZ": gzip.compress(JSONL.encode()),
    "level-1.jsonl.bz2": bz2.compress(JSONL.encode(), 1),
    "two-frames.jsonl.zst": b"".join(pyarrow.compress(part.encode(), "zstd", True) for part in (JSONL[:9], JSONL[9:])),
    "unpacked-by-a-browser.jsonl.gz": JSONL,
    "packed.jsonl.xz": lzma.compress(JSONL.encode()),
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Support questions, March\n\n" + table(),
    "padded-title.csv": "Export;\n;\n" + table(delimiter=";") + ";\n",
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "header-case.csv": table((" Prompt ", "RESPONSE")),
    "header-again.csv": table() + "prompt,response\n",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_changes_no_token(name):
    assert shown(prepare(saved(name, LAYOUTS[name])).train) == EXPECTED


def test_a_title_that_is_left_out_is_told():
    assert told(prepare(saved("a.csv", "My title\n" + table())), "above the header", "a.csv, line 1")


def test_an_array_is_read_across_the_edges_of_its_buffer(monkeypatch):
    for size in (3, 7, 16):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        assert shown(prepare(saved(f"{size}.json", ARRAY)).train) == EXPECTED


def test_spaces_after_commas_are_layout_only_if_the_header_has_them_too():
    assert shown(prepare(saved("a.csv", 'prompt, response\na, b\nc, "d, e"\n')).train) == [
        "<s>a⟦b</s>⟧",
        "<s>c⟦d, e</s>⟧",
    ]
    assert shown(prepare(saved("b.csv", "prompt,response\na, b\n")).train) == ["<s>a⟦ b</s>⟧"]


def test_a_tsv_without_quoting_keeps_its_quotes():
    data = prepare(saved("a.tsv", 'prompt\tresponse\n"Hi" he said\tok\n"open\tfine\n'))
    assert shown(data.train) == ['<s>"Hi" he said⟦ok</s>⟧', '<s>"open⟦fine</s>⟧']


def test_a_cell_that_says_text_is_not_taken_for_the_header():
    with pytest.raises(DataError, match="The columns are: question, kind"):
        prepare(saved("a.csv", "question,kind\nOne?,image\nTwo?,text\nThree?,text\n"))


@pytest.mark.parametrize("layout", ["lines", "array"])
def test_json_values_are_trained_as_they_were_written(layout):
    values = ["1.50", "1e3", "1e-07", "7", "-0", "true", "12345678901234567890123", '"007"']
    rows = [f'{{"prompt": "p", "response": {value}, "extra": [{value}, NaN]}}\n' for value in values]
    text = "".join(rows) if layout == "lines" else f"[{','.join(rows)}]"
    assert shown(prepare(saved("a.jsonl", text)).train) == [f"<s>p⟦{value.strip(chr(34))}</s>⟧" for value in values]


def test_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet")
    assert shown(prepare("a.parquet").train) == EXPECTED


def test_plain_text_is_an_example_a_line():
    data = prepare(saved("a.txt", "One line.\r\n\r\nAnother\u2028one.\r\n"))
    assert shown(data.train) == ["<s>⟦One line.</s>⟧", "<s>⟦Another\u2028one.</s>⟧"]


GOOD = '{"prompt": "é", "response": "b"}\n'
DEEP = '{"prompt": "a", "response": "b", "x": ' + "[" * 100 + "]" * 100 + "}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + "\n{'prompt': 1}\n" + GOOD, "line 3: not valid JSON at column 2"),
        ("a.jsonl", '{"prompt": "a",\n' + GOOD + GOOD, "line 1: not valid JSON"),
        ("a.jsonl", GOOD + "[1]\n" + GOOD, "line 2: the row is a list"),
        ("a.jsonl", GOOD + '{"prompt": "a"}\n' + GOOD, "line 2: the row lacks 'response'"),
        ("a.jsonl", GOOD + '{"prompt": "a", "response": ["b"]}\n' + GOOD, "line 2: 'response' is a list"),
        ("a.jsonl", GOOD + '{"prompt": "a", "response": "\\ud83d"}\n' + GOOD, "line 2: .* half of a character"),
        ("a.jsonl", GOOD + '{"prompt": "a", "prompt": "b"}\n' + GOOD, "line 2: the key 'prompt' appears twice"),
        ("a.jsonl", GOOD.encode() + GOOD.encode("cp1252") + GOOD.encode(), "line 2: the byte 0xe9 is not valid"),
        ("a.jsonl", GOOD + DEEP + "\n" + GOOD, "line 2: .* deeper than the limit of 64"),
        ("a.json", f"[\n{GOOD},{DEEP},\n{GOOD}]", r"line 3 \(item 2\): .* deeper"),
        ("a.json", f'[\n{GOOD},{{"text": "a", "text": "b"}},\n{GOOD}]', r"line 3 \(item 2\): .* twice"),
        ("a.json", f'[\n{GOOD},{{"prompt": "a", "response": "\\ud83d"}},\n{GOOD}]', r"line 3 \(item 2\): .* half of"),
        ("a.csv", 'prompt,response\n"a\nb",c\nd,e,f\ng,h\n', "line 4: the header has 2 cells and this row has 3"),
        ("a.csv", 'prompt,response\na,b\n"c"d,e\nf,g\n', "line 3: a quote is not closed, or not doubled"),
    ],
    ids=range(14),
)
def test_a_bad_row_is_named_or_skipped_and_counted(name, content, message):
    with pytest.raises(DataError, match=f"{name}, {message}.*skip_bad_rows"):
        prepare(saved(name, content))
    data = prepare(name, skip_bad_rows=True)
    assert (len(data.train), data.train.counts.skipped) == (2, 1)
    assert told(data, f"skipped {name}, line")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", ARRAY[:-60], "not valid JSON"),
        ("a.json", ARRAY[:-1], "ends before its closing"),
        ("a.json", ARRAY.replace("},", "}", 1), "line 6: .* a comma is missing"),
        ("a.csv", 'prompt,response\na,b\n"c,d\ne,f\n', "line 3: a quote is not closed"),
        ("a.csv", "prompt,response,response\na,b,c\n", "two columns are named 'response'"),
        ("a.csv", "prompt,response\nЛюди,дичь\n".encode("cp1251"), "in doubt.* Save the file as UTF-8"),
        ("a.csv", "prompt,response\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "damaged or cut short"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "not valid utf-16"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04\x00", "save the sheet as CSV"),
        ("a.parquet", b"PAR1\x00\x00 cut short", "not a readable Parquet file"),
        ("a.dat", "prompt,response\n", "does not say what format"),
    ],
    ids=range(14),
)
def test_a_broken_file_is_refused_even_when_rows_may_be_skipped(name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        prepare(saved(name, content), skip_bad_rows=True)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [("a.jsonl", '{"text": "', '"}'), ("a.json", '[{"text": "', '"}]'), ("a.csv", "text\n", ""), ("a.txt", "", "")],
)
def test_a_huge_row_is_refused_before_it_is_tokenised(name, start, end):
    saved(name, start + "word " * (MAX_ROW_CHARACTERS // 4) + end)
    with pytest.raises(DataError, match="longer than the limit of 8,000,000 characters"):
        prepare(name)
    with suppress(DataError):  # An array is refused whole, and in other formats the row is bad.
        contents = [row.content for row in read_rows(DataFile(name, name), ReadOptions(), Tally())]
        assert [type(content) for content in contents] == [BadRow]


@pytest.mark.parametrize(("start", "end"), [("[", "]"), ('{"data": [', "]}")], ids=["array", "wrapped"])
def test_an_array_is_never_held_whole(start, end):
    saved("a.json", start + ",".join([json.dumps({"text": "x" * 10_000})] * 2000) + end)
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_rows(DataFile("a.json", "a.json"), ReadOptions(encoding="utf-8"), Tally()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 2000
    assert peak < Path("a.json").stat().st_size / 4


@pytest.mark.parametrize("text", ['{"text": ' + "[" * 200_000, "[\n" + "[" * 200_000], ids=["lines", "array"])
def test_endless_nesting_is_refused(text):
    with pytest.raises(DataError, match="nested deeper"):
        prepare(saved("a.json", text))


def test_a_large_file_with_one_fault_is_not_called_a_long_row():
    count = MAX_ROW_CHARACTERS // 100_000 + 5
    saved("a.json", json.dumps({"version": 1, "data": [{"text": "a", "padding": "x" * 100_000}] * count}))
    assert len(prepare("a.json", columns={"text": "text"}).train) == count
    saved("a.csv", 'prompt,response\na,b\n"c,d\n' + f"e,{'x' * 100_000}\n" * count)
    with pytest.raises(DataError, match="line 3: a quote is not closed"):
        prepare("a.csv")


def test_a_delimiter_that_cannot_be_told_from_the_file():
    assert shown(prepare(saved("a.csv", table(delimiter="~")), delimiter="~").train) == EXPECTED
    assert told(prepare(saved("a.jsonl", JSONL), delimiter="~"), "delimiter has no effect on json files")
