"""Reads and writes files on local disks and on S3. A path is a plain string.

Every failure is a `StorageError` that names the path. A file counts as missing only when the store says so. A refused
or broken connection is an error, so that nobody mistakes an outage for an empty folder.

fsspec serves both kinds of path, and `_locate` is the only function that picks a file system. A local path is treated
apart only where fsspec's local file system falls short, as in writing: it never syncs to disk, and it stages a file in
the temporary folder, from where a move is not atomic.
"""

import errno
import glob as local_glob
import hashlib
import os
import posixpath
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import filelock
import fsspec

from llmft.errors import StorageError

_S3 = "s3://"
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")
# botocore backs off exponentially. A wrong endpoint should show in seconds; a save should outlast a minute's outage.
_READ_ATTEMPTS = 5
_WRITE_ATTEMPTS = 11
_pinned_folders: list[str] = []

_Data = TypeVar("_Data")


class MissingFile(StorageError):
    """The store answered, and has no such file."""


@dataclass(frozen=True)
class Entry:
    name: str
    is_folder: bool
    size: int


def is_remote(path: str) -> bool:
    """Returns whether a path is on S3. Any other kind of address is refused."""
    if "://" in path and not path.startswith(_S3):
        raise StorageError(f"{path}: {path.partition('://')[0]}:// is not supported. Use a local path or s3://.")
    return path.startswith(_S3)


def normalize(path: str | os.PathLike[str]) -> str:
    """Expands `~` and removes trailing slashes."""
    text = os.fspath(path)
    if is_remote(text):
        return text.rstrip("/")
    # Nothing is left of "/" or of an empty path, which stand for the root and the working directory.
    return os.path.expanduser(text).rstrip("/") or text[:1] or "."


@contextmanager
def pinned_working_directory() -> Iterator[None]:
    """Makes relative paths start at the present working directory for as long as the block runs.

    The user's code, such as a reward, may call `os.chdir` while another thread is saving.
    """
    _pinned_folders.append(absolute(""))
    try:
        yield
    finally:
        _pinned_folders.pop()


def absolute(local: str | os.PathLike[str]) -> str:
    return str(Path(*_pinned_folders[-1:], local).absolute())


def is_link(path: str) -> bool:
    return not is_remote(path) and os.path.islink(absolute(path))


def is_same(path: str, other: str) -> bool:
    """Returns whether two names lead to one file or folder, which need not exist."""
    if "://" in path or "://" in other:
        return path.rstrip("/") == other.rstrip("/")
    path = os.path.realpath(absolute(normalize(path)))
    other = os.path.realpath(absolute(normalize(other)))
    return path == other or (os.path.exists(path) and os.path.exists(other) and os.path.samefile(path, other))


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def stat(path: str) -> Entry | None:
    """Describes the file or folder at a path, following links. Returns None if nothing is there."""
    with suppress(MissingFile), _explained("read", path):
        filesystem, location = _locate(path)
        return _entry(path, filesystem.info(location))
    return None


def exists(path: str) -> bool:
    return stat(path) is not None


def is_folder(path: str) -> bool:
    entry = stat(path)
    return entry is not None and entry.is_folder


def list_folder(path: str) -> list[Entry]:
    """Returns what lies directly in a folder, sorted by name. A folder that is not there is empty, as it is on S3."""
    entries = []
    with suppress(MissingFile), _explained("list", path):
        filesystem, location = _locate(path)
        for info in filesystem.ls(location, detail=True):
            if info["name"].rstrip("/") == location.rstrip("/"):  # a file lists itself, as does a folder's marker on S3
                continue
            entry = _entry(info["name"], info)
            if not info.get("islink"):
                entries.append(entry)
            elif target := stat(join(path, entry.name)):  # a listing does not say what a link leads to
                entries.append(target)
    return sorted(entries, key=lambda entry: entry.name)


def list_files(folder: str) -> list[str]:
    """Returns the sorted paths of all files below a folder."""
    paths = []
    for entry in list_folder(folder):
        paths += list_files(join(folder, entry.name)) if entry.is_folder else [join(folder, entry.name)]
    return sorted(paths)


def glob(pattern: str) -> list[str]:
    """Returns the sorted paths of the files that match. `**` spans folders."""
    if not is_remote(pattern):  # unlike fsspec's glob, this follows links and leaves hidden files out, as a shell does
        return sorted(path for path in local_glob.glob(pattern, recursive=True) if os.path.isfile(path))
    # fsspec's glob finds nothing where it should report a missing bucket or a refusal.
    stat(posixpath.dirname(re.split(r"[*?\[]", pattern)[0]))
    with _explained("list", pattern):
        filesystem, location = _locate(pattern)
        found = filesystem.glob(location, detail=True)
    names = [name for name, info in found.items() if info["type"] == "file" and not name.endswith("/")]
    return sorted(map(filesystem.unstrip_protocol, names))


