"""The tensors of one forward pass."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Segment:
    """A run of a packed row's tokens. It sees itself causally, and all of the segments that lead up to it."""

    length: int
    ancestors: tuple[int, ...] = ()
    """The indices of the shared prefixes before it, first to last."""


@dataclass(frozen=True)
class Microbatch:
    """Either one packed row, described by `segments`, or right-padded rows with an `attention_mask`."""

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor | None
    segments: tuple[Segment, ...] | None
    multiplicity: Tensor
    """For each position of the flattened rows, the sequences that have it: 0 for padding, over 1 in a shared prefix."""

    predict_at: Tensor
    """The flat positions whose next token is needed. There is always at least one."""
    labels: Tensor
    """The token that follows each of `predict_at`."""
    target_prediction: Tensor
    """For each target token of each sequence, its index into `predict_at`. Shared targets repeat an index."""
    target_sequence: Tensor
    """For each target token, the sequence that it belongs to, counted through the examples in order."""
    examples: Tensor
    """The examples' indices in their data set. Empty in a zero-weight microbatch."""

    def to(self, device: torch.device) -> "Microbatch":
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in self._tensors().items()}
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]

    def pinned(self) -> "Microbatch":
        pinned = {name: tensor.pin_memory() for name, tensor in self._tensors().items()}
        return dataclasses.replace(self, **pinned)  # type: ignore[arg-type]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
