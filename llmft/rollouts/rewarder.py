"""Gives groups of samples their rewards. The groups are spread over the ranks, and every rank gets all results."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from llmft.data.store.example_set import ExampleSet
from llmft.distributed.agreement import on_every_rank
from llmft.distributed.topology import Channel
from llmft.errors import TaskFailure
from llmft.rollouts.reward_functions import LARGEST_VALUE, RewardFault, RewardFunction
from llmft.types.examples import Example


class Group(NamedTuple):
    """One prompt's row, with its samples as token ids and as text."""

    row: Example
    answers: list[list[int]]
    texts: list[str]
    place: str
    """The row's file and line, and the step, for an error message."""


class Rewarded(NamedTuple):
    """The rewards of one group. Each list has an item for each sample."""

    totals: list[float | None]
    """The weighted sum of the sample's rewards, or None if no reward applies."""
    by_function: dict[str, list[float | None]]
    metrics: dict[str, float | None]
    """What the reward functions gave to `log_metric`. None stands for a value that is not finite."""
    columns: dict[str, list[Any]]
    """What the reward functions gave to `log_extra`."""


def column_names(sets: Iterable[ExampleSet]) -> list[str]:
    """Returns the columns of all rows, so that a reward's arguments do not depend on which rows share a step."""
    names: dict[str, None] = {}
    for examples in sets:
        for index in range(len(examples)):
            names |= dict.fromkeys(examples.values(index)["columns"])
    return list(names)


@dataclass(frozen=True)
class Rewarder:
    functions: list[RewardFunction]
    weights: Mapping[str, float]
    columns: list[str]
    total_steps: int
    channel: Channel

    def reward(self, groups: Sequence[Group], step: int) -> list[Rewarded]:
        """The ranks take the groups in turn, and then exchange their results. Collective."""
        rank = self.channel.rank
        ranks = self.channel.size
        by_rank = on_every_rank(self.channel, lambda: [self._reward(group, step) for group in groups[rank::ranks]])
        return [Rewarded(*by_rank[index % ranks][index // ranks]) for index in range(len(groups))]

    def _reward(self, group: Group, step: int) -> Rewarded:
        rewarded = Rewarded(totals=[], by_function={}, metrics={}, columns={})
        count = len(group.texts)

        def log_metric(name: str, value: float) -> None:
            rewarded.metrics[str(name)] = float(value) if abs(float(value)) <= LARGEST_VALUE else None

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != count:
                raise ValueError(f"log_extra got {len(values)} values for {count} completions")
            rewarded.columns[str(column)] = json.loads(json.dumps(list(values), default=str))

        arguments = self._arguments(group, step) | {"log_metric": log_metric, "log_extra": log_extra}
        for function in self.functions:
            try:
                rewarded.by_function[function.name] = function(arguments)
            except RewardFault as fault:
                raise TaskFailure(f"the reward {function.name} {fault}, for {group.place}.") from None
        for sample in range(count):
            given = {name: values[sample] for name, values in rewarded.by_function.items()}
            terms = [self.weights[name] * value for name, value in given.items() if value is not None]
            rewarded.totals.append(sum(terms) if terms else None)
        return rewarded

    def _arguments(self, group: Group, step: int) -> dict[str, Any]:
        """Returns a reward function's arguments. A column that only other rows have is None, as in a table."""
        prompt = group.row.values["prompt"]
        columns = group.row.values["columns"]
        count = len(group.texts)
        as_messages = [[{"role": "assistant", "content": text}] for text in group.texts]
        return {name: [columns.get(name)] * count for name in self.columns} | {
            "prompts": [prompt] * count,
            "completions": as_messages if isinstance(prompt, list) else group.texts,
            "completion_ids": group.answers,
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.total_steps),
        }

    def metrics(self, groups: list[Rewarded]) -> dict[str, float | None]:
        if not self.functions:
            return {}
        totals = [[total for total in group.totals if total is not None] for group in groups]
        metrics = {
            "reward": _mean(total for group in totals for total in group),
            "reward_std": _mean(statistics.stdev(group) for group in totals if len(group) > 1),
            "no_signal_share": _mean(len(set(group)) <= 1 for group in totals),
        }
        short_names = [function.name.partition(":")[2] for function in self.functions]
        for function, short in zip(self.functions, short_names, strict=True):
            label = short if short_names.count(short) == 1 else function.name
            metrics[f"rewards/{label}"] = _mean(value for group in groups for value in group.by_function[function.name])
        logged = defaultdict(list)
        for group in groups:
            for name, value in group.metrics.items():
                logged[name].append(value)
        return {f"rewards/{name}": _mean(values) for name, values in logged.items()} | metrics


def _mean(values: Iterable[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return statistics.fmean(given) if given else None
