"""Turns a step's examples into this rank's microbatches.

`deal` assigns the examples to ranks and microbatches, so that the slowest rank finishes as early as it can. Every rank
computes the same assignment, and its `Batcher` then packs only that rank's share.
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

_PASS_OVERHEAD = 256  # the fixed cost of a pass however short it is, counted in tokens

Bin = list[int]
"""The examples of one microbatch, as their indices in the step."""


@dataclass(frozen=True)
class Batcher:
    topology: Topology
    rules: PackingRules
    capacity: int
    """The most tokens in a microbatch."""

    def batch(self, examples: Sequence[Example]) -> list[Microbatch]:
        sequences = [example.sequences for example in examples]
        bins = deal(sequences, self.topology.degrees.data, self.capacity, self.rules)[self.topology.data_rank]
        contents = [[sequences[index] for index in indices] for indices in bins]
        shape = self._common_shape(contents) if self.rules.same_shapes else (1, 1)
        unsplit = [pack(content, indices, self.rules, shape) for content, indices in zip(contents, bins, strict=True)]
        microbatches = [row.part(self.topology.context_rank, self.topology.degrees.context) for row in unsplit]
        return [microbatch.pinned() for microbatch in microbatches] if can_pin(self.topology.device) else microbatches

    def batches(self, steps: Iterable[Sequence[Example]]) -> Iterator[list[Microbatch]]:
        """Yields each step's microbatches. A thread fetches and packs the next step while this one is in use."""
        prepared = map(self.batch, steps)
        with ThreadPoolExecutor(1, "llmft-batches", self.topology.use_device) as pool:
            upcoming = pool.submit(next, prepared, None)
            while batch := upcoming.result():
                upcoming = pool.submit(next, prepared, None)
                yield batch

    def _common_shape(self, contents: list[list[Sequences]]) -> tuple[int, int]:
        """The smallest (rows, length) into which each of these microbatches fits."""
        if self.rules.packed:
            return 1, max(computed_tokens(examples, self.rules) for examples in contents)
        rows = [[sequence for example in examples for sequence in example] for examples in contents]
        lengths = (computed_tokens([(sequence,)], self.rules) for row in rows for sequence in row)
        return max(map(len, rows)), max(lengths, default=1)


