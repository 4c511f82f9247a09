"""`metrics.jsonl`: one line per step and per evaluation, with each step once however often the run was resumed."""

import json
import math
from collections.abc import Callable
from typing import Any

from llmft import storage
from llmft.checkpoint.run_folder import RunFolder
from llmft.errors import StorageError

NAME = "metrics.jsonl"
Line = dict[str, Any]


class MetricsFile:
    def __init__(self, folder: RunFolder, start_step: int) -> None:
        """Lines after `start_step` belong to steps that are about to be done again."""
        self._folder = folder
        self.lines = [
            line for line in _parse(folder.read_file(NAME) or b"") if line["step"] <= start_step and start_step
        ]
        self._write(len(self.lines))

    def add(self, line: Line) -> None:
        self.lines.append({key: None if _is_not_finite(value) else value for key, value in line.items()})
        if self._folder.is_local:
            path = storage.join(self._folder.path, NAME)
            try:
                with open(path, "ab") as file:
                    file.write(_encode(self.lines[-1:]))
            except OSError as error:
                raise StorageError(f"cannot write {path}: {error.strerror}.") from None

    def snapshot(self) -> Callable[[], None]:
        """A function that makes the lines so far durable. It may be called later, from another thread."""
        if self._folder.is_local:
            return lambda: storage.sync(storage.join(self._folder.path, NAME))
        count = len(self.lines)
        return lambda: self._write(count)

    def _write(self, count: int) -> None:
        self._folder.write_file(NAME, _encode(self.lines[:count]))


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _encode(lines: list[Line]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def _parse(data: bytes) -> list[Line]:
    lines = []
    for text in data.splitlines():
        try:
            line = json.loads(text)
        except ValueError:  # cut short by a kill
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
    return lines