@contextmanager
def open_file(path: str) -> Iterator[BinaryIO]:
    """Opens a seekable file for reading. Any `OSError` in the block is reported as an error of this file."""
    with _explained("read", path):
        filesystem, location = _locate(path)
        with filesystem.open(location, "rb") as file:
            yield cast(BinaryIO, file)


def read_bytes(path: str) -> bytes:
    with _explained("read", path):
        filesystem, location = _locate(path)
        # With several requests, the parts could come from different versions of an object.
        return _again_if_cut_off(path, partial(filesystem.cat_file, location, max_concurrency=1))


def read_ranges(path: str, ranges: list[tuple[int, int]]) -> list[bytes]:
    """Returns the bytes of each range, which is a start and a stop."""
    if is_remote(path):
        starts = [start for start, _ in ranges]
        stops = [stop for _, stop in ranges]
        with _explained("read", path):
            filesystem, location = _locate(path)
            locations = [location] * len(ranges)
            read = partial(filesystem.cat_ranges, locations, starts, stops, batch_size=16, on_error="raise")
            return list(_again_if_cut_off(path, read))
    # `cat_ranges` would open a local file anew for each range, and resharding reads a range for each row of a matrix.
    parts = []
    with open_file(path) as file:
        for start, stop in ranges:
            file.seek(start)
            parts.append(file.read(stop - start))
    return parts


def sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open_file(path) as file:
        while block := _again_if_cut_off(path, partial(file.read, 2**22)):
            digest.update(block)
    return digest.hexdigest()


def make_folder(path: str) -> None:
    """Makes a folder and its parents. S3 has no folders, so there this only checks that the bucket exists."""
    if is_remote(path):  # fsspec's `makedirs` would create a bucket whose name was mistyped
        stat(path)
        return
    with _explained("create", path):
        local = absolute(path)
        parent = os.path.dirname(local)
        if not os.path.isdir(local):
            if not os.path.exists(parent):
                make_folder(parent)
            os.makedirs(local, exist_ok=True)
            sync(parent)


def write_bytes(path: str, data: bytes) -> None:
    """Replaces a file in one step. Once this returns, the file survives a power cut."""
    if is_remote(path):
        with _explained("write", path):
            filesystem, location = _locate(path, _WRITE_ATTEMPTS)
            filesystem.pipe_file(location, data)
        return
    folder, name = os.path.split(absolute(path))
    make_folder(folder)
    unfinished = os.path.join(folder, f".{name}.{secrets.token_hex(4)}.partial")
    with _explained("write", path):
        try:
            with open(unfinished, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, absolute(path))
        except BaseException:
            with suppress(OSError):
                os.unlink(unfinished)
            raise
        sync(folder)


def write_if_absent(path: str, data: bytes) -> None:
    """Creates a file, unless there is one. Of several writers at once, the store lets only one through.

    Read the file to learn who that was. A writer cannot tell otherwise, since a request that is sent again after its
    answer was lost is refused for the very file that it created.
    """
    if not is_remote(path):  # for a local file, fsspec looks first and then writes, which lets two writers through
        with _explained("write", path), suppress(FileExistsError), open(absolute(path), "xb") as file:
            file.write(data)
        return
    try:
        with _explained("write", path):
            filesystem, location = _locate(path, _WRITE_ATTEMPTS)
            filesystem.pipe_file(location, data, mode="create")
    except StorageError:
        if not exists(path):  # stores word this refusal in several ways, and s3fs knows only that of AWS
            raise


def intended_name(name: str) -> str | None:
    """For a file that a killed `write_bytes` left behind, returns the name that it was to get."""
    match = _PARTIAL.fullmatch(name)
    return match[1] if match else None


def upload(local: str, path: str) -> None:
    with _explained("write", path):
        filesystem, location = _locate(path, _WRITE_ATTEMPTS)
        filesystem.put_file(local, location)


def copy_remote(path: str, target: str) -> None:
    """Copies a file within a remote store, without sending its bytes through this machine."""
    with _explained("write", target):
        filesystem, location = _locate(path, _WRITE_ATTEMPTS)
        filesystem.cp_file(location, target)


def download(path: str, local: str) -> None:
    make_folder(os.path.dirname(local))
    with _explained("read", path):
        filesystem, location = _locate(path)
        filesystem.get_file(location, local)


def remove_file(path: str) -> None:
    with suppress(MissingFile), _explained("remove", path):
        filesystem, location = _locate(path, _WRITE_ATTEMPTS)
        filesystem.rm_file(location)
        if not is_remote(path):
            sync(os.path.dirname(absolute(path)))


def move_folder(path: str, target: str) -> None:
    """Renames a folder. S3 cannot rename, so there every file is copied before any is removed.

    fsspec's `mv` is of no use here, since it takes a name such as `run[1]` for a pattern.
    """
    with _explained("move", path):
        if not is_remote(path):
            os.rename(absolute(path), absolute(target))
            return
        files = list_files(path)
        for file in files:
            copy_remote(file, target + file.removeprefix(path))
    for file in files:
        remove_file(file)


