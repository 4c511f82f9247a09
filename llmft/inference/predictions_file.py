"""The output of `llmft generate --input`: JSON Lines that a later command can continue.

While it is unfinished, a second file beside it holds the settings, so that no two models' answers get mixed.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from llmft import storage
from llmft.data.prompt_file import PromptRow
from llmft.errors import StorageError

COLUMN = "prediction"
_START_ANEW = "Remove it, or choose another --output."


class PredictionsFile:
    def __init__(self, path: str, settings: dict[str, Any]) -> None:
        if "://" in path:
            raise StorageError(f"--output: {path} is not a local file. Write one, and upload it afterwards.")
        self._path, self._settings = Path(path).expanduser(), settings
        self._marker = Path(f"{self._path}.unfinished")
        self._whole_bytes, self._is_open = 0, False

    def count_done(self, rows: Iterator[PromptRow]) -> int:
        """How many of these rows it has answered. Raises if it holds anything else."""
        count = 0
        with self._explained(), suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                row = next(rows, None)
                start = _line(row, None).removesuffix(b"null}\n") if row else None
                is_whole = line.endswith(b"}\n")
                # A kill may have torn the last line, and a power cut may have zeroed it.
                is_ours = start and (line.startswith(start) or (not is_whole and start.startswith(line.rstrip(b"\0"))))
                if not is_ours:
                    raise StorageError(
                        f"--output: line {count + 1} of {self._path} is not a prediction for "
                        f"{row.place if row else 'any row of --input'}, so that file cannot be continued. {_START_ANEW}"
                    )
                if not is_whole:
                    break
                count, self._whole_bytes = count + 1, self._whole_bytes + len(line)
        if count:
            self._require_same_settings()
        return count

    def append(self, answered: Iterable[tuple[PromptRow, str | None]]) -> None:
        with self._explained():
            if not self._is_open:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                storage.write_bytes(str(self._marker), json.dumps(self._settings).encode())
            with self._path.open("ab") as file:
                if not self._is_open:
                    file.truncate(self._whole_bytes)
                    self._is_open = True
                file.write(b"".join(_line(row, text) for row, text in answered))
                file.flush()
                os.fsync(file.fileno())

    def finish(self) -> None:
        with self._explained():
            self._marker.unlink(missing_ok=True)

    def _require_same_settings(self) -> None:
        with self._explained(), suppress(FileNotFoundError, ValueError):
            for name, before in json.loads(self._marker.read_bytes()).items():
                if before != self._settings.get(name):
                    raise StorageError(
                        f"--output: {self._path} was begun with {name} {before}, and now that is "
                        f"{self._settings.get(name)}. Repeat the first command to continue it. Or else: {_START_ANEW}"
                    )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"--output: cannot use {self._path}: {error.strerror}.") from None


def _line(row: PromptRow, prediction: str | None) -> bytes:
    columns = {name: value for name, value in row.columns.items() if name != COLUMN}
    return json_line(columns | {COLUMN: prediction})


def json_line(values: dict[str, Any]) -> bytes:
    """Readable in any language. Half a surrogate pair, which UTF-8 cannot hold, becomes its JSON escape."""
    return (json.dumps(values, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")
