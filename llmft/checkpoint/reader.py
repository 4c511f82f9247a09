"""Finds a checkpoint, proves that it is whole, and reads any part of any tensor, whatever layout wrote it."""

import json
import math
import os
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from llmft.checkpoint import catalog
from llmft.checkpoint.manifest import (
    MANIFEST,
    FileRecord,
    Manifest,
    RunState,
    first_problem,
    is_own_file,
    read_manifest,
    unpack_files,
)
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.checkpoint.tensor_files import StoredPiece, pieces_by_name, read_box, read_header
from llmft.checkpoint.upgrade import upgraded
from llmft.distributed.agreement import on_every_rank, on_first_rank
from llmft.distributed.topology import Channel
from llmft.errors import CheckpointError, Damage, did_you_mean
from llmft.io import console, storage
from llmft.types.shards import Box, Shard, overlap, shape_of, whole, within

WEIGHTS = "model/"
"""The names of a checkpoint's weights start with this."""
_ALONE = Channel()


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files have passed their checksums. Its tensors are read only when they are asked for."""

    path: str
    identity: RunIdentity
    progress: Progress
    recipe: dict[str, Any] = field(repr=False)
    tokenizer_files: dict[str, bytes] = field(repr=False)
    _pieces: dict[str, list[StoredPiece]] = field(repr=False)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(pieces[0].whole_shape) for name, pieces in self._pieces.items()}

    @cached_property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the saved weights, by their names in the PEFT or transformers model."""
        return {name.removeprefix(WEIGHTS): shape for name, shape in self.shapes.items() if name.startswith(WEIGHTS)}

    def read_weight(self, name: str) -> Tensor:
        return self.read(WEIGHTS + name)

    def read(self, name: str, box: Box | None = None) -> Tensor:
        """Reads a tensor, or one box of it, in the type that it was saved in."""
        shape = self._shape(name)
        box = whole(shape) if box is None else box
        values = torch.empty(shape_of(box), dtype=self._pieces[name][0].dtype, device="cpu")
        self._fill(name, box, values)
        return values

    def read_into(self, name: str, shard: Shard) -> None:
        if tuple(shard.shape) != self._shape(name):
            raise CheckpointError(
                f"{self.path}: {name} has the shape {self._shape(name)}, but this run needs {tuple(shard.shape)}. "
                "Use the model and LoRA settings that it was trained with."
            )
        for piece in shard.pieces:
            self._fill(name, piece.box, piece.data)

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise CheckpointError(f"{self.path} holds no tensor {name}.{did_you_mean(name, self.shapes)}")
        return self.shapes[name]

    @torch.no_grad()
    def _fill(self, name: str, box: Box, values: Tensor) -> None:
        parts = [(piece, part) for piece in self._pieces[name] if (part := overlap(piece.box, box)) is not None]
        if sum(math.prod(shape_of(part)) for _, part in parts) != math.prod(shape_of(box)):
            sides = ", ".join(f"{side.start}:{side.stop}" for side in box)
            raise CheckpointError(f"{self.path} does not cover {name}[{sides}]; its shape is {self.shapes[name]}.")
        for piece, part in parts:
            values[within(box, part)] = read_box(self.path, piece, part).to(values.device)


def open_checkpoint(source: str | os.PathLike[str], channel: Channel = _ALONE) -> Checkpoint:
    """Opens one checkpoint, or the newest whole one of a run folder. Every rank must call this."""
    path = storage.normalize(source)
    if on_first_rank(channel, lambda: _is_one_checkpoint(path)):
        try:
            return _open(path, channel)
        except Damage as damage:
            raise CheckpointError(
                f"the checkpoint is damaged: {damage}. Name the run's folder to use its newest whole checkpoint."
            ) from None
    if checkpoint := newest_checkpoint(path, channel):
        return checkpoint
    discarded = on_first_rank(channel, lambda: [slot.path for slot in catalog.discarded_slots(path)])
    fix = "Name a run's save_folder, or one of its ep*-ba* folders."
    if discarded:
        fix = f"A later run discarded those there; to use one anyway, name it, such as {discarded[0]}."
    raise CheckpointError(f"{path} holds no whole checkpoint. {fix}")


