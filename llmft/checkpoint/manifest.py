"""Defines the file names and the JSON files of a checkpoint. docs/reference/checkpoints.md describes the format."""

import base64
import hashlib
import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from llmft.checkpoint.state import Progress, RunIdentity
from llmft.errors import CheckpointError, Damage
from llmft.io import storage

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_STATE = "run_state"
_TOKENIZER = "tokenizer_files"
_OWN_FILE = re.compile(
    rf"(?:(?:{_STATE}|{_TOKENIZER})(?:\.take(\d+))?\.json|[a-z]+-rank\d{{5,}}-\d{{3,}}(?:\.take(\d+))?\.safetensors)"
)


class FileRecord(BaseModel):
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "FileRecord":
        return cls(size=len(data), sha256=hashlib.sha256(data).hexdigest())


class Manifest(BaseModel):
    """Lists a checkpoint's files. It is written last, so a folder without one is a save that did not finish."""

    format: Literal["llmft-checkpoint"]
    format_version: Literal[1, 2]
    files: dict[str, FileRecord]
    is_autosave: bool = False
    """Whether the checkpoint was saved only because time had passed. Such a one goes once a later one is whole."""

    @classmethod
    def of(cls, files: dict[str, Any], is_autosave: bool = False) -> "Manifest":
        return cls(format="llmft-checkpoint", format_version=2, files=files, is_autosave=is_autosave)

    @property
    def state_file(self) -> str:
        return next((name for name in self.files if name.startswith(_STATE)), "")

    @property
    def tokenizer_file(self) -> str:
        return next((name for name in self.files if name.startswith(_TOKENIZER)), "")

    @property
    def weight_digests(self) -> list[str]:
        """The checksums of the files that hold the model's weights, in an order that does not depend on their names."""
        return sorted(record.sha256 for name, record in self.files.items() if name.startswith("model-"))


class RunState(BaseModel):
    """The content of `run_state.json`."""

    identity: RunIdentity
    progress: Progress
    recipe: dict[str, Any]


def state_file(take: int) -> str:
    return _file_name(_STATE, take, "json")


def tokenizer_file(take: int) -> str:
    return _file_name(_TOKENIZER, take, "json")


def tensor_file(group: str, rank: int, number: int, take: int) -> str:
    return _file_name(f"{group}-rank{rank:05}-{number:03}", take, "safetensors")


def _file_name(stem: str, take: int, suffix: str) -> str:
    return f"{stem}.take{take}.{suffix}" if take > 1 else f"{stem}.{suffix}"


def next_take(names: list[str]) -> int:
    """Returns the number that the next save puts in its file names, given the names that are in the folder now.

    A second save into one folder uses new names, so that the old checkpoint stays whole until the manifest is replaced.

    >>> next_take([]), next_take(["run_state.json"]), state_file(2)
    (1, 2, 'run_state.take2.json')
    """
    matches = [match for name in names if (match := _OWN_FILE.fullmatch(name))]
    return 1 + max((int(match[1] or match[2] or 1) for match in matches), default=0)


def is_own_file(name: str) -> bool:
    """Returns whether a manifest could list this name. That is no proof that llmft wrote the file."""
    return bool(_OWN_FILE.fullmatch(name))


def read_manifest(checkpoint: str) -> Manifest:
    path = storage.join(checkpoint, MANIFEST)
    try:
        fields = json.loads(storage.read_bytes(path))
    except storage.MissingFile:
        raise Damage(f"{path} is missing, so the save did not finish") from None
    except (ValueError, RecursionError):
        raise Damage(f"{path} is not valid JSON") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this llmft reads up to version {FORMAT_VERSION}. "
            "Upgrade it with: pip install --upgrade llmft"
        )
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        raise Damage(f"{path} is not a manifest of llmft ({first_problem(error)})") from None
    for name in manifest.files:
        if not _OWN_FILE.fullmatch(name):
            raise Damage(f"{path} lists '{name}', which is not the name of a file in a checkpoint's own folder")
    if not (manifest.state_file and manifest.tokenizer_file):
        raise Damage(f"{path} does not list both {state_file(1)} and {tokenizer_file(1)}")
    return manifest


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, problem["loc"])), problem["msg"])))


_Packed = TypeAdapter(dict[str, Annotated[dict[Literal["text", "base64"], str], Field(min_length=1, max_length=1)]])


def pack_files(files: dict[str, bytes]) -> bytes:
    """Packs several files into one JSON object, with each file as text if it is UTF-8, and as base64 if not."""
    packed = {}
    for name, data in files.items():
        try:
            packed[name] = {"text": data.decode()}
        except UnicodeDecodeError:
            packed[name] = {"base64": base64.b64encode(data).decode()}
    return json.dumps(packed, ensure_ascii=False).encode()


def unpack_files(data: bytes) -> dict[str, bytes]:
    """Reverses `pack_files`. Raises `ValueError` for bad data, or a name that would lead out of the target folder."""
    files = {}
    for name, content in _Packed.validate_json(data).items():
        if "\\" in name or {"", ".", ".."} & set(name.split("/")):
            raise ValueError(f"'{name}' is not a path inside a folder")
        files[name] = content["text"].encode() if "text" in content else base64.b64decode(content["base64"])
    return files
