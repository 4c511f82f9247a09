"""Packs examples into one microbatch: either a single row that holds each shared prefix once, or padded rows."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from llmft.types.examples import Sequences, Tokens
from llmft.types.microbatch import AdapterSpan, ImageSpan, Microbatch, PackingRules, PassImages, Segment

SHORTEST_SHARED = 8  # in tokens; sharing a shorter prefix saves less than its extra attention call costs

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class _Node:
    """A node of the prefix tree: the tokens from `start` to `stop`, which all the sequences in `members` share."""

    members: list[int]
    start: int
    stop: int
    ancestors: tuple[int, ...]


def common_prefix(first: Ids, second: Ids) -> int:
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


def computed_tokens(examples: Iterable[Sequences], rules: PackingRules) -> int:
    """Counts the positions that a microbatch of these examples runs through the model, before rounding up."""
    sequences = [sequence for example in examples for sequence in example]
    inputs = [_input_of(sequence, rules) for sequence in sequences]
    if not rules.packed:
        return len(inputs) * max(map(len, inputs), default=0)
    nodes = _prefix_tree(inputs, [sequence.adapter for sequence in sequences], rules.shares_prefixes)
    return sum(node.stop - node.start for node in nodes)


def pack(
    examples: Sequence[Sequences],
    places_in_step: Iterable[int],
    rules: PackingRules,
    at_least: tuple[int, int] = (1, 1),
) -> Microbatch:
    """Builds the microbatch, with at least the (rows, length) of `at_least`.

    `places_in_step` has each example's index in its step. With no examples, the microbatch is all padding and adds
    nothing to the loss.
    """
    by_adapter = sorted(zip(examples, places_in_step, strict=True), key=lambda pair: pair[0][0].adapter)
    sequences = [sequence for example, _ in by_adapter for sequence in example]
    adapters = [sequence.adapter for sequence in sequences]
    inputs = [_input_of(sequence, rules) for sequence in sequences]
    nodes = _prefix_tree(inputs, adapters, rules.packed and rules.shares_prefixes)
    lengths = [node.stop - node.start for node in nodes]
    used = sum(lengths) if rules.packed else max(lengths, default=0)
    width = math.ceil(max(used, at_least[1], 2) / rules.length_multiple) * rules.length_multiple
    rows = 1 if rules.packed else max(len(sequences), at_least[0])

    ids, positions = np.zeros((2, rows * width), np.int64)
    sequence_at = np.full(rows * width, -1)
    places = [np.empty(len(tokens), np.int64) for tokens in inputs]  # each token's index in the flattened rows
    starts = np.cumsum([0, *lengths]) if rules.packed else np.arange(rows + 1) * width
    for node, start in zip(nodes, starts, strict=False):
        span = np.arange(start, start + node.stop - node.start)
        ids[span] = sequences[node.members[0]].ids[node.start : node.stop]
        positions[span] = np.arange(node.start, node.stop)
        sequence_at[span] = node.members[0]
        for member in node.members:
            places[member][node.start : node.stop] = span

    segments = None
    attention_mask = None
    if rules.packed:
        padding = [Segment(width - used)] if width > used else []
        segments = (*(Segment(node.stop - node.start, node.ancestors) for node in nodes), *padding)
    else:
        is_real = (sequence_at >= 0).reshape(rows, width)
        is_real[:, 0] = True  # attention over a fully masked row would give NaN
        attention_mask = torch.from_numpy(is_real).long()
    predictions = _predictions(sequences, places)
    first_positions: dict[int, int] = {}
    for node, start in zip(nodes, starts, strict=False):
        first_positions.setdefault(adapters[node.members[0]], int(start))
    return Microbatch(
        input_ids=torch.from_numpy(ids).view(rows, width),
        position_ids=torch.from_numpy(positions).view(rows, width),
        attention_mask=attention_mask,
        segments=segments,
        sequences=len(sequences),
        sequence_at=torch.from_numpy(sequence_at),
        examples=tuple(place for _, place in by_adapter),
        spans=_spans(first_positions, rows * width, predictions["predict_at"], examples),
        images=_images(sequences, nodes, starts.tolist(), ids.reshape(rows, width)),
        **predictions,
    )


def places_of_sequences(microbatch: Microbatch) -> list[NDArray[np.int64]]:
    """Where each sequence's tokens lie in a packed row. Each sequence must have a single target."""
    segments = microbatch.segments or ()
    edges = np.cumsum([0, *(segment.length for segment in segments)])
    last_tokens = microbatch.predict_at[microbatch.target_prediction].numpy()
    paths = [(*segments[last].ancestors, last) for last in np.searchsorted(edges, last_tokens, side="right") - 1]
    return [np.concatenate([np.arange(edges[index], edges[index + 1]) for index in path]) for path in paths]