def deal(examples: Sequence[Sequences], ranks: int, capacity: int, rules: PackingRules) -> list[list[Bin]]:
    """Gives each rank equally many microbatches of at most `capacity` computed tokens. Some may be empty.

    An example is never split, so a preference pair that is over the capacity gets a microbatch to itself.
    With 2 ranks and a capacity of 100, examples of 50, 40, 30, 20, 10 and 10 tokens give
    `[[[1, 2, 5]], [[0, 3, 4]]]`, which is one microbatch of 80 tokens for each rank.
    """
    sizes = [computed_tokens([example], rules) for example in examples]
    if rules.same_shapes and not rules.packed:  # every microbatch is padded to the most rows and the longest length
        most = max(capacity // max(sizes), 1)
        rules = replace(rules, most_examples=min(most, rules.most_examples or most))
    ordered = _OrderedExamples(examples, sizes, rules)

    def cost(indices: Bin) -> int:
        return computed_tokens((examples[index] for index in indices), rules)

    def fits(indices: Bin, tokens: int) -> bool:
        shared = max(sum(len(sequence.ids) - 1 for index in indices for sequence in examples[index]) - tokens, 0)
        has_room = tokens + rules.shared_token_cost * shared <= capacity
        return len(indices) <= 1 or (has_room and len(indices) <= (rules.most_examples or len(indices)))

    def duration_then_bins(split: list[tuple[int, Bin]]) -> tuple[int, list[Bin]]:
        # Under FSDP, ranks wait for each other in every round, so a round takes as long as its largest microbatch.
        return sum(tokens for tokens, _ in split[::ranks]), [indices for _, indices in split]

    @cache
    def best_split(rounds: int) -> list[tuple[int, Bin]] | None:
        """The (tokens, bin) of `rounds` microbatches for each rank, largest first. None if they would not fit."""
        fitting = []
        for bins in (ordered.cut_into(rounds * ranks), _longest_first(sizes, rounds * ranks)):
            by_cost = sorted(((cost(indices), indices) for indices in bins), reverse=True)
            if len(bins) <= rounds * ranks and all(fits(indices, tokens) for tokens, indices in by_cost):
                fitting.append(by_cost)
        return min(fitting, key=duration_then_bins, default=None)

    def largest_microbatch(rounds: int) -> float:
        split = best_split(rounds)
        return split[0][0] if split else math.inf

    greedy_count = len(ordered.cut(capacity))
    lower_bound = math.ceil(computed_tokens(examples, rules) / capacity) if rules.packed else greedy_count
    fewest = max(math.ceil(min(lower_bound, greedy_count) / ranks), rules.fewest_microbatches)
    rounds = next(filter(best_split, count(fewest)))  # the search ends, since one example in each microbatch fits
    rounds = quickest_count(rounds, rules.pipeline_stages, largest_microbatch)
    return _to_ranks([indices for _, indices in best_split(rounds) or ()], ranks, rounds)


def quickest_count(fewest: int, stages: int, largest_of: Callable[[int], float]) -> int:
    """Chooses how many microbatches a rank runs. `largest_of(count)` gives the tokens of the largest of them.

    A pipeline idles while it fills and drains, for as long as `stages - 1` microbatches take. More and smaller ones
    shorten that bubble, until each pass's overhead, repeated prefixes or padding to the longest example cost more.
    """

    def duration(microbatches: int) -> float:
        return (microbatches + stages - 1) * (largest_of(microbatches) + _PASS_OVERHEAD)

    best = fewest
    while stages > 1 and duration(2 * best) < duration(best):
        best *= 2
    return best


def _to_ranks(bins: list[Bin], ranks: int, rounds: int) -> list[list[Bin]]:
    """Hands out the bins, largest first. Every other round goes in reverse, which evens out the ranks' totals."""
    bins = bins + [[] for _ in range(ranks * rounds - len(bins))]
    by_rank: list[list[Bin]] = [[] for _ in range(ranks)]
    for turn in range(rounds):
        for rank in range(ranks):
            offset = ranks - 1 - rank if turn % 2 else rank
            by_rank[rank].append(bins[turn * ranks + offset])
    return by_rank


def _longest_first(sizes: list[int], bins: int) -> list[Bin]:
    """Puts each example, longest first, into the emptiest bin. This is the most even split if little is shared."""
    heap: list[tuple[int, int, Bin]] = [(0, bin_number, []) for bin_number in range(bins)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        tokens, bin_number, indices = heap[0]
        indices.append(index)
        heapq.heapreplace(heap, (tokens + sizes[index], bin_number, indices))
    return [indices for _, _, indices in heap]


class _OrderedExamples:
    """The examples, sorted so that neighbours batch well together: by prefix if those are shared, or else by length."""

    def __init__(self, examples: Sequence[Sequences], sizes: list[int], rules: PackingRules) -> None:
        self._sizes = sizes
        self._rules = rules
        self._saving = dict.fromkeys(range(len(examples)), 0)
        """The tokens that each example saves by sharing a prefix with the example before it."""
        if rules.packed and rules.shares_prefixes:
            firsts = [example[0] for example in examples]
            self._order = sorted(range(len(firsts)), key=lambda i: (firsts[i].adapter, firsts[i].content.tobytes()))
            for left, right in pairwise(self._order):
                shared = min(common_prefix(firsts[left].content, firsts[right].content), sizes[right] - 1)
                if shared >= SHORTEST_SHARED and firsts[left].adapter == firsts[right].adapter:
                    self._saving[right] = int(shared * (1 - rules.shared_token_cost))
        else:
            self._order = sorted(range(len(examples)), key=lambda index: -sizes[index])

    def cut(self, capacity: int) -> list[Bin]:
        """Fills one bin after another, in order."""
        bins: list[Bin] = []
        tokens = 0
        for index in self._order:
            if bins and self._rules.packed:
                tokens += self._sizes[index] - self._saving[index]
            elif bins:  # every row is padded to the bin's first example, which is its longest
                tokens += self._sizes[bins[-1][0]]
            if bins and tokens <= capacity and len(bins[-1]) != self._rules.most_examples:
                bins[-1].append(index)
            else:
                bins.append([index])
                tokens = self._sizes[index]
        return bins

    def cut_into(self, bins: int) -> list[Bin]:
        """Cuts at the smallest capacity that needs no more than `bins` microbatches, found by bisection."""
        low = 1
        high = len(self._sizes) * max(self._sizes)
        while low < high:
            middle = (low + high) // 2
            if len(self.cut(middle)) <= bins:
                high = middle
            else:
                low = middle + 1
        return self.cut(low)