def remove_folder_if_empty(path: str) -> None:
    if not is_remote(path):
        with suppress(OSError):
            os.rmdir(absolute(path))


def sync(local: str | os.PathLike[str]) -> None:
    """Forces a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(absolute(local), os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def lock(local: str | os.PathLike[str]) -> Iterator[None]:
    """Holds the kernel's lock on a file or a folder. The lock ends with the process, however that ends.

    Raises `BlockingIOError` if another process has it, and another `OSError` on a file system without locks. The lock
    is on the thing itself, so no file is left behind, and a copy is not locked.
    """
    descriptor = os.open(local, os.O_RDONLY)
    try:
        if not filelock.lock_descriptor(descriptor, blocking=False):
            raise BlockingIOError(f"{local} is locked")
        yield
    finally:
        with suppress(OSError):
            filelock.unlock_descriptor(descriptor)  # closing is not enough if a forked child has a copy
        os.close(descriptor)


def _locate(path: str, attempts: int = _READ_ATTEMPTS) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns the file system that holds a path, and the path as that file system's listings spell it."""
    if not is_remote(path):
        # The path is made absolute, or fsspec would take a name such as `local:run` for an address.
        return fsspec.filesystem("file"), absolute(path)
    retries = {"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS") or attempts)}
    try:
        filesystem = fsspec.filesystem(
            "s3",
            # botocore reads these variables too, but fsspec would go on using a client that it made for another value.
            endpoint_url=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
            config_kwargs={"retries": retries},
            use_listings_cache=False,  # other ranks and other runs write here too
        )
    except ImportError:
        raise StorageError("s3:// paths need s3fs. Install it with: pip install 'llmft[s3]'") from None
    # s3fs retries neither a refused connection nor a 503, so botocore must. s3fs's attempts would multiply botocore's,
    # by 25 for a read, and an endpoint that hangs up or stays silent would show only after many minutes.
    filesystem.retries = 1
    return filesystem, path.removeprefix(_S3)


def _entry(path: str, info: dict[str, Any]) -> Entry:
    return Entry(posixpath.basename(path.rstrip("/")), info["type"] == "directory", info["size"])


def _again_if_cut_off(path: str, read: Callable[[], _Data]) -> _Data:
    """Repeats a remote read whose connection breaks in mid-answer, which botocore's attempts do not cover.

    s3fs can do this too, but only with the attempts that `_locate` has to turn off.
    """
    if not is_remote(path):
        return read()
    # These two packages come with the `s3` extra.
    from aiohttp import ClientPayloadError
    from botocore.exceptions import IncompleteReadError, ResponseStreamingError

    for _ in range(_READ_ATTEMPTS - 1):
        with suppress(ClientPayloadError, IncompleteReadError, ResponseStreamingError):
            return read()
    return read()


@contextmanager
def _explained(verb: str, path: str) -> Iterator[None]:
    """Turns an error of the file system or the S3 client into a `StorageError` that names the path and a fix."""
    try:
        yield
    except Exception as error:
        from_s3_client = type(error).__module__.partition(".")[0] in ("botocore", "aiobotocore", "aiohttp", "fsspec")
        if not isinstance(error, OSError) and not from_s3_client:
            raise
        raise _explain(verb, path, error) from error


def _explain(verb: str, path: str, error: Exception) -> StorageError:
    start = f"cannot {verb} {path}"
    reason = (error.strerror if isinstance(error, OSError) else None) or str(error).rstrip(".")
    s3_code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    is_bucket = path.startswith(_S3) and "/" not in path.removeprefix(_S3).rstrip("/")
    if s3_code == "NoSuchBucket" or (is_bucket and isinstance(error, FileNotFoundError)):
        bucket = path.removeprefix(_S3).partition("/")[0]
        return StorageError(
            f"{start}: the bucket '{bucket}' does not exist. Check its spelling, or create it; llmft never does."
        )
    if isinstance(error, FileNotFoundError | NotADirectoryError) and verb not in ("write", "create"):
        return MissingFile(f"{start}: it does not exist.")
    if not is_remote(path):
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        advice = " Free some space, or use another disk." if is_full else ""
        return StorageError(f"{start}: {reason}.{advice}")
    if re.search("Credential|Profile|Token", type(error).__name__):
        fix = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or run `aws configure`."
    elif isinstance(error, PermissionError):
        fix = "Check your AWS credentials, and that they may list, read and write there."
    else:
        fix = "Check the path, the network, and AWS_ENDPOINT_URL if you set it."
    return StorageError(f"{start}: {reason}. {fix}")


def cache_root() -> Path:
    """The folder of llmft's caches on this machine."""
    return Path(os.environ.get("LLMFT_CACHE") or "~/.cache/llmft").expanduser()
