"""From a step's example indices to this rank's microbatches."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from llmft.data.dealing import deal
from llmft.device import can_pin
from llmft.examples import Example, Examples
from llmft.microbatch import Format, Microbatch
from llmft.packing import computed_tokens, lay_out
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
    form: Format
    capacity: int
    """The most tokens in a microbatch."""

    def batch(self, examples: Sequence[Example], indices: Sequence[int]) -> Batch:
        hands = deal(examples, self.topology.degrees.data, self.capacity, self.form)[self.topology.data_rank]
        dealt = [[examples[place] for place in hand] for hand in hands]
        shape = self._common_shape(dealt) if self.form.same_shapes else (1, 1)
        microbatches = [
            lay_out(own, (indices[place] for place in hand), self.form, shape)
            for own, hand in zip(dealt, hands, strict=True)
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
        if self.form.packed:
            return 1, max(computed_tokens(examples, self.form) for examples in dealt)
        rows = [[sequence for example in examples for sequence in example] for examples in dealt]
        lengths = (computed_tokens([(sequence,)], self.form) for row in rows for sequence in row)
        return max(map(len, rows)), max(lengths, default=1)
