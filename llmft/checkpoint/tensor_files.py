"""Writes pieces of tensors to safetensors files, and reads any part of them back.

A piece's key is `<name>@<offset>`, and the file's metadata has the shapes of the whole tensors.
safetensors writes the files. They are read by byte range, which its own reader cannot do on S3.
"""

import itertools
import json
import math
from collections.abc import Iterable
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from llmft.errors import Damage
from llmft.io import storage
from llmft.types.shards import SAFETENSORS_DTYPES, Box, Shard, box_at, shape_of, within

FILE_BYTES = 256 * 2**20  # a file is built in memory, so this bounds what a save needs beyond its copy of the state
OTHER = "other"
"""The group of the hooks' tensors."""
# A gap of fewer bytes than these is cheaper to read than to skip.
_LOCAL_GAP = 4096
_REMOTE_GAP = 2**20


class HostPiece(NamedTuple):
    """A copy in CPU memory of a part of a tensor, which starts at `offset` in the whole."""

    name: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor


class StoredPiece(NamedTuple):
    """A part of a tensor as a file's header describes it. Its data starts at `first_byte` of `file`."""

    name: str
    whole_shape: list[int]
    offset: list[int]
    shape: list[int]
    dtype_code: str
    file: str
    first_byte: int

    @property
    def box(self) -> Box:
        return box_at(tuple(self.offset), tuple(self.shape))

    @property
    def dtype(self) -> torch.dtype:
        return SAFETENSORS_DTYPES[self.dtype_code]


