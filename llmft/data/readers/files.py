"""Opens a data file as bytes or as lines of text, whatever its compression and encoding."""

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
"""These are the encodings that programs still save in.

If chardet may choose rarer ones too, it often takes a short Western file for one of those.
"""
_MIN_CONFIDENCE = 0.035
"""Below this, chardet's choice is a guess. A line or two of real text usually scores over 0.1."""
_CLOSE_RIVAL = 0.9
"""An encoding is a close rival of chardet's choice if it has at least this share of its confidence."""
_SAMPLE_BYTES = 100_000
# With `surrogateescape`, a byte that is not valid in the encoding is decoded as a character from U+DC80 to U+DCFF.
_UNDECODED = re.compile("[\udc80-\udcff]")


class WrongEncoding(BadRow):
    """A row shows that the whole file is read in the wrong encoding, so skipping the row would not help."""


def suffix_of(name: str) -> str:
    """Returns the suffix that names the format, which is `.csv` for `Train.CSV.gz`."""
    return PurePosixPath(re.sub(r"\.(gz|gzip|bz2|xz|zst|zstd)$", "", name.lower())).suffix


def has_word(name: str, words: str) -> bool:
    """Tells whether a name holds one of `words`, as in `test|dev`, with no other letter on either side."""
    return re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()) is not None


def _is_utf_8(line: bytes) -> bool:
    """Tells whether the bytes are UTF-8 with more than ASCII in it. They may end in the middle of a character."""
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(line).isascii()
    except UnicodeDecodeError:
        return False


def _is_doubtful(ranking: list[chardet.DetectionDict]) -> bool:
    """Tells whether chardet's first choice is a guess, or is barely ahead of cp1252.

    chardet knows a code page by the letters of its language, so a stray sign in English text fits many of them alike.
    """
    confidence = ranking[0]["confidence"]
    rivals = [result["encoding"] for result in ranking if result["confidence"] >= _CLOSE_RIVAL * confidence]
    return confidence < _MIN_CONFIDENCE or "cp1252" in rivals


@dataclass(frozen=True)
class DataFile:
    """One file of a data set, which can be read any number of times."""

    name: str
    """The path or address that the user gave, for messages."""
    local: str
    """Where the file is on this machine. A remote file has been downloaded to there."""
    format: str | None = None
    """If set, this is used in place of the format that the name's suffix implies."""
    stated_encoding: str | None = None
    """The recipe's `encoding`, if it has one."""

    @property
    def folder(self) -> str:
        return os.path.dirname(self.name if "://" in self.name else os.path.abspath(self.local))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file's bytes, and unpacks them if they are compressed."""
        try:
            # Given a descriptor, xopen goes by the content. A name can lie: browsers unpack a .gz and keep the name.
            with open(os.open(self.local, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
                yield file
        except Exception as error:
            if isinstance(error, OSError) and error.strerror:
                raise DataError(f"{self.name} cannot be read: {error.strerror}.") from None
            # Each decompressor has an error class of its own, and which one xopen uses depends on the platform.
            if isinstance(error, EOFError | OSError) or re.search("zlib|isal|lzma|zstd", type(error).__module__):
                raise DataError(f"{self.name}: the file is damaged or cut short ({error}). Copy it again.") from None
            raise

    def head(self, size: int = 4096) -> bytes:
        with self.open() as file:
            return file.read(size)

    @cached_property
    def encoding(self) -> str:
        """The stated encoding, or else chardet's choice. A doubtful choice raises `DataError`."""
        if self.stated_encoding:
            return self.stated_encoding
        sample = self._sample()
        ranking = chardet.detect_all(
            sample, ignore_threshold=True, include_encodings=_ENCODINGS, compat_names=False, prefer_superset=True
        )
        encoding = ranking[0]["encoding"]
        if encoding is None:
            raise DataError(f"{self.name} is not text in any encoding that llmft can tell. {_SET_ENCODING}")
        if not encoding.startswith("utf") and _is_doubtful(ranking):
            self._require_same_text_as_cp1252(sample, encoding)
        return encoding

    def _sample(self) -> bytes:
        """Collects the lines that are not plain ASCII, however far into the file they lie.

        Given the start of the file, chardet would miss a late accent, and would take a few Polish or Russian rows among
        English ones for cp1252. If the first such line is UTF-8, it is the whole sample, so that damage further on
        makes only its own row bad.
        """
        if b"\0" in self.head(4):  # UTF-16 and UTF-32 pad ASCII with zeros, and their lines do not end in one byte.
            return self.head(_SAMPLE_BYTES)
        sample = b""
        with self.open() as file:
            while len(sample) < _SAMPLE_BYTES and (line := file.readline(_SAMPLE_BYTES)):
                if line.isascii():
                    continue
                if not line.endswith(b"\n"):
                    line += file.read(4)  # This completes the last character of a line that was cut.
                if not sample and _is_utf_8(line):
                    return line
                sample += line
        return sample

    def _require_same_text_as_cp1252(self, sample: bytes, encoding: str) -> None:
        """Refuses a doubtful choice, unless the commonest code page gives the same text."""
        for word in sample.split():
            as_chosen = word.decode(encoding, "replace")
            as_cp1252 = word.decode("cp1252", "replace")
            if as_chosen != as_cp1252:
                raise DataError(
                    f"{self.name} is not UTF-8, and its encoding is in doubt: it has {excerpt(as_cp1252)} in cp1252, "
                    f"and {excerpt(as_chosen)} in {encoding}. {_SET_ENCODING}"
                )

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Opens the file as text, with `\\n` for every line end. An invalid byte is left for `fault_in` to find."""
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
                    yield line.removeprefix("\ufeff")  # Files that were joined keep each one's byte order mark.
                    continue
                yield BadRow(TOO_LARGE)
                while line and not line.endswith("\n"):
                    line = text.readline(_CHUNK)

    @property
    def is_taken_for_a_code_page(self) -> bool:
        return not self.stated_encoding and not self.encoding.startswith(("utf", "ascii"))

    def fault_in(self, text: str) -> BadRow | None:
        """Returns a fault if this part of the file was not decoded to what its author wrote."""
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
