"""From a step's examples to this rank's microbatches.

Deals a step's examples to ranks and microbatches, so that the slowest rank finishes as early as it can.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, pairwise

from llmft.distributed.device import can_pin
from llmft.distributed.topology import Topology
from llmft.engine.packing import SHORTEST_SHARED, common_prefix, computed_tokens, pack
from llmft.types.examples import Example, Sequences
from llmft.types.microbatch import Microbatch, PackingRules


@dataclass(frozen=True)
class Batcher:
    topology: Topology
    rules: PackingRules
    capacity: int
    """The most tokens in a microbatch."""

    def batch(self, examples: Sequence[Example]) -> list[Microbatch]:
        sequences = [example.sequences for example in examples]
        bins = deal(sequences, self.topology.degrees.data, self.capacity, self.rules)[self.topology.data_rank]
        dealt = [[sequences[place] for place in places] for places in bins]
        shape = self._common_shape(dealt) if self.rules.same_shapes else (1, 1)
        microbatches = [pack(own, places, self.rules, shape) for own, places in zip(dealt, bins, strict=True)]
        microbatches = [own.part(self.topology.context_rank, self.topology.degrees.context) for own in microbatches]
        return [microbatch.pinned() for microbatch in microbatches] if can_pin(self.topology.device) else microbatches

    def batches(self, steps: Iterable[Sequence[Example]]) -> Iterator[list[Microbatch]]:
        """Each step is fetched and packed in the background while the one before it is in use."""
        prepared = map(self.batch, steps)
        with ThreadPoolExecutor(1, "llmft-batches", self.topology.use_device) as pool:
            upcoming = pool.submit(next, prepared, None)
            while batch := upcoming.result():
                upcoming = pool.submit(next, prepared, None)
                yield batch

    def _common_shape(self, dealt: list[list[Sequences]]) -> tuple[int, int]:
        if self.rules.packed:
            return 1, max(computed_tokens(examples, self.rules) for examples in dealt)
        rows = [[sequence for example in examples for sequence in example] for examples in dealt]
        lengths = (computed_tokens([(sequence,)], self.rules) for row in rows for sequence in row)
        return max(map(len, rows)), max(lengths, default=1)


_PASS_OVERHEAD = 256  # what a pass costs however short it is, in tokens

Bin = list[int]
"""The places, in the step, of one microbatch's examples."""


def deal(examples: Sequence[Sequences], ranks: int, capacity: int, rules: PackingRules) -> list[list[Bin]]:
    """For each rank, equally many microbatches of at most `capacity` computed tokens. Some may be empty.

    One example is never split, so a preference pair that is over the capacity gets a microbatch to itself.
    Examples of 50, 40, 30, 20, 10 and 10 tokens, for 2 ranks and a capacity of 100, are dealt as `[[[1, 2, 5]], [[0, 3,
    4]]]`: one microbatch of 80 tokens each.
    """
    sizes = [computed_tokens([example], rules) for example in examples]
    if rules.same_shapes and not rules.packed:  # every microbatch gets the most rows, at the longest length
        most = max(capacity // max(sizes), 1)
        rules = replace(rules, most_examples=min(most, rules.most_examples or most))
    lineup = _Lineup(examples, sizes, rules)

    def cost(places: Bin) -> int:
        return computed_tokens((examples[place] for place in places), rules)

    def fits(places: Bin, tokens: int) -> bool:
        shared = max(sum(len(sequence.ids) - 1 for place in places for sequence in examples[place]) - tokens, 0)
        has_room = tokens + rules.shared_token_cost * shared <= capacity
        return len(places) <= 1 or (has_room and len(places) <= (rules.most_examples or len(places)))

    def best_split(rounds: int) -> list[tuple[int, Bin]] | None:
        """Into `rounds` microbatches a rank, each with its tokens, largest first. None if they would not fit."""
        fitting = []
        for bins in (lineup.cut_into(rounds * ranks), _longest_first(sizes, rounds * ranks)):
            by_cost = sorted(((cost(places), places) for places in bins), reverse=True)
            if len(bins) <= rounds * ranks and all(fits(places, tokens) for tokens, places in by_cost):
                fitting.append(by_cost)
        # Ranks wait for each other in every round under FSDP, so a round takes as long as its largest.
        return min(fitting, key=lambda split: (sum(t for t, _ in split[::ranks]), [h for _, h in split]), default=None)

    needed = len(lineup.cut(capacity))
    at_least = math.ceil(computed_tokens(examples, rules) / capacity) if rules.packed else needed
    fewest = max(math.ceil(min(at_least, needed) / ranks), rules.fewest_microbatches)
    split_in = cache(best_split)
    rounds = next(filter(split_in, count(fewest)))  # one example in each microbatch always fits
    rounds = quickest_count(
        rounds, rules.pipeline_stages, lambda n: split[0][0] if (split := split_in(n)) else math.inf
    )
    return _to_ranks([places for _, places in split_in(rounds) or ()], ranks, rounds)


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


def _to_ranks(bins: list[Bin], ranks: int, rounds: int) -> list[list[Bin]]:
    """Back and forth, largest first, which evens out the ranks' totals."""
    bins = bins + [[] for _ in range(ranks * rounds - len(bins))]
    return [
        [bins[turn * ranks + (ranks - 1 - rank if turn % 2 else rank)] for turn in range(rounds)]
        for rank in range(ranks)
    ]


def _longest_first(sizes: list[int], bins: int) -> list[Bin]:
    """The most even split when there is little to share."""
    heap: list[tuple[int, int, Bin]] = [(0, index, []) for index in range(bins)]
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        tokens, index, places = heap[0]
        places.append(place)
        heapq.heapreplace(heap, (tokens + sizes[place], index, places))
    return [places for _, _, places in heap]


class _Lineup:
    """The examples in an order in which neighbours go well together: by prefix when packed, by length when padded."""

    def __init__(self, examples: Sequence[Sequences], sizes: list[int], rules: PackingRules) -> None:
        self._sizes, self._rules = sizes, rules
        self._saving = dict.fromkeys(range(len(examples)), 0)
        if rules.packed and rules.shares_prefixes:
            firsts = [example[0] for example in examples]
            self._order = sorted(range(len(firsts)), key=lambda at: (firsts[at].adapter, firsts[at].ids.tobytes()))
            for left, right in pairwise(self._order):
                shared = min(common_prefix(firsts[left].ids, firsts[right].ids), sizes[right] - 1)
                if shared >= SHORTEST_SHARED and firsts[left].adapter == firsts[right].adapter:
                    self._saving[right] = int(shared * (1 - rules.shared_token_cost))
        else:
            self._order = sorted(range(len(examples)), key=lambda place: -sizes[place])

    def cut(self, capacity: int) -> list[Bin]:
        bins: list[Bin] = []
        tokens = 0
        for place in self._order:
            if bins:
                tokens += self._sizes[place] - self._saving[place] if self._rules.packed else self._sizes[bins[-1][0]]
            if bins and tokens <= capacity and len(bins[-1]) != self._rules.most_examples:
                bins[-1].append(place)
            else:
                bins.append([place])
                tokens = self._sizes[place]
        return bins

    def cut_into(self, bins: int) -> list[Bin]:
        """With the smallest capacity that needs no more than `bins` microbatches."""
        low, high = 1, len(self._sizes) * max(self._sizes)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if len(self.cut(middle)) <= bins else (middle + 1, high)
        return self.cut(low)
