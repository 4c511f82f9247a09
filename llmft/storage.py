"""Files on local disks and on S3, named by plain strings.

Every failure is a `StorageError` that names the path. A file counts as missing only when the store says so. A refused
or broken connection is an error, so that nobody mistakes an outage for an empty folder.

fsspec serves both stores. A local path is treated apart only where fsspec's local file system falls short, as in
writing: it never syncs to disk, and it stages a file in the temporary folder, from where a move is not atomic.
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
from typing import Any, BinaryIO, cast

import filelock
import fsspec

from llmft.errors import StorageError

_S3 = "s3://"
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")
# botocore backs off exponentially. A wrong endpoint should show in seconds; a save should outlast a minute's outage.
_READ_ATTEMPTS, _WRITE_ATTEMPTS = 5, 11
_pinned_folders: list[str] = []


class MissingFile(StorageError):
    """The store answered, and has no such file."""


@dataclass(frozen=True)
class Entry:
    name: str
    is_folder: bool
    size: int


def is_remote(path: str) -> bool:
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
    """In the block, relative paths start where they do now. A reward may call `os.chdir` while a thread is saving."""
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
    """Whether two names lead to one file or folder, which need not exist."""
    if "://" in path or "://" in other:
        return path.rstrip("/") == other.rstrip("/")
    path, other = (os.path.realpath(absolute(normalize(name))) for name in (path, other))
    return path == other or (os.path.exists(path) and os.path.exists(other) and os.path.samefile(path, other))


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def stat(path: str) -> Entry | None:
    """What is at a path, following links."""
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
    """What lies directly in a folder, by name. A folder that is not there is empty, as it is on S3."""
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
    """The paths of all files below a folder, sorted."""
    paths = []
    for entry in list_folder(folder):
        paths += list_files(join(folder, entry.name)) if entry.is_folder else [join(folder, entry.name)]
    return sorted(paths)


def glob(pattern: str) -> list[str]:
    """The paths of the files that match, sorted. `**` spans folders."""
    if not is_remote(pattern):  # unlike fsspec's glob, this follows links and leaves hidden files out, as a shell does
        return sorted(path for path in local_glob.glob(pattern, recursive=True) if os.path.isfile(path))
    # fsspec's glob finds nothing where it should report a missing bucket or a refusal.
    stat(posixpath.dirname(re.split(r"[*?\[]", pattern)[0]))
    with _explained("list", pattern):
        found = _s3().glob(pattern, detail=True)
    return sorted(_S3 + name for name, info in found.items() if info["type"] == "file" and not name.endswith("/"))


@contextmanager
def open_file(path: str) -> Iterator[BinaryIO]:
    """A seekable file for reading. Any `OSError` in the block is reported as this file's."""
    with _explained("read", path):
        filesystem, location = _locate(path)
        with filesystem.open(location, "rb") as file:
            yield cast(BinaryIO, file)


def read_bytes(path: str) -> bytes:
    with _explained("read", path):
        filesystem, location = _locate(path)
        read = partial(filesystem.cat_file, location, max_concurrency=1)  # one request, so one version of an object
        return cast(bytes, _again_if_cut_off(read) if is_remote(path) else read())


def read_ranges(path: str, ranges: list[tuple[int, int]]) -> list[bytes]:
    """The bytes from each start to its stop."""
    if is_remote(path):
        starts, stops = [start for start, _ in ranges], [stop for _, stop in ranges]
        with _explained("read", path):
            read = partial(_s3().cat_ranges, [path] * len(ranges), starts, stops, batch_size=16, on_error="raise")
            return list(_again_if_cut_off(read))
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
        read = partial(file.read, 2**22)
        while block := _again_if_cut_off(read) if is_remote(path) else read():
            digest.update(block)
    return digest.hexdigest()


def make_folder(path: str) -> None:
    """Make a folder and its parents. S3 has no folders, so there this only checks that the bucket exists."""
    if is_remote(path):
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
    """Replace a file in one step. Once this returns, the file survives a power cut."""
    if is_remote(path):
        with _explained("write", path):
            _s3(_WRITE_ATTEMPTS).pipe_file(path, data)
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


def intended_name(name: str) -> str | None:
    """If a file is what a killed `write_bytes` left behind, the name that it was to get."""
    match = _PARTIAL.fullmatch(name)
    return match[1] if match else None


def upload(local: str, path: str) -> None:
    with _explained("write", path):
        _s3(_WRITE_ATTEMPTS).put_file(local, path)


def copy_remote(path: str, target: str) -> None:
    """Within S3, which copies without sending the bytes here."""
    with _explained("write", target):
        _s3(_WRITE_ATTEMPTS).cp_file(path, target)


def download(path: str, local: str) -> None:
    make_folder(os.path.dirname(local))
    with _explained("read", path):
        _s3().get_file(path, local)


def remove_file(path: str) -> None:
    with suppress(MissingFile), _explained("remove", path):
        filesystem, location = _locate(path, _WRITE_ATTEMPTS)
        filesystem.rm_file(location)
        if not is_remote(path):
            sync(os.path.dirname(absolute(path)))


def move_folder(path: str, target: str) -> None:
    """S3 cannot rename, so there every file is copied before any is removed."""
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
    """Force a file, or a folder's list of names, onto the disk."""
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
    """Hold the kernel's lock on a file or a folder, which ends with the process however that ends.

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
    """The file system that holds a path, and the path as that file system's listings spell it."""
    if is_remote(path):
        return _s3(attempts), path.removeprefix(_S3)
    # Absolute, or fsspec would take a name such as `local:run` for an address.
    return fsspec.filesystem("file"), absolute(path)


def _entry(path: str, info: dict[str, Any]) -> Entry:
    return Entry(posixpath.basename(path.rstrip("/")), info["type"] == "directory", info["size"])


def _s3(attempts: int = _READ_ATTEMPTS) -> Any:
    try:
        import s3fs
    except ImportError:
        raise StorageError("s3:// paths need s3fs. Install it with: pip install 'llmft[s3]'") from None
    retries = {"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS") or attempts)}
    filesystem = s3fs.S3FileSystem(
        endpoint_url=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
        config_kwargs={"retries": retries},
        use_listings_cache=False,  # other ranks and other runs write here too
    )
    filesystem.retries = 1  # its own attempts would multiply botocore's
    return filesystem


def _again_if_cut_off(read: Callable[[], Any]) -> Any:
    """botocore's attempts end once an answer has begun, and do not cover a connection that breaks after that."""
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