def copy_to_host(tensors: dict[str, Shard]) -> list[HostPiece]:
    """Copies the pieces that this rank owns. A piece larger than a file is cut along its first dimension."""
    copies = []
    for name, shard in tensors.items():
        if not shard.is_owner:
            continue
        if 0 in shard.shape:
            dtype = shard.pieces[0].data.dtype if shard.pieces else torch.float32
            copies.append(HostPiece(name, shard.shape, (0,) * len(shard.shape), torch.empty(shard.shape, dtype=dtype)))
        for piece in shard.pieces:
            data = piece.data.detach()
            offset = tuple(side.start for side in piece.box)
            if data.shape != shape_of(piece.box):
                raise ValueError(f"{name}: a piece of shape {tuple(data.shape)} does not fill its box {piece.box}")
            if not data.numel():
                continue
            parts = data.split(max(FILE_BYTES // data[0].nbytes, 1)) if data.ndim else (data,)
            for part in parts:
                copy = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)
                copies.append(HostPiece(name, shard.shape, offset, copy))
                offset = (offset[0] + len(part), *offset[1:]) if data.ndim else offset
    return copies


def group_of(name: str) -> str:
    prefix = name.partition("/")[0]
    return prefix if prefix in ("model", "optimizer", "objective") else OTHER


def into_files(pieces: list[HostPiece]) -> dict[tuple[str, int], list[HostPiece]]:
    """Sorts pieces into files. A file's key is its group, such as `model`, and its number within that group."""
    groups: dict[str, list[list[HostPiece]]] = {}
    filled: dict[str, int] = {}
    for piece in pieces:
        group = group_of(piece.name)
        if group not in groups or filled[group] + piece.data.nbytes > FILE_BYTES:
            groups.setdefault(group, []).append([])
            filled[group] = 0
        groups[group][-1].append(piece)
        filled[group] += piece.data.nbytes
    return {(group, number): file for group, files in groups.items() for number, file in enumerate(files)}


def serialize(pieces: list[HostPiece]) -> bytes:
    tensors = {f"{piece.name}@{','.join(map(str, piece.offset))}": piece.data for piece in pieces}
    shapes = {piece.name: piece.whole_shape for piece in pieces}
    return safetensors.torch.save(tensors, {"shapes": json.dumps(shapes)})


def read_header(checkpoint: str, file: str, size: int) -> list[StoredPiece]:
    path = storage.join(checkpoint, file)
    try:
        data_start = 8 + int.from_bytes(storage.read_ranges(path, [(0, 8)])[0], "little")
        if data_start > size:
            raise ValueError("its header is longer than the file")
        header = json.loads(storage.read_ranges(path, [(8, data_start)])[0])
        shapes = json.loads(header.pop("__metadata__")["shapes"])
        pieces = []
        for key, entry in header.items():
            name, _, place = key.rpartition("@")
            offset = [int(start) for start in place.split(",") if start]
            first_byte = data_start + entry["data_offsets"][0]
            piece = StoredPiece(name, shapes[name], offset, entry["shape"], entry["dtype"], file, first_byte)
            sides = zip(piece.box, piece.whole_shape, strict=True)
            if not all(0 <= side.start <= side.stop <= length for side, length in sides):
                raise ValueError(f"{key} lies outside its tensor")
            if not data_start <= first_byte <= size - math.prod(piece.shape) * piece.dtype.itemsize:
                raise ValueError(f"{key} lies outside the file")
            pieces.append(piece)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damage(f"{path} is not a tensor file of llmft ({type(error).__name__}: {error})") from None
    return pieces


def pieces_by_name(checkpoint: str, pieces: Iterable[StoredPiece]) -> dict[str, list[StoredPiece]]:
    """Groups pieces by tensor, and checks that they add up to it. Of copies of one piece, the first is used."""
    by_box: dict[str, dict[tuple[int, ...], StoredPiece]] = {}
    for piece in pieces:
        by_box.setdefault(piece.name, {}).setdefault((*piece.offset, *piece.shape), piece)
    by_name = {name: list(boxes.values()) for name, boxes in by_box.items()}
    for name, parts in by_name.items():
        if any(part.whole_shape != parts[0].whole_shape for part in parts):
            raise Damage(f"the files of {checkpoint} disagree on the shape of {name}")
        stored = sum(math.prod(part.shape) for part in parts)
        needed = math.prod(parts[0].whole_shape)
        if stored != needed:
            raise Damage(f"the files of {checkpoint} hold {stored} values of {name}, which has {needed}")
    return by_name


def read_box(checkpoint: str, piece: StoredPiece, box: Box) -> Tensor:
    """Reads a non-empty box of the whole tensor from the one piece that holds it, in few byte ranges.

    For columns 0 to 9 of a matrix, there is a gap between one row's wanted bytes and the next row's. If that gap is
    large, each row is a range of its own. If it is small, all rows are one range, and the columns are cut in memory.
    """
    path = storage.join(checkpoint, piece.file)
    # A scalar has no axes, so it is read as a vector of one value.
    inner = within(piece.box, box) if box else (slice(0, 1),)
    shape = piece.shape if box else [1]
    strides = [math.prod(shape[axis + 1 :]) * piece.dtype.itemsize for axis in range(len(shape))]
    gaps = [(size - length) * stride for size, length, stride in zip(shape, shape_of(inner), strides, strict=True)]
    min_gap = _REMOTE_GAP if storage.is_remote(path) else _LOCAL_GAP
    # Each index of the axes before `range_axis` gets one range. The axes after it are read whole, and sliced below.
    range_axis = max((axis for axis, gap in enumerate(gaps) if gap >= min_gap), default=0)
    ranges = []
    for index in itertools.product(*(range(side.start, side.stop) for side in inner[:range_axis])):
        row = piece.first_byte + sum(place * stride for place, stride in zip(index, strides, strict=False))
        side = inner[range_axis]
        stride = strides[range_axis]
        ranges.append((row + side.start * stride, row + side.stop * stride))
    data = bytearray().join(storage.read_ranges(path, ranges))
    if len(data) != sum(stop - start for start, stop in ranges):
        raise Damage(f"{path} was cut short while it was being read.")
    shape_read = (*shape_of(inner)[: range_axis + 1], *shape[range_axis + 1 :])
    values = torch.frombuffer(data, dtype=piece.dtype).view(*shape_read)
    return values[(..., *inner[range_axis + 1 :])].reshape(shape_of(box))
