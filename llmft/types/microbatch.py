"""What goes into one forward pass, and what comes out."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class PackingRules:
    """How the model and its layout need examples laid out."""

    packed: bool = True
    shares_prefixes: bool = True
    shared_token_cost: float = 0.0
    """The memory cost of a shared-prefix token, relative to an ordinary token. It is not zero, because each sequence
    copies the prefix's keys and values."""
    whole_sequences: bool = False
    """Also run the tokens that predict no target, for a loss or a position encoding that depends on them."""
    length_multiple: int = 1
    pipeline_stages: int = 1
    most_examples: int | None = None
    """In one microbatch."""

    @property
    def same_shapes(self) -> bool:
        """Whether all of a step's microbatches have one shape, as a pipeline needs."""
        return self.pipeline_stages > 1

    @property
    def fewest_microbatches(self) -> int:
        return 2 * self.pipeline_stages if self.pipeline_stages > 1 else 1


@dataclass(frozen=True)
class Segment:
    """A run of a packed row's tokens. It sees itself causally, and all of the segments that lead up to it."""

    length: int
    ancestors: tuple[int, ...] = ()
    """The indices of the shared prefixes before it, first to last."""


@dataclass(frozen=True)
class AdapterSpan:
    """One adapter's stretch of a microbatch. The stretches follow each other, and the last takes in the padding."""

    adapter: int
    positions: int
    """Of the flattened rows."""
    predictions: int
    examples: int


@dataclass(frozen=True)
class WholeRow:
    predictions: int
    own: range
    """Which of them are this rank's. If none is, it still makes one, which is thrown away."""


@dataclass(frozen=True)
class Microbatch:
    """Either one packed row, described by `segments`, or right-padded rows with an `attention_mask`."""

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor | None
    segments: tuple[Segment, ...] | None
    sequences: int
    sequence_at: Tensor
    """For each position of the flattened rows, the first sequence that has it; -1 for padding."""

    predict_at: Tensor
    """The flat positions whose next token is needed. In order, and never empty."""
    labels: Tensor
    """The token that follows each of `predict_at`."""
    target_prediction: Tensor
    """For each target token of each sequence, its index into `predict_at`. Shared targets repeat an index."""
    target_sequence: Tensor
    """For each target token, the sequence that it belongs to, counted through the examples in order."""
    examples: tuple[int, ...]
    """The examples' places in their step. Empty in a microbatch that only keeps a rank in step with the others."""
    spans: tuple[AdapterSpan, ...] = ()
    part_of: "WholeRow | None" = None
    """Set under context parallelism, where the inputs, predictions and spans are only this rank's part."""

    def part(self, index: int, count: int) -> "Microbatch":
        """One of `count` equal stretches of a packed row, which must still be on the host."""
        if count == 1:
            return self
        width = self.input_ids.shape[1] // count
        start, stop = index * width, (index + 1) * width
        first, end = torch.searchsorted(self.predict_at, torch.tensor([start, stop])).tolist()
        predict_at, labels = self.predict_at[first:end] - start, self.labels[first:end]
        if first == end:
            predict_at = labels = torch.zeros(1, dtype=torch.long)
        edges = (torch.tensor([0, *(span.positions for span in self.spans)]).cumsum(0) - start).clamp(0, width)
        sizes = zip(edges.diff().tolist(), torch.searchsorted(predict_at, edges).diff().tolist(), strict=True)
        return dataclasses.replace(
            self,
            input_ids=self.input_ids[:, start:stop],
            position_ids=self.position_ids[:, start:stop],
            sequence_at=self.sequence_at[start:stop],
            predict_at=predict_at,
            labels=labels,
            spans=tuple(
                AdapterSpan(span.adapter, *size, span.examples) for span, size in zip(self.spans, sizes, strict=True)
            ),
            part_of=WholeRow(len(self.labels), range(first, end)),
        )

    def to(self, device: torch.device) -> "Microbatch":
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in self._tensors().items()}
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]

    def pinned(self) -> "Microbatch":
        pinned = {name: tensor.pin_memory() for name, tensor in self._tensors().items()}
        return dataclasses.replace(self, **pinned)  # type: ignore[arg-type]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


Outputs = dict[str, Tensor]
"""A head's outputs by name, in fp32. Each has one entry for each target token of a microbatch."""


@dataclass(frozen=True)
class Continuation:
    """One pass of generation: left-padded prompts, or each sample's latest token with the cache of those before."""

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor | None = None
    """Over the cached tokens too. None if nothing is padded."""
    cache: dict[str, Any] = field(default_factory=dict)
    """Under the name that the model gives it."""
