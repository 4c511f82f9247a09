"""Bytes to text. The ways of saving one clean file are in `test_formats.py`."""

import random
from pathlib import Path

import pytest

from llmft.data.readers.files import DataFile
from llmft.errors import DataError
from tests.data.support import learned, prepare, told

WESTERN = [
    "café",
    "Müller",
    "Straße",
    "¿qué?",
    "€5",
    "“so”",
    "\N{EN DASH}",
    "£3",
    "½",
    "œuvre",
    "°C",
    "São",
    "the",
    "12",
]
OTHERS = ["日本語", "привет", "😀", "łódź", "∑x²", "→", "★☆", "─┼─", "مرحبا"]


def text_of(content):
    Path("a.csv").write_bytes(content)
    with DataFile("a.csv", "a.csv").text() as text:
        return text.read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_short_files_read_as_they_were_written(encoding):
    draw, words = random.Random(0), WESTERN if encoding == "cp1252" else WESTERN + OTHERS
    for _ in range(100):
        lines = [" ".join(draw.choices(words, k=draw.randint(1, 5))) for _ in range(draw.randint(1, 4))]
        text = "\n".join([draw.choice(["text", "prompt,response"]), *lines, ""])
        assert text_of(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", ["plain\n" * 100_000, "x" * 99_999, "x" * 199_998], ids=range(3))
def test_the_first_accent_may_come_late_or_at_the_edge_of_the_sample(before, encoding):
    assert text_of(f"{before}€ é\n".encode(encoding)) == f"{before}€ é\n"


def test_another_code_page_is_shown_by_a_word_and_read_by_its_name():
    Path("a.csv").write_bytes("prompt;response\nCo to?;Dziękuję\n".encode("cp1250"))
    assert told(prepare("a.csv"), "'Dziêkujê'", "encoding: cp1250")
    assert learned("a.csv", encoding="cp1250") == ["<s>Co to?⟦Dziękuję</s>⟧"]
    assert not told(prepare("a.csv", encoding="cp1250"), "Windows-1252")


def test_utf_8_after_a_damaged_line_is_never_garbled():
    Path("a.txt").write_bytes("The café is shut.\n".encode("cp1252") + "The café is open.\n".encode())
    with pytest.raises(DataError, match=r"line 2: this is not Windows-1252.*encoding: utf-8"):
        prepare("a.txt", skip_bad_rows=True)
    assert learned("a.txt", encoding="utf-8", skip_bad_rows=True) == ["<s>⟦The café is open.</s>⟧"]
