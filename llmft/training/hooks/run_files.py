"""Writes `recipe.yaml` and `console.log`, so that a run folder shows what was asked for and what the run said.

Neither is needed to resume. So a file of the user's that has one of these names stays, and a failure to write ends
nothing. Like the logs, they change only after the first step, since a start that fails must change nothing.
"""

import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from llmft.checkpoint.run_folder import RunFolder
from llmft.config.recipe import Recipe
from llmft.config.secrets import SHORTEST_HIDDEN
from llmft.config.yaml_parsing import as_file
from llmft.errors import CheckpointError, StorageError
from llmft.io import console, stalls, storage
from llmft.io.records import Details, ForeignFile, version_of
from llmft.training.task import Hook, Metrics, Task
from llmft.version import VERSION

RECIPE = "recipe.yaml"
CONSOLE_LOG = "console.log"
_HEADER = "# This run's recipe, with its overrides. Relative paths start where it was run. A possible secret is null.\n"


class StoredRecipe(Hook):
    is_local = True

    def __init__(self, folder: RunFolder, recipe: Recipe) -> None:
        self._folder = folder
        self._keys = recipe.written
        self._is_done = False

    def after_step(self, task: Task, metrics: Metrics) -> None:
        if self._is_done:
            return
        self._is_done = True
        text = _HEADER + as_file(self._keys)
        try:
            self._folder.write_file(RECIPE, text.encode())
        except ForeignFile as error:
            console.notice(f"{error} It stays; each checkpoint holds the recipe too")
        except StorageError as error:
            console.notice(f"{error} Each checkpoint holds the recipe too")


class ConsoleLog(Hook):
    """Appends llmft's messages to the log, after those of the folder's earlier starts. A job's tasks share one."""

    is_local = True

    def __init__(self, folder: RunFolder, recipe: Recipe) -> None:
        self._folder = folder
        self._path = folder.record.path_of(CONSOLE_LOG)
        names = re.findall(r"oc\.env:\s*(\w+)", json.dumps(recipe.as_given))
        values = {os.environ.get(name, "").strip(): name for name in names}
        self._variables = {value: name for value, name in values.items() if len(value) >= SHORTEST_HIDDEN}
        self._unwritten = [f"--- llmft {VERSION}, started {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC\n"]
        self._has_begun = False
        self._is_ours = False
        self._writing = threading.RLock()  # the thread that saves also writes, and says things

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Logs the messages of the block, and the error that ends it."""
        with console.copied_to(self._add):
            try:
                yield
            except Exception as error:
                self._add(console.describe_ending(error))
                raise
            finally:
                self._write()

    def after_step(self, task: Task, metrics: Metrics) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._claim()
            self._write()

    def before_save(self, task: Task) -> Callable[[], None] | None:
        return self._write if self._is_ours and not self._folder.is_local else None

    def _claim(self) -> None:
        record = self._folder.record
        try:
            record.require_replaceable(CONSOLE_LOG)
            if not ((entry := storage.stat(self._path)) and entry.size):  # the record knows a log by its first line
                record.add([CONSOLE_LOG], Details(versions=[version_of(self._unwritten[0].encode())], grows=True))
            self._is_ours = True
        except StorageError as error:
            console.notice(f"{error} This run's messages are not written there")

    def _add(self, message: str) -> None:
        if self._has_begun and not self._is_ours:
            return
        for value in sorted(self._variables, key=len, reverse=True):
            message = message.replace(value, f"${{oc.env:{self._variables[value]}}}")
        self._unwritten.append(console.without_secrets(message) + "\n")
        if self._folder.is_local:  # S3 cannot append, so there the log is uploaded with each checkpoint
            self._write()

    def _write(self) -> None:
        """Lines that cannot be written now, as on a full disk, are tried again with the next."""
        if not (self._is_ours and self._unwritten):
            return
        with self._writing, suppress(OSError, StorageError, CheckpointError), stalls.watched(f"writing {self._path}"):
            self._folder.require_claim()
            count = len(self._unwritten)
            text = "".join(self._unwritten[:count]).encode(errors="backslashreplace")
            if self._folder.is_local:
                with open(storage.absolute(self._path), "ab") as file:
                    file.write(text)
            else:
                storage.write_bytes(self._path, (self._folder.read_file(CONSOLE_LOG) or b"") + text)
            del self._unwritten[:count]
