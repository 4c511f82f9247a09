"""The folder that an export is written to, on a local disk or on S3.

An export is staged in a temporary folder, so that a half-written one can never be loaded. It replaces only the files
that an earlier export listed as its own, and never anyone else's.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from llmft.errors import ExportError, StorageError
from llmft.export import usage
from llmft.io import console, records, storage
from llmft.io.records import Record

CARD = "README.md"
_MODEL_FILE = re.compile(
    r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_|generation_|tokenizer_|base_config/)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json|tokenizer\.model|merges\.txt"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_CONFIGS = ("config.json", "adapter_config.json")
_SUBFOLDERS = ("base_config", "additional_chat_templates")


class Destination:
    def __init__(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        # A `Path` turns "s3://" into "s3:/", so the second slash is put back.
        self.path = storage.normalize(re.sub(r"^(\w+):/(?!/)", r"\1://", os.fspath(out)))
        self.is_remote = storage.is_remote(self.path)
        self._overwrite = overwrite

    def require_apart_from(self, what: str, folder: str) -> None:
        if storage.is_same(self.path, folder) and storage.exists(self.path):
            raise ExportError(f"{self.path} is {what}, which an export must not replace. Name another folder.")

    @contextmanager
    def staged(self, size: int) -> Iterator[Path]:
        """Yields an empty folder with room for `size` bytes. For a local destination, it is on the same disk."""
        try:
            if self.is_remote:
                home = Path(tempfile.gettempdir())
            else:  # An existing folder may be a mount point or the working directory, so stage inside it.
                home = Path(self.path) if os.path.isdir(self.path) else Path(self.path).absolute().parent
                storage.make_folder(str(home))
            disk = shutil.disk_usage(home)
            if disk.total and disk.free < size:
                raise StorageError(
                    f"the export needs {console.format_bytes(size)}, and {home} has {console.format_bytes(disk.free)} "
                    f"free. Free some space, or {'set TMPDIR to' if self.is_remote else 'export to'} another disk."
                )
            with records.scratch_folder(str(home)) as staging:
                yield Path(staging)
        except (OSError, SafetensorError) as error:
            raise StorageError(f"cannot write the export for {self.path}: {error}.") from error

    def publish(self, staging: Path) -> Path:
        """Puts the staged files in place, and returns a local folder that holds them."""
        names = files_in(staging)
        if self.is_remote:  # An earlier export stays intact until all of the new one is in the bucket.
            with records.scratch_folder(self.path) as uploaded:
                for name in names:
                    storage.upload(str(staging / name), storage.join(uploaded, name))
                self._replace(names, lambda name, target: storage.copy_remote(storage.join(uploaded, name), target))
            return staging
        for name in names:
            os.chmod(staging / name, staging.stat().st_mode & 0o666)  # safetensors ignores the umask.
            storage.sync(staging / name)
        if os.path.lexists(self.path):
            self._replace(names, lambda name, target: os.replace(staging / name, target))
            storage.sync(self.path)
        else:
            os.rename(staging, self.path)
            storage.sync(Path(self.path).absolute().parent)
        return Path(self.path)

    def _replace(self, names: list[str], put: Callable[[str, str], None]) -> None:
        """Replaces an earlier export's files, in an order that is safe if the process is killed at any moment.

        A folder without its config does not load, so the old config is removed first and the new one comes last. The
        record is replaced between the removals and the new files, so that it always lists every file that is ours.
        """
        self.require_free(names)  # Check again, since a merge or an upload can take an hour.
        for name in sorted(exported_files(self.path), key=lambda name: name not in _CONFIGS):
            if name in _CONFIGS or name not in names:
                storage.remove_file(storage.join(self.path, name))
        for name in sorted(names, key=lambda name: (name in _CONFIGS, name != usage.NAME)):
            target = storage.join(self.path, name)
            if not self.is_remote:
                storage.make_folder(os.path.dirname(target))
            put(name, target)

    def foreign_among(self, names: Iterable[str]) -> set[str]:
        """Returns those of the names that exist in the folder and were not written by an export."""
        return set(record_of(self.path).foreign_among(names))

    def require_free(self, names: Sequence[str] = (CARD, usage.NAME)) -> None:
        """Refuses a folder in which the files of these names, or another model's, are not an earlier export's."""
        entry = storage.stat(self.path)
        if entry and not entry.is_folder:
            raise ExportError(f"{self.path} is a file. Name a folder.")
        if all(records.scratch_since(storage.join(self.path, entry.name)) for entry in storage.list_folder(self.path)):
            return
        if foreign := self.foreign_among([*names, *model_files(self.path)]):
            raise ExportError(
                f"{self.path} is not empty, and holds files that no export lists as its own, and that a new one would "
                f"replace or be mixed up with: {listed(foreign)}. Name another folder."
            )
        if not self._overwrite:
            effect = "replace the export in it" if exported_files(self.path) else "write beside its files"
            raise ExportError(f"{self.path} is not empty. Name another folder, or {effect} with --overwrite.")


def is_model_file(name: str) -> bool:
    """Returns whether a file of this name would be loaded together with, or instead of, a new export's files."""
    return bool(_MODEL_FILE.fullmatch(name))


def model_files(folder: str) -> list[str]:
    return list(filter(is_model_file, _shallow_listing(folder)))


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def read_record(folder: str) -> dict[str, Any]:
    """Returns the content of the folder's `llmft.json`, which is empty for a folder that holds no export."""
    with suppress(storage.MissingFile):
        return usage.parse_usage(storage.read_bytes(storage.join(folder, usage.NAME)))
    return {}


def record_of(folder: str) -> Record:
    """An export's record is its `llmft.json`, which goes wherever the export does."""
    return Record(folder, usage.NAME)


def exported_files(folder: str) -> list[str]:
    """Returns the files that the export lists and that are still there."""
    names = record_of(folder).names() if read_record(folder) else []
    return [name for name in names if storage.exists(storage.join(folder, name))]


def listed(names: Collection[str]) -> str:
    """Joins the first few names for a message."""
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _shallow_listing(folder: str) -> list[str]:
    """Lists a folder's files. It may be a home directory, so only the subfolders that an export makes are entered."""
    names = []
    for entry in storage.list_folder(folder):
        if not entry.is_folder:
            names.append(entry.name)
        elif entry.name in _SUBFOLDERS:
            names += [f"{entry.name}/{file.name}" for file in storage.list_folder(storage.join(folder, entry.name))]
    return names
