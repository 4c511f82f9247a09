"""Packs examples into one microbatch: a packed row in which shared prefixes stand once, or padded rows."""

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
from llmft.types.microbatch import AdapterSpan, Microbatch, PackingRules, Segment

SHORTEST_SHARED = 8  # a shorter run saves less than its own attention call costs

Ids = NDArray[np.int32]


@dataclass(frozen=True)
class _Node:
    """Tokens `start` to `stop` of all of `members`."""

    members: list[int]
    start: int
    stop: int
    ancestors: tuple[int, ...]


def common_prefix(first: Ids, second: Ids) -> int:
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


def computed_tokens(examples: Iterable[Sequences], rules: PackingRules) -> int:
    """The positions that a microbatch of these examples runs through the model, before rounding up."""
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
    """`at_least` is the smallest (rows, length). With no examples, the microbatch is all padding and has no weight."""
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
    places = [np.empty(len(tokens), np.int64) for tokens in inputs]  # where each sequence's tokens went
    starts = np.cumsum([0, *lengths]) if rules.packed else np.arange(rows + 1) * width
    for node, start in zip(nodes, starts, strict=False):
        span = np.arange(start, start + node.stop - node.start)
        ids[span] = inputs[node.members[0]][node.start : node.stop]
        positions[span], sequence_at[span] = np.arange(node.start, node.stop), node.members[0]
        for member in node.members:
            places[member][node.start : node.stop] = span

    segments, attention_mask = None, None
    if rules.packed:
        padding = [Segment(width - used)] if width > used else []
        segments = (*(Segment(node.stop - node.start, node.ancestors) for node in nodes), *padding)
    else:
        is_real = (sequence_at >= 0).reshape(rows, width)
        is_real[:, 0] = True  # a row that sees nothing would give NaN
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
        **predictions,
    )


def _spans(
    first_positions: dict[int, int], positions: int, predict_at: torch.Tensor, examples: Sequence[Sequences]
) -> tuple[AdapterSpan, ...]:
    counts, edges = Counter(example[0].adapter for example in examples), [*first_positions.values(), positions]
    predictions = np.diff(np.searchsorted(predict_at.numpy(), edges)).tolist()
    return tuple(
        AdapterSpan(adapter, stop - start, predicted, counts[adapter])
        for adapter, (start, stop), predicted in zip(first_positions, pairwise(edges), predictions, strict=True)
    )


def _input_of(sequence: Tokens, rules: PackingRules) -> Ids:
    """The last target and what follows it predict nothing, so they need not be run."""
    if rules.whole_sequences:
        return sequence.ids
    return sequence.ids[: len(sequence.ids) - 1 - int(sequence.is_target[::-1].argmax())]


def _prefix_tree(inputs: list[Ids], adapters: list[int], shares: bool) -> list[_Node]:
    """Each node is followed directly by its descendants. Inputs of different adapters share nothing.

    If each letter is a run of 8 tokens, the inputs `abc`, `abd` and `e` give four nodes: `ab` for inputs 0 and 1, then
    `c` and `d`, each with `ab` as its ancestor, and then `e`. That is 5 runs to compute instead of 7.
    """
    if not shares or not inputs:
        return [_Node([index], 0, len(tokens), ()) for index, tokens in enumerate(inputs)]
    order = sorted(range(len(inputs)), key=lambda index: (adapters[index], inputs[index].tobytes()))
    common = [common_prefix(inputs[left], inputs[right]) for left, right in pairwise(order)]
    nodes: list[_Node] = []
    # Sorted, the inputs that share a prefix are neighbours. Each entry is a range of them, with the tokens that
    # their ancestors already cover, and those ancestors.
    roots = [0, *accumulate(len(list(own)) for _, own in groupby(order, key=adapters.__getitem__))]
    pending: list[tuple[int, int, int, tuple[int, ...]]] = []
    pending += reversed([(first, end, 0, ()) for first, end in pairwise(roots)])
    while pending:
        first, end, depth, ancestors = pending.pop()
        is_alone = end - first == 1
        shared = len(inputs[order[first]]) if is_alone else min(common[first : end - 1])
        if shared - depth >= (1 if is_alone else SHORTEST_SHARED):
            nodes.append(_Node(order[first:end], depth, shared, ancestors))
            depth, ancestors = shared, (*ancestors, len(nodes) - 1)
        if not is_alone:
            forks = [first, *(index + 1 for index in range(first, end - 1) if common[index] == shared), end]
            pending += reversed([(left, right, depth, ancestors) for left, right in pairwise(forks)])
    return nodes


def _predictions(sequences: list[Tokens], places: list[NDArray[np.int64]]) -> dict[str, Any]:
    """A target that several sequences share, with all that leads up to it, is predicted once."""
    # A prediction is a place in the row and the token that follows it, here as the two halves of one integer.
    targets = [np.flatnonzero(sequence.is_target) for sequence in sequences]
    keys = [
        place[at - 1] << 32 | sequence.ids[at] for sequence, place, at in zip(sequences, places, targets, strict=True)
    ]
    unique, inverse = np.unique(np.concatenate(keys), return_inverse=True) if keys else (np.zeros(1), np.zeros(0))
    unique = unique.astype(np.int64)
    return {
        "predict_at": torch.from_numpy(unique >> 32),
        "labels": torch.from_numpy(unique & 0xFFFFFFFF),
        "target_prediction": torch.from_numpy(inverse).long(),
        "target_sequence": torch.from_numpy(np.repeat(np.arange(len(targets)), [len(at) for at in targets])).long(),
    }
