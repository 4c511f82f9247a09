"""Keeps packed examples apart in the layers that carry state along a row: linear attention, Mamba and convolutions.

No attention mask reaches into such a layer, called a mixer, so it runs on whole sequences that are gathered from the
row:

    the packed row      S S S | a a | b b | c c c         S is a shared prefix
    the mixer's input   S S S a a,  S S S b b,  c c c     each token's output is then taken from its first copy
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmft.model.forward.attention import PackedMask, current_segments
from llmft.model.forward.fp32_sums import select_rows
from llmft.model.forward.mixer_kernels import MixerForwards, sequence_boundaries
from llmft.model.forward.token_spans import Excerpt, running_on
from llmft.model.kernels import Kernels
from llmft.model.loading.structure import block_list
from llmft.types.microbatch import Segment

_ARGUMENT = "packed_sequences"
_SHORTEST_IN_BATCH = 7 / 8  # as a share of the batch's longest sequence; this bounds the padding


@dataclass(frozen=True)
class _Batches:
    """Calls of a mixer that together cover a packed row."""

    places: list[Tensor]
    """For each call, a matrix of the indices in the packed row that its input is read from."""
    first_copies: Tensor
    """For each token of the row, the index of its output among the flattened and concatenated outputs of all calls."""
    calls: list[Excerpt]


class PackedSequences:
    """The whole sequences of a packed row. Each is a segment that no other continues, preceded by its ancestors."""

    def __init__(self, segments: tuple[Segment, ...], device: torch.device) -> None:
        starts = [0, *accumulate(segment.length for segment in segments)]
        continued = {ancestor for segment in segments for ancestor in segment.ancestors}
        paths = [(*segment.ancestors, index) for index, segment in enumerate(segments) if index not in continued]
        places = [[place for index in path for place in range(starts[index], starts[index + 1])] for path in paths]
        self._places = sorted(places, key=len, reverse=True)
        self._device = device
        self.tokens = starts[-1]

    @cached_property
    def one_by_one(self) -> _Batches:
        return self._batches([[places] for places in self._places])

    @cached_property
    def padded(self) -> _Batches:
        """Sequences of similar length share a call. Padding comes after the last token, so it changes no output."""
        groups: list[list[list[int]]] = []
        for places in self._places:
            if not groups or len(places) < _SHORTEST_IN_BATCH * len(groups[-1][0]):
                groups.append([places])
            else:
                groups[-1].append(places + places[-1:] * (len(groups[-1][0]) - len(places)))
        # Each group is sorted back into the row's order, which is also the order of the adapters' spans.
        return self._batches([sorted(group) for group in groups])

    @cached_property
    def end_to_end(self) -> tuple[_Batches, dict[str, Tensor]]:
        """One call for all sequences, and the arguments that tell a kernel where each sequence starts."""
        in_order = sorted(self._places)
        joined = [place for places in in_order for place in places]
        return self._batches([[joined]]), sequence_boundaries(list(map(len, in_order)), self._device)

    def _batches(self, groups: list[list[list[int]]]) -> _Batches:
        # The indices are worked out in Python lists, because tensors have no values in `llmft plan`.
        flat_groups = [[place for places in group for place in places] for group in groups]
        first_copies: dict[int, int] = {}
        for index, place in enumerate(chain.from_iterable(flat_groups)):
            first_copies.setdefault(place, index)
        inputs = [torch.tensor(group).to(self._device, non_blocking=True) for group in groups]
        firsts = torch.tensor([first_copies[place] for place in range(self.tokens)]).to(self._device, non_blocking=True)
        calls = [Excerpt((len(group), len(group[0])), flat) for group, flat in zip(groups, flat_groups, strict=True)]
        return _Batches(inputs, firsts, calls)


@dataclass
class _Current:
    """Holds the packed row that a block is running on. `sequences` is None for padded rows, and in generation."""

    sequences: PackedSequences | None = None


def isolate_mixers(transformer: PreTrainedModel, kinds: Collection[str], kernels: Kernels) -> None:
    """Replaces the forward of each part of a block whose class name is in `kinds`."""
    latest: dict[tuple[Segment, ...], PackedSequences] = {}

    def add_row(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # As one of the block's arguments, the row comes back when the block is recomputed, however much later.
        if (segments := current_segments()) and segments not in latest:
            latest.clear()
            latest[segments] = PackedSequences(segments, (args[0] if args else kwargs["hidden_states"]).device)
        return args, kwargs | {_ARGUMENT: latest.get(segments)}

    for block in block_list(transformer):
        if mixers := [part for part in block.children() if type(part).__name__ in kinds]:
            current = _Current()
            block.register_forward_pre_hook(add_row, with_kwargs=True)
            block.forward = partial(_run_block, current, block.forward)
            for mixer in mixers:
                mixer.forward = partial(_run_mixer, current, MixerForwards(mixer, kernels))


def _run_block(current: _Current, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    current.sequences = kwargs.pop(_ARGUMENT, None)
    return forward(*args, **kwargs)


@torch.compiler.disable  # the calls depend on the row
def _run_mixer(current: _Current, forwards: MixerForwards, *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs["hidden_states"]
    sequences = current.sequences
    if sequences is None:
        return forwards.for_rows(hidden)(*args, **kwargs)
    boundaries: dict[str, Tensor] = {}
    if any(isinstance(value, PackedMask) for value in (*args, *kwargs.values())):
        forward = forwards.for_rows(hidden)
        batches = sequences.one_by_one
    elif forwards.accepts_boundaries(hidden):
        forward = forwards.with_kernels
        batches, boundaries = sequences.end_to_end
    else:
        forward = forwards.for_rows(hidden)
        batches = sequences.padded

    # Each argument is gathered once for all calls: the backward of every gather allocates the whole row.
    args_by_call = zip(*(_for_each_call(value, sequences, batches) for value in args), strict=True)
    kwarg_values = {name: _for_each_call(value, sequences, batches) for name, value in kwargs.items()}
    outputs = []
    for index, call in enumerate(batches.calls):
        call_kwargs = {name: values[index] for name, values in kwarg_values.items()} | boundaries
        with running_on(call):
            outputs.append(forward(*next(args_by_call, ()), **call_kwargs))
    states = [(output[0] if isinstance(output, tuple) else output).flatten(0, 1) for output in outputs]
    row = select_rows(torch.cat(states), batches.first_copies)[None]
    return (row, *outputs[0][1:]) if isinstance(outputs[0], tuple) else row


def _for_each_call(value: Any, sequences: PackedSequences, batches: _Batches) -> list[Any]:
    """An argument's value for each call. One with an entry for each token is gathered, and any other is repeated."""
    if isinstance(value, PackedMask):
        return [value.of_one_sequence(places.numel()) for places in batches.places]
    if isinstance(value, tuple) and value:
        return list(zip(*(_for_each_call(item, sequences, batches) for item in value), strict=True))
    if not isinstance(value, Tensor) or value.shape[:2] != (1, sequences.tokens):
        return [value] * len(batches.places)
    index = torch.cat([places.flatten() for places in batches.places])
    rows = select_rows(value[0], index).split([places.numel() for places in batches.places])
    return [part.unflatten(0, places.shape) for part, places in zip(rows, batches.places, strict=True)]
