"""A data file as bytes and as lines of text, whatever its compression and encoding."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO

import chardet
from xopen import xopen

from llmft.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, excerpt
from llmft.errors import DataError

FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
}
SUFFIXES = ".jsonl, .json, .csv, .tsv, .xlsx, .parquet, .arrow, .txt or .md"
EVALUATION_WORDS = "test|val|valid|validation|eval|evaluation|dev|holdout|heldout"
"""A file or a sheet with one of these in its name is likely not meant for training."""
_SET_ENCODING = "Save the file as UTF-8, or name its encoding in dataset.encoding."
_CHUNK = 1 << 20
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp850", "cp866", "cp874", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp1258", "iso8859-1", "iso8859-2", "iso8859-3", "iso8859-9", "iso8859-10", "koi8-r", "mac-roman"),
    *("cp932", "cp949", "gb18030", "big5hkscs", "euc_jis_2004"),
)
"""Those that programs still save in. Given the rarer ones too, chardet takes many short files for them."""
_LEAST_CONFIDENCE = 0.035
_SAMPLE_BYTES = 100_000
# With `surrogateescape`, a byte that is not valid in the encoding is decoded as a character from U+DC80 to U+DCFF.
_UNDECODED = re.compile("[\udc80-\udcff]")


class WrongEncoding(BadRow):
    """The fault lies with the whole file, so the row cannot be skipped."""


def suffix_of(name: str) -> str:
    return PurePosixPath(re.sub(r"\.(gz|gzip|bz2|xz|zst|zstd)$", "", name.lower())).suffix


def has_word(name: str, words: str) -> bool:
    return re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()) is not None


def _is_utf_8(line: bytes) -> bool:
    """A sample may end within a character, but must have a whole one that is not ASCII."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(line).isascii()
    except UnicodeDecodeError:
        return False


@dataclass(frozen=True)
class DataFile:
    name: str
    """The path or address that the user gave, for messages."""
    local: str
    """Where the file is on this machine. A remote file has been downloaded to there."""
    format: str | None = None
    """If set, this is used in place of the format that the name's suffix implies."""
    stated_encoding: str | None = None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            # Given a descriptor, xopen goes by the content. A name can lie: browsers unpack a .gz and keep the name.
            with open(os.open(self.local, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
                yield file
        except Exception as error:
            if getattr(error, "strerror", None):
                raise DataError(f"{self.name} cannot be read: {getattr(error, 'strerror', '')}.") from None
            # Each decompressor has an error class of its own, and which one xopen uses depends on the platform.
            if isinstance(error, EOFError | OSError) or re.search("zlib|isal|lzma|zstd", type(error).__module__):
                raise DataError(f"{self.name}: the file is damaged or cut short ({error}). Copy it again.") from None
            raise

    def head(self, size: int = 4096) -> bytes:
        with self.open() as file:
            return file.read(size)

    @cached_property
    def encoding(self) -> str:
        """chardet's choice. Raises `DataError` if there is too little to go by."""
        if self.stated_encoding:
            return self.stated_encoding
        sample = self._sample()
        found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False, prefer_superset=True)
        encoding = found["encoding"] or "cp1252"  # None is a line that is not UTF-8, and has control characters
        # chardet knows a code page by the letters of its language, and English has none but a stray accent or sign.
        is_stray = found["language"] == "en" or sum(byte > 127 for byte in sample) < 2
        is_a_guess = is_stray or found["confidence"] < _LEAST_CONFIDENCE
        for word in sample.split() if is_a_guess and not encoding.startswith("utf") else ():
            if (own := word.decode(encoding, "replace")) == (usual := word.decode("cp1252", "replace")):
                continue
            raise DataError(
                f"{self.name} is not UTF-8, and its encoding is in doubt: it has {excerpt(usual)} in cp1252, and "
                f"{excerpt(own)} in {encoding}. {_SET_ENCODING}"
            )
        return encoding

    def _sample(self) -> bytes:
        """The lines that are not plain ASCII, which may lie far into the file.

        One line of UTF-8 settles it, so that damage further on is only a bad row.
        """
        if b"\0" in self.head(4):  # UTF-16 pads ASCII with zeros
            return self.head(_SAMPLE_BYTES)
        sample = b""
        with self.open() as file:
            while len(sample) < _SAMPLE_BYTES and (line := file.readline(_SAMPLE_BYTES)):
                if not line.isascii():
                    line += b"" if line.endswith(b"\n") else file.read(4)  # which completes its last character
                    if not sample and _is_utf_8(line):
                        return line
                    sample += line
        return sample

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Every kind of line end reads as `\\n`. A byte that is not text is left for `fault_in` to find."""
        encoding = self.encoding
        with self.open() as file:
            try:
                yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
            except UnicodeError as error:
                raise DataError(f"{self.name} is not valid {encoding} ({error}). {_SET_ENCODING}") from None

    def lines(self) -> Iterator[str | BadRow]:
        """Yields each line. A line past the size limit yields a `BadRow`, and is never held in memory whole."""
        with self.text() as text:
            while line := text.readline(MAX_ROW_CHARACTERS + 1):
                if len(line) <= MAX_ROW_CHARACTERS:
                    yield line.removeprefix("\ufeff")  # files that were joined keep each one's BOM
                    continue
                yield BadRow(TOO_LARGE)
                while line and not line.endswith("\n"):
                    line = text.readline(_CHUNK)

    @property
    def is_taken_for_a_code_page(self) -> bool:
        return not self.stated_encoding and not self.encoding.startswith(("utf", "ascii"))

    def fault_in(self, text: str) -> BadRow | None:
        """The fault, if this part of the file was not decoded to what its author wrote."""
        if text.isascii():
            return None
        if self.is_taken_for_a_code_page and _is_utf_8(text.encode(self.encoding, "surrogateescape")):
            return WrongEncoding(
                f"this is UTF-8, and other lines of the file are not. {_SET_ENCODING} If it is UTF-8 with some "
                "damaged rows, set `encoding: utf-8` to find or skip those."
            )
        if found := _UNDECODED.search(text):
            return BadRow(f"the byte 0x{ord(found.group()) - 0xDC00:x} is not valid {self.encoding}. {_SET_ENCODING}")
        return None
