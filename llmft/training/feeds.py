"""Where a task's examples come from, step by step: a data set, or the model's own answers to its prompts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from llmft.data.order import StepOrder
from llmft.data.store.example_source import ExampleSource
from llmft.engine.sampling import Generation, Request
from llmft.rollouts.collector import Rollouts
from llmft.types.examples import Example


@dataclass(frozen=True)
class StepData:
    examples: list[Example]
    metrics: dict[str, Any] = field(default_factory=dict)
    """Extra metrics for the step's line of `metrics.jsonl`."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    """The step's lines of `samples.jsonl`."""


@dataclass(frozen=True)
class Feed(ABC):
    """A step's examples follow from its number and the weights, so a feed's whole state is the task's `Progress`."""

    source: ExampleSource
    order: StepOrder

    depends_on_weights: ClassVar[bool] = False
    """If true, `step` is collective. If false, each step is read in the background while the previous one runs."""

    def requests(self, step: int) -> list[Request]:
        """What must be sampled for this step. The requests of a job's tasks go to the sampler together."""
        return []

    @abstractmethod
    def step(self, step: int, samples: Sequence[list[Generation]] = ()) -> StepData:
        """Returns the data to train on once `step` steps have been taken, given the samples for its `requests`."""


class DatasetFeed(Feed):
    def step(self, step: int, samples: Sequence[list[Generation]] = ()) -> StepData:
        return StepData(self.source.take(self.order.indices(step)))


@dataclass(frozen=True)
class RolloutFeed(Feed):
    rollouts: Rollouts
    seed: int

    depends_on_weights = True

    def requests(self, step: int) -> list[Request]:
        return self.rollouts.requests(self.source, self.order.indices(step).tolist(), step, self.seed)

    def step(self, step: int, samples: Sequence[list[Generation]] = ()) -> StepData:
        rollout = self.rollouts.rewarded(self.source, self.order.indices(step).tolist(), step, samples)
        return StepData(rollout.examples, rollout.metrics, rollout.lines)
