"""Gives groups of rollouts their rewards. The groups are spread over the ranks, and every rank gets all results."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

from llmft.data.store.example_set import ExampleSet
from llmft.distributed.agreement import on_every_rank
from llmft.distributed.topology import Channel
from llmft.errors import TaskFailure
from llmft.io.user_code import is_built_in
from llmft.rewards.right_answers import NAMED_ANSWER
from llmft.rollouts.dialogues import Dialogues
from llmft.rollouts.episode import Episode
from llmft.rollouts.player import Group
from llmft.rollouts.reward_functions import LARGEST_VALUE, Call, RewardFault, RewardFunction, checked, run_calls
from llmft.types.examples import DERIVED


class Rewarded(NamedTuple):
    """The rewards of one group. Each list has an item for each sample."""

    totals: list[float | None]
    """The weighted sum of the sample's rewards, or None if no reward applies."""
    by_name: dict[str, list[float | None]]
    """Each function's values before their weight, and the environment's."""
    metrics: dict[str, float | None]
    """What the reward functions gave to `log_metric`. None stands for a value that is not finite."""
    columns: dict[str, list[Any]]
    """What the reward functions gave to `log_extra`."""

    @property
    def has_signal(self) -> bool:
        return len(set(self.totals) - {None}) > 1


def columns_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the columns that rewards get from a row, given the values that are stored with its prompt."""
    derived = values[DERIVED]
    columns = dict(values["columns"])
    if "reference" in derived:
        columns["response"] = derived["reference"]
    if "named_answer" in derived:
        columns["response"] = columns[NAMED_ANSWER] = derived["named_answer"]
    return columns


def column_names(sets: Iterable[ExampleSet]) -> list[str]:
    """Returns the columns of all rows, so that a reward's arguments do not depend on which rows share a step."""
    names: dict[str, None] = {}
    for examples in sets:
        for index in range(len(examples)):
            names |= dict.fromkeys(columns_of(examples.values(index)))
    return list(names)


@dataclass(frozen=True)
class Rewarder:
    functions: list[RewardFunction]
    weights: Mapping[str, float]
    environment: str | None
    """The name of the environment's own reward, if it gives one. Its weight is 1."""
    columns: list[str]
    total_steps: int
    dialogues: Dialogues
    channel: Channel
    noun: str = "reward"
    """What an error's message calls one of the functions: a reward, or a metric."""

    def reward(self, groups: Sequence[Group], step: int) -> list[Rewarded]:
        """The ranks take the groups in turn, as they did for their tools, and exchange the results. Collective."""
        rank = self.channel.rank
        ranks = self.channel.size
        by_rank = on_every_rank(self.channel, lambda: self._reward(groups[rank::ranks], step))
        return [Rewarded(*by_rank[index % ranks][index // ranks]) for index in range(len(groups))]

    def _reward(self, groups: Sequence[Group], step: int) -> list[Rewarded]:
        # The results are made first, because `log_metric` and `log_extra` write into them during the calls.
        results = [Rewarded(totals=[], by_name={}, metrics={}, columns={}) for _ in groups]
        calls = []
        for group, rewarded in zip(groups, results, strict=True):
            arguments = self.arguments(group, step, rewarded)
            # llmft's own rewards judge the content, even where the prompt is text that was templated by hand.
            parsed = arguments | {"completions": arguments["answer_messages"]}
            calls += [Call(reward, parsed if is_built_in(reward.name) else arguments) for reward in self.functions]
        try:
            values = iter(run_calls(calls))
        except RewardFault as fault:
            failed_group = groups[fault.call // len(self.functions)]
            raise _failure(f"{self.noun} {calls[fault.call].function.name}", fault, failed_group) from None

        for group, rewarded in zip(groups, results, strict=True):
            rewarded.by_name.update({label: next(values) for label in self._labels})
            weights = list(self.weights.values())
            if self.environment:
                rewarded.by_name[self.environment] = self._environment_rewards(group)
                weights.append(1.0)
            for sample, episode in enumerate(group.episodes):
                given = zip(weights, (by_sample[sample] for by_sample in rewarded.by_name.values()), strict=True)
                terms = [weight * value for weight, value in given if value is not None]
                is_lost = episode.session is not None and episode.session.is_lost
                rewarded.totals.append(sum(terms) if terms and not is_lost else None)
        return results

    def _environment_rewards(self, group: Group) -> list[float | None]:
        try:
            return checked([episode.environment_reward for episode in group.episodes], len(group.episodes))
        except RewardFault as fault:
            raise _failure(f"reward of {self.environment}", fault, group) from None

    @property
    def _labels(self) -> list[str]:
        """The names to log: a function's without its module, and a model's folder. Names that clash stay whole."""
        short_names = [function.name.partition(":")[2] or PurePath(function.name).name for function in self.functions]
        taken = [*short_names, self.environment]
        pairs = zip(self.functions, short_names, strict=True)
        return [short if taken.count(short) == 1 else function.name for function, short in pairs]

    def arguments(self, group: Group, step: int, logged: Rewarded) -> dict[str, Any]:
        """Returns a reward function's arguments. A column that only other rows have is None, as in a table."""
        episodes = group.episodes
        count = len(episodes)

        def log_metric(name: str, value: float) -> None:
            logged.metrics[str(name)] = float(value) if abs(float(value)) <= LARGEST_VALUE else None

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != count:
                raise ValueError(f"log_extra got {len(values)} values for {count} completions")
            logged.columns[str(column)] = json.loads(json.dumps(list(values), default=str))

        columns = columns_of(group.row.values)
        arguments = {name: [columns.get(name)] * count for name in self.columns} | {
            "prompts": [episode.prompt for episode in episodes],
            "completions": list(map(self._completion, episodes)),
            "answer_messages": [episode.messages for episode in episodes],
            "completion_ids": [[id_ for fork in episode.forks for id_ in fork.ids] for episode in episodes],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.total_steps),
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        environments = [episode.session and episode.session.environment for episode in episodes]
        return arguments if environments[0] is None else arguments | {"environments": environments}

    def _completion(self, episode: Episode) -> Any:
        """A completion has the form of its prompt: messages, or text."""
        messages = self.dialogues.for_rewards(episode)
        if isinstance(episode.prompt, list):
            return messages
        return messages[0]["content"] if episode.conversation and "tool_calls" not in messages[0] else episode.texts[0]

    def metrics(self, groups: list[Rewarded]) -> dict[str, float | None]:
        if not (self.functions or self.environment):
            return {}
        totals = [[total for total in group.totals if total is not None] for group in groups]
        metrics = {
            "reward": _mean(total for group in totals for total in group),
            "reward_std": _mean(statistics.stdev(group) for group in totals if len(group) > 1),
            "no_signal_share": _mean(not group.has_signal for group in groups),
        }
        if unrewarded := sum(group.totals.count(None) for group in groups):
            metrics["unrewarded_samples"] = unrewarded
        for name in groups[0].by_name:
            metrics[f"rewards/{name}"] = _mean(value for group in groups for value in group.by_name[name])
        logged = defaultdict(list)
        for group in groups:
            for name, value in group.metrics.items():
                logged[name].append(value)
        return {f"rewards/{name}": _mean(values) for name, values in logged.items()} | metrics


def _failure(name: str, fault: RewardFault, group: Group) -> TaskFailure:
    return TaskFailure(f"the {name} {fault}, for {group.place} {group.when}.")


def _mean(values: Iterable[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return statistics.fmean(given) if given else None