def _spans(
    first_positions: dict[int, int], positions: int, predict_at: torch.Tensor, examples: Sequence[Sequences]
) -> tuple[AdapterSpan, ...]:
    """`first_positions` says where each adapter's tokens start in the flattened rows, which have `positions` in all."""
    counts = Counter(example[0].adapter for example in examples)
    edges = [*first_positions.values(), positions]
    predictions = np.diff(np.searchsorted(predict_at.numpy(), edges)).tolist()
    return tuple(
        AdapterSpan(adapter, stop - start, predicted, counts[adapter])
        for adapter, (start, stop), predicted in zip(first_positions, pairwise(edges), predictions, strict=True)
    )


def _images(sequences: list[Tokens], nodes: list[_Node], starts: list[int], ids: Ids) -> PassImages | None:
    """Locates the images in the rows. Each lies within one node, as sequences share all of an image or none of it."""
    if not any(sequence.images for sequence in sequences):
        return None
    # The nodes come depth first, so a node's descendants follow it without a gap.
    reaches: dict[int, int] = {}
    for index, node in enumerate(nodes):
        reaches |= dict.fromkeys((*node.ancestors, index), starts[index] + node.stop - node.start)
    spans = tuple(
        ImageSpan(image, starts[index] + image.start - node.start, reaches[index])
        for index, node in enumerate(nodes)
        for image in sequences[node.members[0]].images
        if node.start <= image.start < node.stop
    )
    return PassImages(spans, ids) if spans else None


def _input_of(sequence: Tokens, rules: PackingRules) -> Ids:
    """The tokens to run through the model. The last target and what follows it predict nothing, and are left out."""
    if rules.whole_sequences:
        return sequence.content
    return sequence.content[: len(sequence.ids) - 1 - int(sequence.is_target[::-1].argmax())]


def _prefix_tree(inputs: list[Ids], adapters: list[int], shares: bool) -> list[_Node]:
    """Lists the tree's nodes depth first. Inputs of different adapters share nothing.

    If each letter is a run of 8 tokens, the inputs `abc`, `abd` and `e` give four nodes: `ab` for inputs 0 and 1, then
    `c` and `d`, each with `ab` as its ancestor, and then `e`. That is 5 runs to compute instead of 7.
    """
    if not shares or not inputs:
        return [_Node([index], 0, len(tokens), ()) for index, tokens in enumerate(inputs)]
    order = sorted(range(len(inputs)), key=lambda index: (adapters[index], inputs[index].tobytes()))
    common = [common_prefix(inputs[left], inputs[right]) for left, right in pairwise(order)]
    nodes: list[_Node] = []
    # After sorting, the inputs that share a prefix are neighbours. Each adapter's inputs form a separate tree.
    adapter_edges = [0, *accumulate(len(list(group)) for _, group in groupby(order, key=adapters.__getitem__))]
    # An entry of this stack is a range of `order`, the number of tokens that its ancestors cover, and those ancestors.
    pending: list[tuple[int, int, int, tuple[int, ...]]] = []
    pending += reversed([(first, end, 0, ()) for first, end in pairwise(adapter_edges)])
    while pending:
        first, end, depth, ancestors = pending.pop()
        is_alone = end - first == 1
        shared = len(inputs[order[first]]) if is_alone else min(common[first : end - 1])
        if shared - depth >= (1 if is_alone else SHORTEST_SHARED):
            nodes.append(_Node(order[first:end], depth, shared, ancestors))
            depth = shared
            ancestors = (*ancestors, len(nodes) - 1)
        if not is_alone:
            forks = [first, *(index + 1 for index in range(first, end - 1) if common[index] == shared), end]
            pending += reversed([(left, right, depth, ancestors) for left, right in pairwise(forks)])
    return nodes


def _predictions(sequences: list[Tokens], places: list[NDArray[np.int64]]) -> dict[str, Any]:
    """The microbatch's fields for its predictions. A target that sequences share, prefix and all, is predicted once."""
    # A prediction is an index in the flattened rows and the token that follows it. Both go into one integer, as its
    # high and low halves, so that `np.unique` can sort them and merge the duplicates.
    targets = [np.flatnonzero(sequence.is_target) for sequence in sequences]
    keys = []
    for sequence, token_places, target_indices in zip(sequences, places, targets, strict=True):
        keys.append(token_places[target_indices - 1] << 32 | sequence.ids[target_indices])
    unique, inverse = np.unique(np.concatenate(keys), return_inverse=True) if keys else (np.zeros(1), np.zeros(0))
    unique = unique.astype(np.int64)
    return {
        "predict_at": torch.from_numpy(unique >> 32),
        "labels": torch.from_numpy(unique & 0xFFFFFFFF),
        "target_prediction": torch.from_numpy(inverse).long(),
        "target_sequence": torch.from_numpy(np.repeat(np.arange(len(targets)), list(map(len, targets)))).long(),
    }
