"""Keeps packed examples apart in the layers that carry state along a row: linear attention, Mamba and convolutions.

No mask reaches into such a mixer, so it runs on whole sequences, which are gathered from the row:

    the row         S S S | a a | b b | c c c         S is a shared prefix
    the mixer's     S S S a a,  S S S b b,  c c c     each token's output is then taken from its first copy
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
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
_SHORTEST_IN_BATCH = 7 / 8  # of its longest sequence; this bounds the padding


@dataclass(frozen=True)
class _Batches:
    """Calls of a mixer that together cover a packed row."""

    places: list[Tensor]
    """For each call, a matrix of the places in the row that its input is read from."""
    first_copies: Tensor
    """For each place in the row, where its output is among those of all calls, flattened and joined."""
    calls: list[Excerpt]


class PackedSequences:
    """The whole sequences of a packed row: each segment that no other continues, after its ancestors."""

    def __init__(self, segments: tuple[Segment, ...], device: torch.device) -> None:
        starts = [0, *accumulate(segment.length for segment in segments)]
        continued = {ancestor for segment in segments for ancestor in segment.ancestors}
        paths = [(*segment.ancestors, index) for index, segment in enumerate(segments) if index not in continued]
        places = [[place for index in path for place in range(starts[index], starts[index + 1])] for path in paths]
        self._places, self._device, self.tokens = sorted(places, key=len, reverse=True), device, starts[-1]

    @cached_property
    def one_by_one(self) -> _Batches:
        return self._batches([[places] for places in self._places])

    @cached_property
    def padded(self) -> _Batches:
        """Sequences of like length share a call. Padding follows the last token, so it changes nothing before it."""
        groups: list[list[list[int]]] = []
        for places in self._places:
            if not groups or len(places) < _SHORTEST_IN_BATCH * len(groups[-1][0]):
                groups.append([places])
            else:
                groups[-1].append(places + places[-1:] * (len(groups[-1][0]) - len(places)))
        return self._batches([sorted(group) for group in groups])  # in the row's order, as its adapters are

    @cached_property
    def end_to_end(self) -> tuple[_Batches, dict[str, Tensor]]:
        """One call for all, and the arguments that tell a kernel where each sequence starts."""
        in_order = sorted(self._places)
        joined = [place for places in in_order for place in places]
        return self._batches([[joined]]), sequence_boundaries(list(map(len, in_order)), self._device)

    def _batches(self, groups: list[list[list[int]]]) -> _Batches:
        # These are Python's lists up to here, because `llmft plan` gives tensors no values.
        first_copies: dict[int, int] = {}
        for index, place in enumerate(place for group in groups for places in group for place in places):
            first_copies.setdefault(place, index)
        *places, firsts = (
            torch.tensor(values).to(self._device, non_blocking=True)
            for values in (*groups, [first_copies[place] for place in range(self.tokens)])
        )
        calls = [Excerpt((len(group), len(group[0])), [at for own in group for at in own]) for group in groups]
        return _Batches(places, firsts, calls)


@dataclass
class _Current:
    """The row that a block is running on. It is None for padded rows, and in generation."""

    sequences: PackedSequences | None = None


def isolate_mixers(transformer: PreTrainedModel, kinds: Collection[str], kernels: Kernels) -> None:
    """Takes over each part of a block whose class has one of these names."""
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
    hidden, sequences = args[0] if args else kwargs["hidden_states"], current.sequences
    if sequences is None:
        return forwards.for_rows(hidden)(*args, **kwargs)
    boundaries: dict[str, Tensor] = {}
    if any(isinstance(value, PackedMask) for value in (*args, *kwargs.values())):
        forward, batches = forwards.for_rows(hidden), sequences.one_by_one
    elif forwards.take_boundaries(hidden):
        forward, (batches, boundaries) = forwards.with_kernels, sequences.end_to_end
    else:
        forward, batches = forwards.for_rows(hidden), sequences.padded

    # Each argument is gathered once for all calls: the backward of every gather allocates the whole row.
    each_args = zip(*(_for_each_call(value, sequences, batches) for value in args), strict=True)
    each_value = {name: _for_each_call(value, sequences, batches) for name, value in kwargs.items()}
    outputs = []
    for index, call in enumerate(batches.calls):
        own_kwargs = {name: values[index] for name, values in each_value.items()} | boundaries
        with running_on(call):
            outputs.append(forward(*next(each_args, ()), **own_kwargs))
    states = [(output[0] if isinstance(output, tuple) else output).flatten(0, 1) for output in outputs]
    row = select_rows(torch.cat(states), batches.first_copies)[None]
    return (row, *outputs[0][1:]) if isinstance(outputs[0], tuple) else row


def _for_each_call(value: Any, sequences: PackedSequences, batches: _Batches) -> list[Any]:
    """An argument that has an entry for each token of the row is gathered. Any other goes to each call as it is."""
    if isinstance(value, PackedMask):
        return [value.of_one_sequence(places.numel()) for places in batches.places]
    if isinstance(value, tuple) and value:
        return list(zip(*(_for_each_call(item, sequences, batches) for item in value), strict=True))
    if not isinstance(value, Tensor) or value.shape[:2] != (1, sequences.tokens):
        return [value] * len(batches.places)
    index = torch.cat([places.flatten() for places in batches.places])
    rows = select_rows(value[0], index).split([places.numel() for places in batches.places])
    return [part.unflatten(0, places.shape) for part, places in zip(rows, batches.places, strict=True)]
