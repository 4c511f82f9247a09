"""Guards the file that `--output` names.

The output of `generate` is a log, which a later command with the same model and settings continues. The output of
`eval` is replaced whole.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from llmft.data.rows.prompt_file import PromptRow
from llmft.errors import StorageError
from llmft.io import storage
from llmft.io.logs import Log, json_line
from llmft.io.records import ForeignFile, Record

COLUMN = "prediction"
SCORE = "score"
"""A reward model's lines have this in place of `COLUMN`."""
_OTHER_OUTPUT_COLUMNS = ("probabilities", "chosen_score", "rejected_score", "tool_calls", "reasoning")
EVAL_SETTINGS = {"the command": "eval"}
_MOST_BYTES_KEPT = 64
_START_ANEW = "Remove it, or choose another --output."


class PredictionsFile:
    def __init__(self, log: Log, column: str) -> None:
        self._log = log
        self._column = column

    @classmethod
    @contextmanager
    def claimed(cls, path: str, settings: dict[str, Any], column: str) -> Iterator["PredictionsFile"]:
        """Locks the file, so that no other command can write it until the block ends."""
        if "://" in path:
            raise StorageError(f"--output: {path} is not a local file. Write one, and upload it afterwards.")
        with closing(Log(*Record.beside(path), settings, [column])) as log:
            try:
                log.claim()
                log.require_continuable()
                yield cls(log, column)
            except ForeignFile as error:
                raise StorageError(f"--output: {error} So it cannot be continued. {_START_ANEW}") from None

    def count_done(self, rows: Iterator[PromptRow]) -> int:
        """Returns how many of these rows the file has answered. A line may have gained columns, such as a grade."""
        count = 0
        for line in self._log.lines():
            row = next(rows, None)
            if not (row and line.values and self._answers(line.values, row)):
                place = row.place if row else "any row of --input"
                raise ForeignFile(f"line {line.number} of {self._log.path} is not a prediction for {place}.")
            count += 1
        return count

    def _answers(self, line: dict[str, Any], row: PromptRow) -> bool:
        """Whether the line has a prediction, and all of the row's columns with their values."""
        columns = json.loads(json_line(_columns_of(row, self._column, *_OTHER_OUTPUT_COLUMNS)))
        return self._column in line and line | columns == line

    def append(self, answered: Iterable[tuple[PromptRow, dict[str, Any]]]) -> None:
        """Writes a line for each row: its own columns, and the output columns that it is paired with."""
        if not self._log.is_open:
            self._log.open(keeps=lambda line: True)
        self._log.append(_columns_of(row, self._column) | predicted for row, predicted in answered)
        self._log.sync()()


def require_replaceable(path: str) -> None:
    """Lets `eval --output` replace only a file that `eval` wrote, since a slip of the hand could name the data."""
    record, name = Record.beside(path)
    if not storage.is_remote(path) and not storage.is_folder(record.folder or "."):
        raise StorageError(f"--output: the folder of {path} does not exist. Make it first.")
    if (entry := storage.stat(record.path_of(name))) is None:
        return
    try:
        record.require_replaceable(name)
        if entry.size and record.details(name).settings != EVAL_SETTINGS:
            raise ForeignFile(f"{path} was not written by `llmft eval`.")
    except ForeignFile as error:
        raise StorageError(f"--output: {error} Remove it, or choose another name.") from None


def _columns_of(row: PromptRow, *replaced: str) -> dict[str, Any]:
    return {name: _without_bytes(value) for name, value in row.columns.items() if name not in replaced}


def _without_bytes(value: Any) -> Any:
    """Replaces long bytes by their digest, since a Parquet file's image would be megabytes of escapes in JSON."""
    if isinstance(value, dict):
        return {key: _without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_bytes, value))
    is_large = isinstance(value, bytes) and len(value) > _MOST_BYTES_KEPT
    return f"sha256:{hashlib.sha256(value).hexdigest()}" if is_large else value
