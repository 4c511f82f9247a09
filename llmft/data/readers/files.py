"""A data file as bytes and as lines of text, whatever its compression and encoding."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO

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
# With `surrogateescape`, a byte that is not valid UTF-8 is decoded as a character from U+DC80 to U+DCFF.
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[\x80-\udc7f\udd00-\U0010ffff]")
# Western text has an accent here and there. A run of them is another script, and five bytes are not in the code page.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")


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
        """Windows-1252 only if nothing in the file is UTF-8: a damaged byte must not garble every other accent.

        This is a rule, and not charset_normalizer's guess. Even limited to these encodings, that takes some valid UTF-8
        for Windows-1252, finds no encoding for some valid Windows-1252, and needs the whole file in memory.
        """
        if self.stated_encoding:
            return self.stated_encoding
        encoding = json.detect_encoding(self.head(4))
        if encoding != "utf-8":
            return encoding
        decoder, has_undecoded = codecs.getincrementaldecoder("utf-8")("surrogateescape"), False
        with self.open() as file:
            while chunk := file.read(_CHUNK):
                text = decoder.decode(chunk)
                if not text.isascii():
                    if _DECODED.search(text) or _NOT_WESTERN.search(text):
                        return "utf-8"
                    has_undecoded = True
        return "cp1252" if has_undecoded or decoder.getstate()[0] else "utf-8"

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

    def fault_in(self, text: str) -> BadRow | None:
        """The fault, if this part of the file holds a byte that could not be decoded."""
        if not text.isascii() and (found := _UNDECODED.search(text)):
            return BadRow(f"the byte 0x{ord(found.group()) - 0xDC00:x} is not valid {self.encoding}. {_SET_ENCODING}")
        return None
