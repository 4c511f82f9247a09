"""From a step's example indices to this rank's microbatches."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from llmft.data.dealing import deal
from llmft.device import can_pin
from llmft.examples import Example, Examples
from llmft.microbatch import Microbatch, PackingRules
from llmft.packing import computed_tokens, pack
from llmft.topology import Topology


@dataclass(frozen=True)
class Batch:
    """This rank's microbatches, and the counts of the whole step. Every rank knows them without asking the others."""

    microbatches: list[Microbatch]
    examples: int
    tokens: int
    target_tokens: int


@dataclass(frozen=True)
class BatchStream:
    topology: Topology
    rules: PackingRules
    capacity: int
    """The most tokens in a microbatch."""

    def batch(self, examples: Sequence[Example], indices: Sequence[int]) -> Batch:
        bins = deal(examples, self.topology.degrees.data, self.capacity, self.rules)[self.topology.data_rank]
        dealt = [[examples[place] for place in places] for places in bins]
        shape = self._common_shape(dealt) if self.rules.same_shapes else (1, 1)
        microbatches = [
            pack(own, (indices[place] for place in places), self.rules, shape)
            for own, places in zip(dealt, bins, strict=True)
        ]
        if can_pin(self.topology.device):
            microbatches = [microbatch.pinned() for microbatch in microbatches]
        sequences = [sequence for example in examples for sequence in example]
        targets = sum(int(sequence.is_target.sum()) for sequence in sequences)
        return Batch(microbatches, len(examples), sum(len(sequence.ids) for sequence in sequences), targets)

    def batches(self, data: Examples, steps: Iterable[Iterable[int]]) -> Iterator[Batch]:
        """Each batch is prepared in the background while the one before it is in use."""

        def prepare(step: Iterable[int]) -> Batch:
            indices = list(map(int, step))
            return self.batch([data[index] for index in indices], indices)

        with ThreadPoolExecutor(1, "llmft-batches", self.topology.use_device) as pool:
            current = None
            for step in steps:
                following = pool.submit(prepare, step)
                if current:
                    yield current.result()
                current = following
            if current:
                yield current.result()

    def _common_shape(self, dealt: list[list[Example]]) -> tuple[int, int]:
        if self.rules.packed:
            return 1, max(computed_tokens(examples, self.rules) for examples in dealt)
        rows = [[sequence for example in examples for sequence in example] for examples in dealt]
        lengths = (computed_tokens([(sequence,)], self.rules) for row in rows for sequence in row)
        return max(map(len, rows)), max(lengths, default=1)
