"""Evaluates an objective on an eval set. Training's evaluations and `llmft eval` both use this.

Every example is counted exactly once on any layout, and gets a result of its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from llmft.data.store.example_source import ExampleSource
from llmft.distributed.agreement import on_every_rank
from llmft.distributed.topology import Topology
from llmft.engine.engine import SCORED_PER_RANK
from llmft.errors import TaskFailure
from llmft.objectives.base import Objective, Scoring
from llmft.types.examples import Example
from llmft.types.scores import Scores


@dataclass(frozen=True)
class ExampleResult:
    index: int
    """The example's index in its eval set."""
    example: Example
    """If the row is only a prompt, this has the model's greedy answer, and the values `completion` and `reward`."""
    scores: Scores | None
    """The scores of this example alone, on the CPU. None if it is judged by rewards, which need no scores."""


@dataclass
class Evaluator:
    objective: Objective
    policy: Scoring
    topology: Topology
    roll_out: Callable[[ExampleSource, list[int], int], list[Example]] | None = None
    """`Rollouts.evaluate` with its sampler, if the objective's rows are only prompts."""
    most_examples: int | None = None

    def indices_of(self, source: ExampleSource) -> NDArray[np.int64]:
        return np.arange(len(source))[: self.most_examples]

    def evaluate(
        self, source: ExampleSource, step: int, on_result: Callable[[ExampleResult], object] | None = None
    ) -> dict[str, float]:
        """Returns the objective's `eval_metrics`, and gives each example's result to `on_result`. Collective."""
        totals = dict.fromkeys(self.objective.eval_metrics, 0.0)
        total_weight = 0.0
        for indices, examples in self._batches(source, step):
            if self._is_judged_by_rewards:
                scores = None
                sums, weight = _reward_sums(examples)
            else:
                scores = self.policy.score(examples)
                # A plug-in may fail on one rank only, and then every rank must raise its error.
                sums, weight = on_every_rank(self.topology.channel, partial(self._sums, scores), TaskFailure)[0]
            totals = {name: total + sums[name] for name, total in totals.items()}
            total_weight += weight
            if on_result:
                example_scores = scores.by_example() if scores else [None] * len(examples)
                for result in map(ExampleResult, indices, examples, example_scores):
                    on_result(result)
        return {name: total / total_weight if total_weight else math.nan for name, total in totals.items()}

    @property
    def _is_judged_by_rewards(self) -> bool:
        return bool(self.objective.sampling and self.objective.sampling.is_rewarded)

    def _batches(self, source: ExampleSource, step: int) -> Iterator[tuple[list[int], list[Example]]]:
        """Yields each batch's indices and examples.

        The set is cut into parts, and each part into batches. An objective may take statistics over a part, so the
        parts are the same on every layout. The batches need not be.
        """
        size = SCORED_PER_RANK * self.topology.degrees.data
        for part in source.in_parts(self.indices_of(source)):
            indices = part.tolist()
            batches = [slice(start, start + size) for start in range(0, len(indices), size)]
            if self.roll_out:
                for batch in batches:
                    yield indices[batch], self.roll_out(source, indices[batch], step)
            else:
                examples = self.objective.annotated(source.take(indices), self.policy)
                yield from ((indices[batch], examples[batch]) for batch in batches)

    def _sums(self, scores: Scores) -> tuple[dict[str, float], float]:
        sums = self.objective.sums(scores)
        return {name: sums[name].item() for name in self.objective.eval_metrics}, self.objective.weight(scores.examples)


def _reward_sums(examples: list[Example]) -> tuple[dict[str, float], float]:
    """Returns the sums and their weight. The loss is minus the reward, so the lowest eval loss is still the best."""
    rewards = [reward for example in examples if (reward := example.values["reward"]) is not None]
    return {"loss": 0.0 - sum(rewards), "reward": sum(rewards)}, len(rewards)
