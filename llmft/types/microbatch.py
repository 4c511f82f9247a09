"""The inputs and outputs of one forward pass. `engine/packing.py` builds a microbatch from examples."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmft.types.examples import Image

Outputs = dict[str, Tensor]
"""A head's outputs by name, in fp32. Each has one entry for each target token of a microbatch."""


@dataclass(frozen=True)
class PackingRules:
    """What the model and its parallel layout require of a microbatch."""

    packed: bool = True
    """Whether the sequences are concatenated into one row. Otherwise each sequence gets a padded row."""
    shares_prefixes: bool = True
    shared_token_cost: float = 0.0
    """The memory cost of a shared-prefix token, relative to an ordinary token. It is not zero, because each sequence
    copies the prefix's keys and values."""
    whole_sequences: bool = False
    """Whether to also run the tokens that predict no target, for a loss or position encoding that depends on them."""
    length_multiple: int = 1
    pipeline_stages: int = 1
    most_examples: int | None = None
    """The limit on the number of examples in one microbatch."""

    @property
    def same_shapes(self) -> bool:
        """Whether all of a step's microbatches have one shape, as a pipeline needs."""
        return self.pipeline_stages > 1

    @property
    def fewest_microbatches(self) -> int:
        return 2 * self.pipeline_stages if self.pipeline_stages > 1 else 1


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of a packed row. They attend causally to each other, and to all of their ancestors' tokens."""

    length: int
    ancestors: tuple[int, ...] = ()
    """The indices of the segments that make up its shared prefix, from first to last."""


@dataclass(frozen=True)
class AdapterSpan:
    """One adapter's tokens in a microbatch. The spans follow each other, and the last one includes the padding."""

    adapter: int
    positions: int
    """The number of positions that the span covers in the flattened rows."""
    predictions: int
    examples: int


@dataclass(frozen=True)
class WholeRow:
    """Under context parallelism, where one rank's predictions lie among those of the whole row."""

    predictions: int
    local: range
    """The indices of this rank's predictions. A rank that has none still makes one, which is thrown away."""


class ImageSpan(NamedTuple):
    """Where an image lies in the flattened rows of a pass."""

    image: Image
    start: int
    reach: int
    """The index at which the sequences that contain the image end. The image may shift the positions up to there."""


@dataclass(frozen=True)
class PassImages:
    """The images of a pass, in the order of their tokens. This stays on the host."""

    spans: tuple[ImageSpan, ...]
    ids: NDArray[np.int64]
    """The token ids of all rows."""
    first_token: int = 0
    """Under context parallelism, where this rank's part of the row starts."""


@dataclass(frozen=True)
class Microbatch:
    """Either one packed row, described by `segments`, or right-padded rows with an `attention_mask`."""

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor | None
    segments: tuple[Segment, ...] | None
    sequences: int
    sequence_at: Tensor
    """For each position of the flattened rows, the index of the first sequence that contains it, or -1 for padding."""

    predict_at: Tensor
    """The positions in the flattened rows whose next token is predicted. They are sorted, and there is at least one."""
    labels: Tensor
    """The token that follows each of `predict_at`."""
    target_prediction: Tensor
    """For each target token of each sequence, its index into `predict_at`. Shared targets repeat an index."""
    target_sequence: Tensor
    """For each target token, the sequence that it belongs to, counted through the examples in order."""
    examples: tuple[int, ...]
    """The examples' indices in their step. It is empty if the microbatch only keeps a rank in step with the others."""
    spans: tuple[AdapterSpan, ...] = ()
    part_of: "WholeRow | None" = None
    """Set under context parallelism, where the inputs, predictions and spans are only this rank's part."""
    images: PassImages | None = None

    def part(self, index: int, count: int) -> "Microbatch":
        """Returns part `index` of `count` equal parts of a packed row. The microbatch must still be on the host."""
        if count == 1:
            return self
        width = self.input_ids.shape[1] // count
        start = index * width
        stop = (index + 1) * width
        first, end = torch.searchsorted(self.predict_at, torch.tensor([start, stop])).tolist()
        predict_at = self.predict_at[first:end] - start
        labels = self.labels[first:end]
        if first == end:
            predict_at = labels = torch.zeros(1, dtype=torch.long)
        # Each adapter's span is clipped to this part, and its positions and predictions are counted again.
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
            images=self.images and dataclasses.replace(self.images, first_token=start),
        )

    def to(self, device: torch.device) -> "Microbatch":
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in _tensors_of(self).items()}
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]

    def pinned(self) -> "Microbatch":
        pinned = {name: tensor.pin_memory() for name, tensor in _tensors_of(self).items()}
        return dataclasses.replace(self, **pinned)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Continuation:
    """The inputs of a generation pass: left-padded prompts, or each sample's latest token with the key-value cache."""

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor | None = None
    """The mask covers the cached tokens too. It is None if nothing is padded."""
    cache: dict[str, Any] = field(default_factory=dict)
    """The cache, under the name of the keyword argument by which the model takes it."""
    images: PassImages | None = None

    def to(self, device: torch.device) -> "Continuation":
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in _tensors_of(self).items()}
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]


def _tensors_of(inputs: Microbatch | Continuation) -> dict[str, Tensor]:
    return {name: value for name, value in vars(inputs).items() if isinstance(value, Tensor)}
