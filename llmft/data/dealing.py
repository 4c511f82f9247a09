"""Deals a step's examples to ranks and microbatches, so that the slowest rank finishes as early as it can."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, pairwise

from llmft.examples import Example
from llmft.microbatch import Format
from llmft.packing import SHORTEST_SHARED, common_prefix, computed_tokens

_PASS_OVERHEAD = 256  # what a pass costs however short it is, in tokens

Hand = list[int]
"""The places, in the step, of one microbatch's examples."""


def deal(examples: Sequence[Example], ranks: int, capacity: int, form: Format) -> list[list[Hand]]:
    """For each rank, equally many microbatches of at most `capacity` computed tokens. Some may be empty.

    One example is never split, so a preference pair that is over the capacity gets a microbatch to itself.
    """
    sizes = [computed_tokens([example], form) for example in examples]
    if form.same_shapes and not form.packed:  # every microbatch gets the most rows, at the longest length
        most = max(capacity // max(sizes), 1)
        form = replace(form, most_examples=min(most, form.most_examples or most))
    line = _Line(examples, sizes, form)

    def cost(hand: Hand) -> int:
        return computed_tokens((examples[place] for place in hand), form)

    def fits(hand: Hand, tokens: int) -> bool:
        shared = max(sum(len(sequence.ids) - 1 for place in hand for sequence in examples[place]) - tokens, 0)
        has_room = tokens + form.shared_token_cost * shared <= capacity
        return len(hand) <= 1 or (has_room and len(hand) <= (form.most_examples or len(hand)))

    def best_split(rounds: int) -> list[tuple[int, Hand]] | None:
        """Into `rounds` microbatches a rank, each with its tokens, largest first. None if they would not fit."""
        fitting = []
        for hands in (line.cut_into(rounds * ranks), _longest_first(sizes, rounds * ranks)):
            by_cost = sorted(((cost(hand), hand) for hand in hands), reverse=True)
            if len(hands) <= rounds * ranks and all(fits(hand, tokens) for tokens, hand in by_cost):
                fitting.append(by_cost)
        # Ranks wait for each other in every round under FSDP, so a round takes as long as its largest.
        return min(fitting, key=lambda split: (sum(t for t, _ in split[::ranks]), [h for _, h in split]), default=None)

    needed = len(line.cut(capacity))
    at_least = math.ceil(computed_tokens(examples, form) / capacity) if form.packed else needed
    fewest = max(math.ceil(min(at_least, needed) / ranks), form.fewest_microbatches)
    split_in = cache(best_split)
    rounds = next(filter(split_in, count(fewest)))  # one example in each microbatch always fits
    rounds = quickest_count(rounds, form.pipeline_stages, lambda n: split[0][0] if (split := split_in(n)) else math.inf)
    return _to_ranks([hand for _, hand in split_in(rounds) or ()], ranks, rounds)


def quickest_count(fewest: int, stages: int, largest_of: Callable[[int], float]) -> int:
    """How many microbatches a rank should run, given the tokens of the largest for each count.

    A pipeline idles while it fills and drains, for as long as `stages - 1` microbatches take. More and smaller ones
    shorten that, until each pass's overhead, repeated prefixes or padding to the longest example cost more.
    """

    def duration(microbatches: int) -> float:
        return (microbatches + stages - 1) * (largest_of(microbatches) + _PASS_OVERHEAD)

    best = fewest
    while stages > 1 and duration(2 * best) < duration(best):
        best *= 2
    return best


def _to_ranks(hands: list[Hand], ranks: int, rounds: int) -> list[list[Hand]]:
    """Back and forth, largest first, which evens out the ranks' totals."""
    hands = hands + [[] for _ in range(ranks * rounds - len(hands))]
    return [
        [hands[turn * ranks + (ranks - 1 - rank if turn % 2 else rank)] for turn in range(rounds)]
        for rank in range(ranks)
    ]


def _longest_first(sizes: list[int], hands: int) -> list[Hand]:
    """The most even split when there is little to share."""
    heap: list[tuple[int, int, Hand]] = [(0, index, []) for index in range(hands)]
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        tokens, index, hand = heap[0]
        hand.append(place)
        heapq.heapreplace(heap, (tokens + sizes[place], index, hand))
    return [hand for _, _, hand in heap]


class _Line:
    """The examples in an order in which neighbours go well together: by prefix when packed, by length when padded."""

    def __init__(self, examples: Sequence[Example], sizes: list[int], form: Format) -> None:
        self._sizes, self._form = sizes, form
        self._saving = dict.fromkeys(range(len(examples)), 0)
        if form.packed and form.shares_prefixes:
            self._order = sorted(range(len(examples)), key=lambda place: examples[place][0].ids.tobytes())
            for left, right in pairwise(self._order):
                shared = min(common_prefix(examples[left][0].ids, examples[right][0].ids), sizes[right] - 1)
                self._saving[right] = int(shared * (1 - form.shared_token_cost)) if shared >= SHORTEST_SHARED else 0
        else:
            self._order = sorted(range(len(examples)), key=lambda place: -sizes[place])

    def cut(self, capacity: int) -> list[Hand]:
        hands: list[Hand] = []
        tokens = 0
        for place in self._order:
            if hands:
                tokens += self._sizes[place] - self._saving[place] if self._form.packed else self._sizes[hands[-1][0]]
            if hands and tokens <= capacity and len(hands[-1]) != self._form.most_examples:
                hands[-1].append(place)
            else:
                hands.append([place])
                tokens = self._sizes[place]
        return hands

    def cut_into(self, hands: int) -> list[Hand]:
        """With the smallest capacity that needs no more than `hands` microbatches."""
        low, high = 1, len(self._sizes) * max(self._sizes)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if len(self.cut(middle)) <= hands else (middle + 1, high)
        return self.cut(low)
