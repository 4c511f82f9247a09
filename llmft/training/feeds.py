"""Where a task's examples come from, step by step: a data set, or the model's own answers to its prompts."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from llmft.checkpoint.reader import Checkpoint
from llmft.data.order import StepOrder
from llmft.data.store.example_source import ExampleSource
from llmft.io import console
from llmft.model.loading.initial_values import seed_of
from llmft.objectives.base import Objective, Sampling
from llmft.rollouts.collector import RewardedGroup, Rollout, Rollouts
from llmft.rollouts.player import Group, Rounds
from llmft.training.policy import Policy
from llmft.types.examples import Example

_KEPT_ROLLOUT = "objective/rollout"  # its name in a checkpoint
_MOST_FURTHER_DRAWS = 6  # each draw has at most a step's prompts, so this bounds what `skip_no_signal` can cost
_MOST_ERRORS_SHOWN = 3


@dataclass(frozen=True)
class StepData:
    examples: list[Example]
    metrics: dict[str, Any] = field(default_factory=dict)
    """Extra metrics for the step's line of `metrics.jsonl`."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    """The step's lines of `samples.jsonl`."""
    is_annotated: bool = False
    """Whether the examples already have the values of `Objective.annotate`."""


@dataclass(eq=False)
class Feed:
    """The examples of a data set. They follow from a step's number, so this feed has no state of its own."""

    source: ExampleSource
    order: StepOrder

    depends_on_weights: ClassVar[bool] = False
    """If true, `rounds` gives the steps. If false, `step` reads each in the background while the previous one runs."""

    def step(self, step: int) -> StepData:
        """Returns the data to train on once `step` steps have been taken."""
        return StepData(self.source.take(self.order.indices(step)))

    def rounds(self, step: int) -> Rounds[StepData]:
        """Like `step`, for a feed that needs samples: it yields requests, and is sent their samples. Collective."""
        yield from ()
        return self.step(step)

    def state(self, step: int) -> dict[str, Tensor]:
        """Returns what a checkpoint must hold for `step` and later steps to get the same data after a resume."""
        return {}

    def restore(self, checkpoint: Checkpoint) -> None:
        pass

    def close(self) -> None:
        """Releases what the feed holds. It waits for no other rank."""


@dataclass(eq=False)
class RolloutFeed(Feed):
    """Rollouts of the data set's prompts. Each is kept for as many steps as the objective makes updates from it."""

    rollouts: Rollouts
    sampling: Sampling
    objective: Objective
    policy: Policy
    seed: int

    depends_on_weights = True

    def __post_init__(self) -> None:
        self._kept: Rollout | None = None
        self._shown_errors: set[str] = set()

    def rounds(self, step: int) -> Rounds[StepData]:
        if self._kept and self.order.repeats_done(step):
            return StepData(self._kept.examples, self._kept.metrics, is_annotated=True)
        rollout = yield from self._roll_out(step)
        self._show_tool_errors(rollout.errors)
        examples = self.objective.annotated(rollout.examples, self.policy)
        self._kept = Rollout(examples, rollout.metrics)
        lines = [
            line | {"advantage": example.values.get("advantage")}
            for example, example_lines in zip(examples, rollout.lines, strict=True)
            for line in example_lines
        ]
        return StepData(examples, rollout.metrics, lines, is_annotated=True)

    def state(self, step: int) -> dict[str, Tensor]:
        if not (self._kept and self.order.repeats_done(step)):
            return {}
        stored = json.dumps({"made_with": self._settings, **self._kept.to_json()})
        return {_KEPT_ROLLOUT: torch.frombuffer(bytearray(stored.encode()), dtype=torch.uint8)}

    def restore(self, checkpoint: Checkpoint) -> None:
        """Loads the rollout that was in use. If the settings have changed, its remaining updates sample a new one."""
        if _KEPT_ROLLOUT in checkpoint.shapes:
            stored = json.loads(checkpoint.read(_KEPT_ROLLOUT).numpy().tobytes())
            if stored["made_with"] == self._settings:
                self._kept = Rollout.from_json(stored, self.source.data)

    @property
    def _settings(self) -> dict[str, Any]:
        """The settings that a kept rollout depends on, without those that may hold secrets."""
        private = {"rewards", "tools", "environment", "server"}
        return self.objective.model_dump(mode="json", exclude=private) | {"prompts": self.order.step_size}

    def _roll_out(self, step: int) -> Rounds[Rollout]:
        groups = self._groups(step)
        yield from self._play(groups, step)
        return (yield from self._judge(groups, step))

    def _groups(self, step: int) -> list[Group]:
        return self.rollouts.groups(self.source, self.order.indices(step).tolist(), step, self.seed)

    def _play(self, groups: list[Group], step: int) -> Rounds[None]:
        return self.rollouts.play(groups, self.policy.engine.adapter)

    def _judge(self, groups: list[Group], step: int) -> Rounds[Rollout]:
        judged = self.rollouts.judge(groups, step)
        if not self.sampling.skips_no_signal:
            return self.rollouts.summarise(judged, step)
        # Skipping removes groups that are all right or all wrong, which biases the mean reward. So take it before too.
        unbiased = self.rollouts.rewarder.metrics([rewards for _, rewards in judged])["reward"]
        skipped = yield from self._replace_groups_without_signal(judged, step)
        rollout = self.rollouts.summarise(judged, step)
        return replace(
            rollout, metrics=rollout.metrics | {"reward_before_skipping": unbiased, "skipped_groups": skipped}
        )

    def _replace_groups_without_signal(self, judged: list[RewardedGroup], step: int) -> Rounds[int]:
        """Replaces, in `judged`, each group whose rewards are all equal by a group from a spare prompt.

        Returns how many groups were sampled and are not trained on.
        """
        size = len(judged)
        spare = self.order.spare_indices(step, self.seed, _MOST_FURTHER_DRAWS * size).tolist()
        drawn = 0
        for draw in range(_MOST_FURTHER_DRAWS):
            if not (places := [place for place, (_, rewards) in enumerate(judged) if not rewards.has_signal]):
                break
            # A round of sampling costs about the same for few groups as for many, so ask for all that may be needed.
            useful_share = max(size - len(places), 1) / (size + drawn)
            count = min(math.ceil(len(places) / useful_share), size)
            groups = self.rollouts.groups(self.source, spare[drawn : drawn + count], step, seed_of(self.seed, draw))
            drawn += count
            yield from self._play(groups, step)
            useful = [one for one in self.rollouts.judge(groups, step) if one.rewards.has_signal]
            for place, one in zip(places, useful, strict=False):
                judged[place] = one
        return drawn

    def _show_tool_errors(self, errors: list[str]) -> None:
        """Shows the tools' first few errors, since a bug in a tool would otherwise only be a number in the log."""
        for error in errors:
            if error not in self._shown_errors and len(self._shown_errors) < _MOST_ERRORS_SHOWN:
                self._shown_errors.add(error)
                console.notice(f"a tool gave the model {error}; tool_errors in metrics.jsonl counts such results")
