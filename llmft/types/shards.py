"""Describes which part of a whole tensor a rank holds. Layouts, weight loading and checkpoints all use these types."""

from dataclasses import dataclass

import torch
from torch import Tensor

SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

Box = tuple[slice, ...]
"""A rectangular part of a tensor: one slice with a start and a stop for each dimension."""


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_at(offset: tuple[int, ...], shape: tuple[int, ...]) -> Box:
    """The box of this shape whose first element is at `offset`.

    >>> box_at((4, 0), (2, 8))
    (slice(4, 6, None), slice(0, 8, None))
    """
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def overlap(first: Box, second: Box) -> Box | None:
    """The part that is in both boxes, or None if it is empty.

    >>> overlap((slice(0, 6),), (slice(4, 8),))
    (slice(4, 6, None),)
    """
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return box if all(side.start < side.stop for side in box) else None


def within(outer: Box, inner: Box) -> Box:
    """Converts `inner` into an index for a tensor that holds only `outer`.

    On a rank that holds rows 4 to 7, rows 5 and 6 of the whole tensor are the local rows 1 and 2:

    >>> within((slice(4, 8),), (slice(5, 7),))
    (slice(1, 3, None),)
    """
    return tuple(
        slice(side.start - origin.start, side.stop - origin.start) for origin, side in zip(outer, inner, strict=True)
    )


@dataclass(frozen=True)
class Piece:
    box: Box
    """Where `data` lies in the whole tensor."""
    data: Tensor
    """A view of the rank's own storage, so writing to it fills the model. It may be strided, and on any device."""


@dataclass(frozen=True)
class Shard:
    """This rank's part of one tensor. It has no pieces when the rank holds nothing of it."""

    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    pieces: tuple[Piece, ...]
    is_owner: bool = True
    """Of the ranks that hold the same pieces, exactly one is the owner: it saves them and counts them in norms."""

    @classmethod
    def of_whole(cls, tensor: Tensor, is_owner: bool = True) -> "Shard":
        return cls(tuple(tensor.shape), (Piece(whole(tuple(tensor.shape)), tensor),), is_owner)
