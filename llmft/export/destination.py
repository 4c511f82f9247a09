"""Where an export goes. It is staged in a temporary folder, so that a half-written export can never be loaded."""

import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from llmft import console, storage
from llmft.errors import ExportError, StorageError
from llmft.export import ownership, usage

_CONFIGS = ("config.json", "adapter_config.json")
_STAGING = re.compile(r"\.llmft-export-[0-9a-f]{8}")
_IDLE_SECONDS = 1800


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


class Destination:
    def __init__(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        self.path = storage.normalize(re.sub(r"^(\w+):/(?!/)", r"\1://", os.fspath(out)))  # a Path drops one slash
        self.is_remote = storage.is_remote(self.path)
        self._overwrite = overwrite

    def require_apart_from(self, what: str, folder: str) -> None:
        is_local = not self.is_remote and os.path.isdir(folder) and os.path.isdir(self.path)
        is_same = os.path.samefile(self.path, folder) if is_local else self.is_remote and self.path == folder
        if is_same:
            raise ExportError(f"{self.path} is {what}, which an export must not replace. Name another folder.")

    @contextmanager
    def staged(self, size: int) -> Iterator[Path]:
        """An empty folder with room for `size` bytes, on the destination's own disk where that is local."""
        try:
            if self.is_remote:
                home = Path(tempfile.gettempdir())
            else:  # An existing folder may be a mount point or the working directory, so stage inside it.
                home = Path(self.path) if os.path.isdir(self.path) else Path(self.path).absolute().parent
                storage.make_folder(str(home))
            _remove_abandoned(home)
            disk = shutil.disk_usage(home)
            if disk.total and disk.free < size:
                raise StorageError(
                    f"the export needs {console.format_bytes(size)}, and {home} has {console.format_bytes(disk.free)} "
                    f"free. Free some space, or {'set TMPDIR to' if self.is_remote else 'export to'} another disk."
                )
            staging = home / f".llmft-export-{secrets.token_hex(4)}"
            staging.mkdir()
            with ExitStack() as cleanup:
                with suppress(OSError):  # on a file system without locks, nothing counts as abandoned
                    cleanup.enter_context(storage.lock_folder(staging))
                cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
                yield staging
        except (OSError, SafetensorError) as error:
            raise StorageError(f"cannot write the export for {self.path}: {error}.") from error

    def publish(self, staging: Path) -> Path:
        """Put the staged files in place, and return a local folder that holds them."""
        # Without its config a folder does not load, so the old one goes first and the new one comes last. In between,
        # the list of files is replaced, so that after a kill at any moment it covers all that is ours.
        names = sorted(files_in(staging), key=lambda name: (name in _CONFIGS, name != usage.NAME))
        self.require_free(names)  # once more, since a merge can take an hour
        if not self.is_remote:
            for name in names:
                os.chmod(staging / name, staging.stat().st_mode & 0o666)  # safetensors ignores the umask
                storage.sync(staging / name)
            if not os.path.exists(self.path):
                os.rename(staging, self.path)
                storage.sync(staging.parent)
                return Path(self.path)
        for name in sorted(ownership.exported_files(self.path), key=lambda name: name not in _CONFIGS):
            if name != usage.NAME:
                storage.remove_file(storage.join(self.path, name))
        for name in names:
            target = storage.join(self.path, name)
            if self.is_remote:
                storage.upload(str(staging / name), target)
            else:
                storage.make_folder(os.path.dirname(target))
                os.replace(staging / name, target)
        if self.is_remote:
            return staging
        storage.sync(self.path)
        return Path(self.path)

    def foreign_among(self, names: Iterable[str]) -> set[str]:
        """Those that are in the folder, and were not written by an export."""
        present = {name for name in names if storage.exists(storage.join(self.path, name))}
        return present.difference(ownership.exported_files(self.path))

    def require_free(self, names: Sequence[str] = (ownership.CARD, usage.NAME)) -> None:
        """Refuses a folder in which the files of these names, or another model's, are not an earlier export's."""
        entry = storage.stat(self.path)
        if entry and not entry.is_folder:
            raise ExportError(f"{self.path} is a file. Name a folder.")
        if all(_STAGING.fullmatch(entry.name) for entry in storage.list_folder(self.path)):
            return
        if foreign := sorted(self.foreign_among([*names, *ownership.model_files(self.path)])):
            listed = ", ".join(foreign[:5]) + (f" and {len(foreign) - 5} more" if len(foreign) > 5 else "")
            raise ExportError(
                f"{self.path} is not empty, and holds files that no export lists as its own, and that a new one would "
                f"replace or be mixed up with: {listed}. Name another folder."
            )
        if not self._overwrite:
            effect = "replace the export in it" if ownership.exported_files(self.path) else "write beside its files"
            raise ExportError(f"{self.path} is not empty. Name another folder, or {effect} with --overwrite.")


def _remove_abandoned(home: Path) -> None:
    """Removes the staging folders that killed exports left behind.

    A live export holds a lock on its folder. Another machine may not see that lock, so recent writes count too.
    """
    for path in home.glob(".llmft-export-*"):
        with suppress(OSError):
            last_write = max(file.stat().st_mtime for file in (path, *path.iterdir()))
            if _STAGING.fullmatch(path.name) and time.time() - last_write > _IDLE_SECONDS:
                with storage.lock_folder(path):
                    shutil.rmtree(path)
