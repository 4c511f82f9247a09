"""Computes the order in which a mixture draws its examples.

Draws are numbered from the run's start, and each one's source follows from its number by arithmetic. So there is no
state to save, and any epoch's order can be computed without those before it.

Two sources take turns as evenly as their weights allow: of the first n draws, one with the share p gets n * p, rounded.
With weights 3 and 1 that gives `a a b a  a a b a`. More sources are split into two groups, which take turns in that
way, and so on within each group. Each split is off by at most half a draw. The groups form a Huffman tree, in which
the weights above a source grow at least as fast as the Fibonacci numbers, so its errors add up to less than 1.7.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

_LARGEST_DENOMINATOR = 2**30
"""This keeps the products of `_rounded` within 64 bits."""


@dataclass(frozen=True, eq=False)
class Runs:
    """Marks the runs of consecutive examples that stay together in a shuffle, such as the pieces of a conversation."""

    follows: NDArray[np.bool_]
    """For each example, whether it comes right after the one before."""

    @cached_property
    def leaders(self) -> NDArray[np.int64]:
        """For each example, the index of the first example of its run."""
        return np.maximum.accumulate(np.where(self.follows, 0, np.arange(len(self.follows))))


@dataclass(frozen=True)
class Component:
    """One source of a mixture."""

    label: str
    size: int
    """The number of its training examples."""
    weight: Fraction
    seed: int | None
    """With None, the examples stay in file order."""
    runs: Runs | None = None


@dataclass(frozen=True)
class _Split:
    """A node of the Huffman tree. Each of its two children is another group, or the index of a source."""

    first: "_Split | int"
    second: "_Split | int"
    share_of_first: Fraction


@dataclass(frozen=True)
class Mixture:
    """Several weighted sources. Examples are numbered through one source after another, as in their `ExampleSet`."""

    components: tuple[Component, ...]

    @cached_property
    def shares(self) -> list[Fraction]:
        """Each source's share of the examples drawn."""
        total = sum(component.weight for component in self.components)
        return [component.weight / total for component in self.components]

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """The index of each source's first example, and last the number of all examples."""
        return np.cumsum([0, *(component.size for component in self.components)])

    @property
    def fingerprint(self) -> str:
        """Everything that decides the order. Labels do not, and weights of 3 and 1 are the same as 0.75 and 0.25."""
        parts = zip(self.components, self.shares, strict=True)
        return ";".join(f"{component.size} {share} {component.seed}" for component, share in parts)

    def draws(self, first: int, count: int) -> NDArray[np.int64]:
        """Returns the examples of `count` consecutive draws, starting at draw number `first`."""
        order = np.empty(count, np.int64)
        for source, earlier, places in _assign_draws(_huffman_tree(self.shares), first, np.arange(count)):
            examples = _next_examples(self.components[source], source, earlier, len(places))
            order[places] = self.starts[source] + examples
        return order

    def count_by_label(self, indices: NDArray[np.int64]) -> dict[str, int]:
        sources = np.searchsorted(self.starts, indices, side="right") - 1
        counts = np.bincount(sources, minlength=len(self.components))
        return {component.label: int(count) for component, count in zip(self.components, counts, strict=True)}

    def expected_by_source(self, values: NDArray[np.int64]) -> NDArray[np.float64]:
        """Takes a value for each example, such as its length. Returns what each source adds to the mean over draws."""
        means = np.add.reduceat(values, self.starts[:-1]) / np.diff(self.starts)
        return np.array(self.shares, np.float64) * means


def shuffled(count: int, *seeds: int, runs: Runs | None = None) -> NDArray[np.int64]:
    # NumPy keeps a bit generator's raw output stable across versions, which it does not promise for `permutation`.
    keys = np.asarray(np.random.PCG64(seeds).random_raw(count))
    return np.argsort(keys[runs.leaders] if runs else keys, kind="stable")


def _huffman_tree(shares: list[Fraction]) -> _Split | int:
    # The lowest index in a group breaks ties, so that the tree is the same everywhere.
    groups: list[tuple[Fraction, int, _Split | int]] = [(share, index, index) for index, share in enumerate(shares)]
    heapq.heapify(groups)
    while len(groups) > 1:
        light, light_index, lighter = heapq.heappop(groups)
        heavy, heavy_index, heavier = heapq.heappop(groups)
        split = _Split(heavier, lighter, (heavy / (light + heavy)).limit_denominator(_LARGEST_DENOMINATOR))
        heapq.heappush(groups, (light + heavy, min(light_index, heavy_index), split))
    return groups[0][2]


def _assign_draws(
    group: _Split | int, earlier: int, places: NDArray[np.int64]
) -> Iterator[tuple[int, int, NDArray[np.int64]]]:
    """Divides these places in the order among the sources of a group, which has had `earlier` draws before them.

    Yields each source's index, the number of its earlier draws, and its places.
    """
    if isinstance(group, int):
        yield group, earlier, places
        return
    drawn_by_first = _rounded(earlier + np.arange(len(places) + 1), group.share_of_first)
    is_first = np.diff(drawn_by_first) > 0
    yield from _assign_draws(group.first, int(drawn_by_first[0]), places[is_first])
    yield from _assign_draws(group.second, earlier - int(drawn_by_first[0]), places[~is_first])


def _rounded(counts: NDArray[np.int64], share: Fraction) -> NDArray[np.int64]:
    """Rounds `counts * share` to the nearest integer, in exact arithmetic."""
    whole, rest = np.divmod(counts, share.denominator)
    return whole * share.numerator + (2 * rest * share.numerator + share.denominator) // (2 * share.denominator)


def _next_examples(component: Component, source: int, earlier: int, count: int) -> NDArray[np.int64]:
    """A source goes through all of its examples, in a new order each time, before it repeats any."""
    size = component.size
    seed = component.seed
    if seed is None or size == 1 or not count:
        return (earlier + np.arange(count)) % size
    cycles = range(earlier // size, (earlier + count - 1) // size + 1)
    orders = [shuffled(size, seed, cycle, source, runs=component.runs) for cycle in cycles]
    return np.concatenate(orders)[earlier % size :][:count]
