from pathlib import Path

import pytest

from llmft.errors import DataError
from tests.data.support import learned, prepare, targets, told

TEXT = "# Title\r\n\r\nOne\r\ntwo.\r\n \r\n\r\nThree.\r\n"


def rows_of(path, **dataset):
    return [targets(text)[0].removesuffix("</s>") for text in learned(path, **dataset)]


@pytest.mark.parametrize(
    ("name", "sample_by", "expected"),
    [
        ("a.txt", None, ["# Title", "One", "two.", "Three."]),
        ("a.md", "line", ["# Title", "One", "two.", "Three."]),
        ("a.txt", "paragraph", ["# Title", "One\ntwo.", "Three."]),
        ("a.txt", "document", [TEXT.replace("\r", "")]),
        ("a.md", None, [TEXT.replace("\r", "")]),
    ],
)
def test_what_one_row_is(name, sample_by, expected):
    Path(name).write_bytes(TEXT.encode("utf-8-sig"))
    assert rows_of(name, sample_by=sample_by) == expected


def test_a_folder_of_documents():
    Path("d").mkdir()
    for name in ("README.md", "a.md", "b.txt"):
        Path("d", name).write_text(f"{name}\nmore")
    assert rows_of("d", sample_by="document") == ["README.md\nmore", "a.md\nmore", "b.txt\nmore"]
    assert told(prepare("d"), "not read as data: d/README.md, d/a.md")
    Path("d/b.txt").unlink()
    assert rows_of("d") == ["README.md\nmore", "a.md\nmore"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_sheet_that_was_saved_as_text(encoding):
    Path("a.txt").write_text("question\tanswer\r\nA fruit?\tPlum.\r\n", encoding, newline="")
    with pytest.raises(DataError, match=r"looks like a table.*delimiter: tab"):
        prepare("a.txt")
    assert len(learned("a.txt", sample_by="line")) == 2
    assert learned("a.txt", columns={"prompt": "question", "response": "answer"}) == ["<s>A fruit?⟦Plum.</s>⟧"]
    Path("a.txt").write_text("prompt\tresponse\nA fruit?\tPlum.\n", encoding)
    assert learned("a.txt", delimiter="tab") == ["<s>A fruit?⟦Plum.</s>⟧"]
