"""A data file as bytes and as lines of text, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any

from llmft.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow
from llmft.errors import DataError

FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".txt", ".text"), "text"),
}
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_CHUNK = 1 << 20
# With `surrogateescape`, a byte that is not valid UTF-8 is decoded as a character from U+DC80 to U+DCFF.
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[\x80-\udc7f\udd00-\U0010ffff]")
# Western text has an accent here and there. A run of them is another script, and five bytes are not in the code page.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")


def suffix_of(name: str) -> str:
    return PurePosixPath(re.sub(r"\.(gz|gzip|bz2|xz)$", "", name.lower())).suffix


@dataclass(frozen=True)
class DataFile:
    name: str
    """The path or address that the user gave, for messages."""
    local: str
    """Where the file is on this machine. A remote file has been downloaded to there."""
    format: str | None = None
    """If set, this is used in place of the format that the name's suffix implies."""

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with open(self.local, "rb") as file:
                start = file.peek(8)
                opener = next((opener for magic, opener in _COMPRESSIONS.items() if start.startswith(magic)), None)
                yield opener(file) if opener else file
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise DataError(f"{self.name}: the file is damaged or cut short ({error}). Copy it again.") from None
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error.strerror or error}.") from None

    def head(self, size: int = 4096) -> bytes:
        with self.open() as file:
            return file.read(size)

    @cached_property
    def encoding(self) -> str:
        """Windows-1252 only if nothing in the file is UTF-8: a damaged byte must not garble every other accent."""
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
                raise DataError(f"{self.name} is not valid {encoding} ({error}). Save it as UTF-8.") from None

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


def fault_in(text: str) -> BadRow | None:
    """The fault, if the text holds a byte that could not be decoded."""
    if not text.isascii() and (found := _UNDECODED.search(text)):
        return BadRow(f"the byte 0x{ord(found.group()) - 0xDC00:x} is not valid UTF-8. Save the file as UTF-8.")
    return None
