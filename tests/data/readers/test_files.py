"""Bytes to text. The ways of saving one clean file are in `test_formats.py`."""

import random
from pathlib import Path

import pytest

from llmft.data.readers.files import DataFile
from llmft.errors import DataError
from tests.data.support import learned, prepare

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_short_files_read_as_they_were_written(encoding):
    draw, words = random.Random(0), WESTERN + OTHERS
    for _ in range(100):
        lines = [" ".join(draw.choices(words, k=draw.randint(1, 5))) for _ in range(draw.randint(1, 4))]
        text = "\n".join([draw.choice(["text", "prompt,response"]), *lines, ""])
        assert text_of(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", ["plain\n" * 100_000, "x" * 99_999, "x" * 199_998], ids=range(3))
def test_the_first_accent_may_come_late_or_at_the_edge_of_the_sample(before, encoding):
    assert text_of(f"{before}été, the café is open\n".encode(encoding)) == f"{before}été, the café is open\n"


def test_utf_8_after_a_damaged_line_is_never_garbled():
    Path("a.txt").write_bytes("The café is shut.\n".encode("cp1252") + "The café is open.\n".encode())
    with pytest.raises(DataError, match=r"line 2: this is UTF-8.*encoding: utf-8"):
        prepare("a.txt", skip_bad_rows=True)
    assert learned("a.txt", encoding="utf-8", skip_bad_rows=True) == ["<s>⟦The café is open.</s>⟧"]


@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("cp1250", "Jak się masz?", "Dziękuję bardzo"),
        ("cp1251", "Как дела?", "Спасибо хорошо"),
        ("cp1252", "Où est la bibliothèque?", "Très près du marché"),
        ("cp1254", "Bugün ne içmek istersin?", "Teşekkür ederim şimdi değil"),
        ("cp1257", "Kaip sekasi šiandien?", "Ačiū labai gerai"),
        ("cp850", "Wie groß ist die Tür?", "Schön groß"),
        ("cp932", "お元気ですか", "はい、元気です"),
    ],
)
def test_a_code_page_gives_the_text_that_was_written(encoding, question, answer):
    Path("a.csv").write_bytes(f"prompt;response\n{question};{answer}\n".encode(encoding))
    assert learned("a.csv") == [f"<s>{question}⟦{answer}</s>⟧"]


def test_a_short_western_file_is_read_rightly_or_refused_with_both_readings():
    draw, refusals = random.Random(0), []
    for _ in range(200):
        lines = [" ".join(draw.choices(WESTERN, k=draw.randint(1, 5))) for _ in range(draw.randint(1, 4))]
        text = "\n".join(["prompt,response", *lines, ""])
        try:
            assert text_of(text.encode("cp1252")) == text
        except DataError as error:
            refusals.append(str(error))
    assert len(refusals) < 50
    assert all(" in cp1252, and " in refusal and "dataset.encoding" in refusal for refusal in refusals)


def test_a_few_polish_rows_among_english_ones_are_not_read_as_cp1252():
    english = "Where is my new card?,It was sent to your home address this morning.\n" * 300
    text = f"prompt,response\n{english}Jak się masz?,Dziękuję bardzo\n{english}"
    assert text_of(text.encode("cp1250")) == text


def test_a_single_letter_is_enough_where_cp1252_is_no_rival():
    text = "prompt,response\nWohin soll ich gehen?,Bitte geh sofort zurück in die Schule\n"
    assert text_of(text.encode("cp850")) == text


def test_bytes_that_are_no_text_are_not_read_as_a_code_page():
    with pytest.raises(DataError, match=r"a.csv is not text .* dataset.encoding"):
        text_of(b"text\n\xe9\x01\x02\x03\x04\xff\n")


def test_one_stray_sign_does_not_decide_the_code_page():
    Path("a.csv").write_bytes("prompt,response\nWhy do I need to verify £3 a top-up?,Yes\n".encode("cp1252"))
    with pytest.raises(DataError, match="'£3' in cp1252"):
        prepare("a.csv")
    assert "£3" in learned("a.csv", encoding="cp1252")[0]
