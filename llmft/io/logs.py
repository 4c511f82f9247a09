"""Writes files of JSON lines that a later command can continue, such as a run's metrics and samples, or predictions.

People open such files, and save them again with CRLF, blank lines or more columns. A log takes all of that. By itself
it cuts only what a crash has left: a torn last line, and the zeros of a power cut.
"""

import hashlib
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from llmft.errors import StorageError
from llmft.io import stalls, storage
from llmft.io.records import Details, ForeignFile, Record, version_of

Values = dict[str, Any]
_ZEROED = b"\0" * 8  # no encoding of text has so many in a row


class Line(NamedTuple):
    number: int
    values: Values | None
    """The line's keys and values, or None if the line is no JSON object."""
    text: bytes

    @property
    def is_left_by_a_crash(self) -> bool:
        start = self.text.rstrip(b"\0")
        is_torn = start[:1] in (b"", b"{") and not re.search(rb"[\0\r\n]", start)
        if self.values is None and is_torn:
            with suppress(ValueError, RecursionError):
                json.loads(start.decode(errors="replace"))
                return False  # a whole line, which was saved in another encoding
        return self.values is None and (is_torn or _ZEROED in self.text)


class _Starts:
    """Digests a log's first 1, 2, 4, 8, ... lines, so that a long log seldom has to rewrite its record."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._count = 0
        self._so_far = hashlib.sha256()
        self.digests: dict[int, str] = {}

    def add(self, values: Values | None) -> None:
        if values is None or self._keys[0] not in values:  # such as a note
            return
        self._count += 1
        self._so_far.update(json_line({key: values.get(key) for key in self._keys}))
        if self._count.bit_count() == 1:
            self.digests[self._count] = self._so_far.hexdigest()[:16]


class Log:
    """One file of JSON lines. It can be read and checked at once, but its content changes only after `open`.

    S3 cannot append to a file, so there the lines go to a local copy, which `sync` uploads.
    """

    def __init__(self, record: Record, name: str, settings: Values, telling_keys: Sequence[str]) -> None:
        """`settings` are what its lines depend on, such as the model. The record keeps them, so they hold no secret.

        The values of `telling_keys` tell this log from another that is put in its place. Every line has the first one.
        """
        self.path = record.path_of(name)
        self._record = record
        self._name = name
        self._settings = json.loads(json.dumps(settings))  # so that they compare equal to the stored ones
        self._telling_keys = telling_keys
        self._starts = _Starts(telling_keys)
        self._details = Details()
        self._held = ExitStack()
        self._local = "" if storage.is_remote(self.path) else storage.absolute(self.path)
        self._unwritten = b""
        self.is_open = False

    def claim(self) -> None:
        """Makes this process the one writer of a local log, until `close`. A run's logs have the folder's lock."""
        with self._explained():
            storage.make_folder(os.path.dirname(self._local))
            with suppress(FileExistsError), open(self._local, "xb"):
                self._held.callback(self._remove_if_empty)
            try:
                self._held.enter_context(storage.lock(self._local))
            except BlockingIOError:
                self._held.pop_all()  # the file is the other command's now, so it must stay even if it is empty
                raise StorageError(f"another command is writing {self.path}. Wait for it, or stop it.") from None
            except OSError:  # the file system has no locks
                pass

    def lines(self) -> Iterator[Line]:
        """Yields the file's lines, apart from blank ones and those that a crash has left."""
        return (line for line in self._all_lines() if line.text.strip() and not line.is_left_by_a_crash)

    def require_continuable(self) -> None:
        """Raises `ForeignFile`, unless the file is empty, or llmft wrote it with these settings."""
        if not (entry := storage.stat(self.path)) or not (entry.size or entry.is_folder):
            return
        self._record.require_listed([self._name])
        if not any(self.lines()):
            return
        if all(line.values is None for line in self.lines()):
            raise ForeignFile(f"{self.path} is no longer JSON Lines in UTF-8.")
        details = self._record.details(self._name)
        for key, before in details.settings.items():
            if before != (now := self._settings.get(key)):
                raise ForeignFile(f"{self.path} was begun with {key} {before}, and now that is {now}.")
        found = _Starts(self._telling_keys)
        for line in self.lines():
            found.add(line.values)
        differs = any(details.starts.get(count, digest) != digest for count, digest in found.digests.items())
        if differs or (details.starts and not found.digests):
            raise ForeignFile(f"{self.path} has other lines than llmft wrote there.")

    def require_replaceable(self) -> None:
        """Raises `ForeignFile`, unless the file is empty, or is still the log that llmft began."""
        if (entry := storage.stat(self.path)) and (entry.size or entry.is_folder):
            self._record.require_listed([self._name])
            if any(self.lines()):
                self._record.require_replaceable(self._name)

    def open(self, keeps: Callable[[Values], bool] | None) -> None:
        """Prepares for `append`. The lines that `keeps` accepts stay in the file, and with None the log starts anew."""
        if keeps:
            self.require_continuable()
        else:
            self.require_replaceable()
        # Lines to drop are at the end, as a rule. Any that stay behind the first of them are written again.
        kept_bytes = 0
        last_kept = b"\n"
        is_cutting = False
        moved = []
        for line in self._all_lines() if keeps else ():
            if line.is_left_by_a_crash or (keeps and line.values is not None and not keeps(line.values)):
                is_cutting = True
                continue
            self._starts.add(line.values)
            if not is_cutting:
                kept_bytes += len(line.text)
                last_kept = line.text
            elif line.text.strip():
                moved.append(line.text.rstrip(b"\n") + b"\n")
        self._note(self._record.details(self._name).versions)
        with self._explained(), open(self._local_file(), "ab") as file:
            file.truncate(kept_bytes)
            file.write(b"".join(moved) if last_kept.endswith(b"\n") else b"\n")
        if not keeps and storage.is_remote(self.path):
            storage.upload(self._local, self.path)
        self.is_open = True

    def append(self, lines: Iterable[Values]) -> None:
        """Adds lines. Those that cannot be written now, as on a full disk, are tried again with the next call."""
        assert self.is_open
        encoded = []
        for values in lines:
            encoded.append(json_line(values))
            self._starts.add(values)
        self._unwritten += b"".join(encoded)
        if not self._unwritten:
            return
        with self._explained():
            size = os.path.getsize(self._local) if os.path.exists(self._local) else 0
            if not size:  # its first line is how the record knows the file again
                self._note([version_of(self._unwritten.partition(b"\n")[0])])
            elif self._details.starts != self._starts.digests:
                self._note(self._details.versions)
            try:
                with open(self._local, "ab") as file:
                    file.write(self._unwritten)
            except OSError:
                with suppress(OSError):
                    os.truncate(self._local, size)
                raise
        self._unwritten = b""

    def sync(self) -> Callable[[], None]:
        """Returns the work that makes the lines so far durable. Another thread may do it, while more are added."""
        self.append([])
        copy = self._local
        if storage.is_remote(self.path):
            with self._explained():
                copy = shutil.copy(self._local, f"{self._local}.{os.path.getsize(self._local)}")

        def work() -> None:
            with self._explained():
                if copy == self._local:
                    storage.sync(copy)
                else:
                    storage.upload(copy, self.path)
                    os.remove(copy)

        return work

    def close(self) -> None:
        self._held.close()

    def _note(self, versions: list[tuple[int, str]]) -> None:
        """Tells the record how the file will start, before it is written."""
        details = Details(versions=versions, grows=True, settings=self._settings, starts=dict(self._starts.digests))
        self._record.add([self._name], details)
        self._details = details

    def _all_lines(self) -> Iterator[Line]:
        with suppress(storage.MissingFile), storage.open_file(self._local_file()) as file:
            for number, text in enumerate(file, 1):
                values = None
                with suppress(ValueError, RecursionError):
                    values = json.loads(text.decode("utf-8-sig"))
                yield Line(number, values if isinstance(values, dict) else None, text)

    def _local_file(self) -> str:
        """Returns the file that lines are appended to. A log on S3 is downloaded on the first call."""
        if not self._local:
            local = os.path.join(self._held.enter_context(tempfile.TemporaryDirectory(prefix="llmft-log-")), self._name)
            with suppress(storage.MissingFile):
                storage.download(self.path, local)
            self._local = local
        return self._local

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            if not os.path.getsize(self._local):
                os.remove(self._local)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with stalls.watched(f"writing {self.path}"):
                yield
        except OSError as error:
            raise StorageError(f"cannot write {self.path}: {error.strerror}.") from None


def json_line(values: Values) -> bytes:
    """Encodes one line, with the text of every language left readable.

    Only characters that UTF-8 cannot hold, or that some reader would take for a line break, are escaped.
    """
    text = json.dumps(without_nan(values), ensure_ascii=False, default=str)
    return (re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n").encode()


def without_nan(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
