"""The objective over each eval set, with every example counted once on any layout."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from llmft.config.recipe import Recipe
from llmft.data.store import ExampleSet
from llmft.data.stream import Batch, BatchStream
from llmft.microbatch import Microbatch, Scores
from llmft.parallel.passes import Passes
from llmft.training.objective import Objective

_EXAMPLES_PER_RANK = 128  # dealt at a time: enough to fill microbatches, and bounded for a large eval set


@dataclass(frozen=True)
class Evaluator:
    recipe: Recipe
    passes: Passes
    stream: BatchStream
    sets: dict[str, ExampleSet]

    def evaluate(self, objective: Objective) -> dict[str, dict[str, float]]:
        """Each set's metrics, by its label. Collective."""
        return {label: self._evaluate(objective, examples) for label, examples in self.sets.items()}

    def indices(self, examples: ExampleSet) -> NDArray[np.int64]:
        most = self.recipe.eval_subset_num_batches * self.recipe.global_train_batch_size
        return np.arange(len(examples) if most < 0 else min(most, len(examples)))

    def batches(self, examples: ExampleSet, indices: NDArray[np.int64]) -> Iterator[Batch]:
        size = _EXAMPLES_PER_RANK * self.passes.topology.degrees.data
        return self.stream.batches(examples, (indices[start : start + size] for start in range(0, len(indices), size)))

    def _evaluate(self, objective: Objective, examples: ExampleSet) -> dict[str, float]:
        names, indices, weight = objective.eval_metrics, self.indices(examples), 0
        totals = torch.zeros(len(names), dtype=torch.float64, device=self.passes.topology.device)

        def add(microbatch: Microbatch, scores: Scores) -> None:
            if self.passes.reports:
                sums = objective.sums(microbatch, scores, examples.fingerprint)
                totals.add_(torch.stack([sums[name].double() for name in names]))

        for batch in self.batches(examples, indices):
            self.passes.infer(batch.microbatches, add)
            weight += objective.weight(batch)
        means = (self.passes.topology.sum(totals) / weight).tolist()
        return {**dict(zip(names, means, strict=True)), "examples": len(indices)}
