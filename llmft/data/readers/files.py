"""A data file as bytes and as lines of text, whatever its compression and encoding."""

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

from llmft.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow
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
_SET_ENCODING = "Save the file as UTF-8, or name its encoding in dataset.encoding."
_CHUNK = 1 << 20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
"""Other code pages cannot be told from these in a short file, so they take `dataset.encoding`."""
_SAMPLE_BYTES, _SHORTEST_SAMPLE = 100_000, 12
# With `surrogateescape`, a byte that is not valid in the encoding is decoded as a character from U+DC80 to U+DCFF.
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}"  # Western text has an accent here and there, so a run of them is another script
    rb"|[\x81\x8d\x8f\x90\x9d]"  # not in the code page
    rb"|[\xc2\xc3\xd0\xd1][\x80-\xbf]|[\xe1-\xf0][\x80-\xbf]{2}"  # a character in UTF-8
)


class WrongEncoding(BadRow):
    """The fault lies with the whole file, so the row cannot be skipped."""


def suffix_of(name: str) -> str:
    return PurePosixPath(re.sub(r"\.(gz|gzip|bz2|xz|zst|zstd)$", "", name.lower())).suffix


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
        """chardet's choice, since charset_normalizer takes some valid UTF-8, such as `∑x²`, for Windows-1252."""
        if self.stated_encoding:
            return self.stated_encoding
        found = chardet.detect(self._sample(), include_encodings=_ENCODINGS, compat_names=False)
        return found["encoding"] or "cp1252"  # None is a line that is not UTF-8, and has control characters

    def _sample(self) -> bytes:
        """The first line that is not plain ASCII. It may lie far into the file, and damage further on is a bad row."""
        is_wide = b"\0" in self.head(4)  # UTF-16 pads ASCII with zeros
        with self.open() as file:
            while line := file.readline(_SAMPLE_BYTES):
                if is_wide or not line.isascii():
                    # A few more bytes complete the last character, in whichever of the encodings.
                    return line + file.read(max(4 - len(line) % 4, _SHORTEST_SAMPLE - len(line)))
        return b""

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
    def is_taken_for_western(self) -> bool:
        return not self.stated_encoding and self.encoding == "cp1252"

    def fault_in(self, text: str) -> BadRow | None:
        """The fault, if this part of the file was not decoded to what its author wrote."""
        if text.isascii():
            return None
        if self.is_taken_for_western and _NOT_WESTERN.search(text.encode("cp1252", "surrogateescape")):
            return WrongEncoding(
                f"this is not Windows-1252, and the file is not all UTF-8. {_SET_ENCODING} If it is UTF-8 with some "
                "damaged rows, set `encoding: utf-8` to find or skip those."
            )
        if found := _UNDECODED.search(text):
            return BadRow(f"the byte 0x{ord(found.group()) - 0xDC00:x} is not valid {self.encoding}. {_SET_ENCODING}")
        return None
