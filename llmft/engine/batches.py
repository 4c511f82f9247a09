"""From a step's examples to this rank's microbatches."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from llmft.device import can_pin
from llmft.engine.dealing import deal
from llmft.engine.packing import computed_tokens, pack
from llmft.examples import Example, Sequences
from llmft.microbatch import Microbatch, PackingRules
from llmft.topology import Topology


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
