"""Defines what a source of rows is, and the plainest one, which is a list of files."""

import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

from llmft.data.readers.files import DataFile
from llmft.data.readers.formats import read_rows
from llmft.data.readers.rows import ReadOptions, Row
from llmft.data.tally import Tally
from llmft.io import storage


class Source(Protocol):
    """Where a data set's rows come from. It can be read any number of times."""

    @property
    def name(self) -> str: ...

    def digest(self, options: ReadOptions) -> str:
        """Returns a hash for the token cache, which changes whenever the rows or their places would."""

    def rows(self, options: ReadOptions, tally: Tally) -> Iterator[Row]: ...


@dataclass(frozen=True)
class Files:
    """A source that reads some files, one after another."""

    files: list[DataFile]
    about: Tally = field(default_factory=Tally)
    """What the user must be told about the choice of files."""

    @property
    def name(self) -> str:
        others = len(self.files) - 1
        if not others:
            return self.files[0].name
        return f"{self.files[0].name} and {others} more {'files' if others > 1 else 'file'}"

    def digest(self, options: ReadOptions) -> str:
        parts: list[Any] = [self.about.notices()]
        for file in self.files:
            with storage.open_file(file.local) as content:
                digest = hashlib.file_digest(cast(io.BufferedReader, content), "sha256")
            parts.append([file.name, file.folder, file.format, digest.hexdigest()])
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def rows(self, options: ReadOptions, tally: Tally) -> Iterator[Row]:
        tally.extend(self.about)
        for file in self.files:
            has_rows = False
            for row in read_rows(file, options, tally):
                has_rows = True
                yield row
            if not has_rows:
                tally.tell(f"{file.name} has no rows")
