"""`samples.jsonl`: a line for each sample that was trained on, each step once however often the run was resumed."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from llmft import stalls, storage
from llmft.checkpoint.run_folder import RunFolder
from llmft.errors import StorageError
from llmft.training.task import Hook, Metrics, Task

NAME = "samples.jsonl"
_LINE_START = b'{"step": '


def require_no_foreign_samples(folder: RunFolder) -> None:
    path = storage.join(folder.path, NAME)
    if (entry := storage.stat(path)) and entry.size:
        start = storage.read_ranges(path, [(0, min(entry.size, 64))])[0].strip(b"\0")
        if not (start.startswith(_LINE_START) and b'"prompt_ids"' in start) and not _LINE_START.startswith(start[:9]):
            raise folder.foreign_file(NAME)


class SamplesFile(Hook):
    """It can grow large, so it is never held in memory. For S3 it is kept in a local file, and sent with each save."""

    def __init__(self, folder: RunFolder, kept_until_step: int) -> None:
        self._path, self._kept_until_step = storage.join(folder.path, NAME), kept_until_step
        self._scratch = None if folder.is_local else tempfile.TemporaryDirectory(prefix="llmft-samples-")
        self._local = Path(self._scratch.name, NAME) if self._scratch else Path(self._path)
        self._is_open = False

    def after_step(self, task: Task, metrics: Metrics) -> None:
        assert task.rollout is not None
        with self._writing():
            if not self._is_open:  # only now, since a start that fails changes nothing
                self._drop_later_steps()
                self._is_open = True
            with self._local.open("a") as file:
                file.writelines(json.dumps(line) + "\n" for line in task.rollout.lines)

    def before_save(self, task: Task) -> Callable[[], None] | None:
        if not self._is_open:
            return None
        if not self._scratch:
            return lambda: storage.sync(self._local)
        with self._writing():
            copy = shutil.copy(self._local, f"{self._local}.{task.progress.step}")

        def send() -> None:
            storage.upload(copy, self._path)
            os.remove(copy)

        return send

    def close(self, has_failed: bool) -> None:
        if self._scratch:
            self._scratch.cleanup()

    def _drop_later_steps(self) -> None:
        if self._scratch and self._kept_until_step:
            with suppress(storage.MissingFile):
                storage.download(self._path, str(self._local))
        with self._local.open("ab+") as file:
            file.seek(0)
            file.truncate(sum(map(len, takewhile(self._is_kept, file))))

    def _is_kept(self, line: bytes) -> bool:
        step = line.removeprefix(_LINE_START).partition(b",")[0]
        return line.endswith(b"\n") and step.isdigit() and int(step) <= self._kept_until_step

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with stalls.watched(f"writing {self._local}"):
                yield
        except OSError as error:
            raise StorageError(f"cannot write {self._local}: {error.strerror}.") from None