def newest_checkpoint(folder: str | os.PathLike[str], channel: Channel = _ALONE) -> Checkpoint | None:
    """Opens a run folder's newest whole checkpoint, and warns of each damaged one. Every rank must call this."""
    paths = on_first_rank(channel, lambda: [slot.path for slot in catalog.current_slots(storage.normalize(folder))])
    for path in paths:
        try:
            return _open(path, channel)
        except Damage as damage:
            console.warn(f"skipping the checkpoint {posixpath.basename(path)}: {damage}")
    return None


def read_state(path: str) -> RunState:
    """Reads a checkpoint's state without checking the checksums of its files, which takes long."""
    return _read_state(path, read_manifest(path))


def read_tokenizer_files(path: str) -> dict[str, bytes]:
    return _read_tokenizer_files(path, read_manifest(path))


def _is_one_checkpoint(path: str) -> bool:
    parent, name = posixpath.split(path)
    entry = storage.stat(path)
    if entry is None:
        siblings = [] if storage.is_remote(path) else [sibling.name for sibling in storage.list_folder(parent or ".")]
        raise CheckpointError(f"{path} does not exist.{did_you_mean(name, siblings)}")
    if not entry.is_folder:
        raise CheckpointError(f"{path} is a file. Name a run's save_folder, or one of its ep*-ba* folders.")
    names = [child.name for child in storage.list_folder(path)]
    if any(map(catalog.is_checkpoint_name, names)):
        return False
    return MANIFEST in names or any(map(is_own_file, names)) or catalog.is_checkpoint_name(name)


def _open(path: str, channel: Channel) -> Checkpoint:
    manifest = Manifest.model_validate(on_first_rank(channel, lambda: read_manifest(path).model_dump()))
    ranks = channel.group.size() if channel.group else 1
    largest_first = sorted(manifest.files, key=lambda name: (-manifest.files[name].size, name))

    def check_my_share() -> list[StoredPiece]:
        with ThreadPoolExecutor(4) as pool:
            checked = pool.map(
                lambda name: _check(path, name, manifest.files[name]), largest_first[channel.rank :: ranks]
            )
            return [piece for pieces in checked for piece in pieces]

    shares = on_every_rank(channel, check_my_share)
    pieces = sorted((StoredPiece(*piece) for share in shares for piece in share), key=lambda piece: piece.file)
    # Every rank reads these two files itself. Only a failure is shared, since what the ranks exchange must be JSON.
    described: list[Any] = []
    on_every_rank(
        channel, lambda: described.extend([_read_state(path, manifest), _read_tokenizer_files(path, manifest)])
    )
    state, tokenizer_files = described
    return Checkpoint(path, state.identity, state.progress, state.recipe, tokenizer_files, pieces_by_name(path, pieces))


def _check(checkpoint: str, name: str, record: FileRecord) -> list[StoredPiece]:
    """Compares one file with the manifest, and returns the pieces of tensors that it holds."""
    path = storage.join(checkpoint, name)
    entry = storage.stat(path)
    if entry is None or entry.is_folder:
        raise Damage(f"{path} is missing")
    if entry.size != record.size:
        raise Damage(f"{path} has {entry.size} bytes, not {record.size}")
    if storage.sha256(path) != record.sha256:
        raise Damage(f"{path} does not match its checksum")
    return read_header(checkpoint, name, record.size) if name.endswith(".safetensors") else []


def _read_state(checkpoint: str, manifest: Manifest) -> RunState:
    with _content_of(storage.join(checkpoint, manifest.state_file)) as content:
        return RunState.model_validate(upgraded(json.loads(content), manifest.format_version, checkpoint))


def _read_tokenizer_files(checkpoint: str, manifest: Manifest) -> dict[str, bytes]:
    with _content_of(storage.join(checkpoint, manifest.tokenizer_file)) as content:
        return unpack_files(content)


@contextmanager
def _content_of(path: str) -> Iterator[bytes]:
    """Yields a file's bytes. If the block fails to make sense of them, that is reported as damage."""
    try:
        yield storage.read_bytes(path)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        problem = first_problem(error) if isinstance(error, ValidationError) else error
        raise Damage(f"{path} is not as llmft writes it ({problem})") from None
