"""For an objective that trains on the model's own answers: from prompts to samples, their rewards, and examples.

A sample stays token ids throughout. Its text is made only for the rewards and the log, and is never tokenised again.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from llmft.checkpoint.agreement import on_every_rank
from llmft.data.tokenizer import HfTokenizer
from llmft.engine.decoding import Limits
from llmft.engine.sampling import Request, Sampler
from llmft.errors import TrainingError
from llmft.examples import Example, Tokens
from llmft.model.loading.initial_values import seed_of
from llmft.objectives.base import Sampling
from llmft.topology import Channel
from llmft.training.example_source import ExampleSource
from llmft.training.reward_functions import RewardFault, RewardFunction

_Rewards = dict[str, list[float | None]]
"""For one group: each function's reward for each sample."""


@dataclass(frozen=True)
class Rollout:
    examples: list[Example]
    """Group by group. With rewards, each has the value `reward`."""
    lines: list[dict[str, Any]]
    """For `samples.jsonl`."""
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Rollouts:
    sampler: Sampler
    channel: Channel
    sampling: Sampling
    limits: Limits
    tokenizer: HfTokenizer
    functions: list[RewardFunction]
    total_steps: int

    def roll_out(self, source: ExampleSource, indices: Sequence[int], step: int, seed: int | None) -> Rollout:
        """After `step` steps. Without a seed, each prompt gets one greedy answer. Collective."""
        rows, size = source.take(indices), 1 if seed is None else self.sampling.per_prompt
        prompts = [row.sequences[0].ids[:-1].tolist() for row in rows]  # the last token only holds the answer's place
        seeds = [[seed_of(seed, step, int(index), place) for place in range(size)] for index in indices]
        temperature = 0.0 if seed is None else self.sampling.temperature
        groups = self.sampler.sample(list(map(Request, prompts, seeds)), self.limits, temperature)
        answers = [[sample.ids for sample in group] for group in groups]
        texts = [list(map(self._text_of, group)) for group in answers]

        def reward_group(at: int) -> _Rewards:
            arguments = _arguments(rows, at, texts[at], answers[at], step, self.total_steps)
            found = {}
            for function in self.functions:
                try:
                    found[function.name] = function(arguments)
                except RewardFault as fault:
                    when = f"in the evaluation after step {step}" if seed is None else f"at step {step + 1}"
                    raise TrainingError(
                        f"the reward {function.name} {fault}, for {source.data.place(int(indices[at]))} {when}. "
                        "Earlier checkpoints stand: mend it, and continue with autoresume=true."
                    ) from None
            return found

        channel, ranks = self.channel, self.channel.size
        by_rank = on_every_rank(channel, lambda: list(map(reward_group, range(channel.rank, len(rows), ranks))))
        rewards: list[_Rewards] = [by_rank[at % ranks][at // ranks] for at in range(len(rows))]
        totals = [self._totals(own, size) for own in rewards]

        examples, lines = [], []
        for prompt, *group in zip(prompts, answers, texts, totals, strict=True):
            for ids, text, reward in zip(*group, strict=True):
                tokens = Tokens(np.array(prompt + ids, np.int32), np.arange(len(prompt) + len(ids)) >= len(prompt))
                examples.append(Example((tokens,), {"reward": reward}))
                line = {"step": step + 1, "prompt_ids": prompt, "completion_ids": ids, "completion": text}
                lines.append(line | {"reward": reward if self.functions else None})
        metrics = _reward_metrics(rewards, totals) if self.functions and size > 1 else {}
        return Rollout(examples, lines, metrics | self._length_metrics([ids for group in answers for ids in group]))

    def _text_of(self, ids: list[int]) -> str:
        answer = ids[:-1] if ids[-1] in self.limits.stop_token_ids else ids
        return str(self.tokenizer.decode(answer, skip_special_tokens=True))

    def _totals(self, rewards: _Rewards, size: int) -> list[float]:
        weights = self.sampling.rewards
        return [float(sum(weights[name] * (own[at] or 0) for name, own in rewards.items())) for at in range(size)]

    def _length_metrics(self, answers: list[list[int]]) -> dict[str, Any]:
        lengths = list(map(len, answers))
        cut_off = statistics.fmean(ids[-1] not in self.limits.stop_token_ids for ids in answers)
        return {"sample_tokens": statistics.fmean(lengths), "longest_sample": max(lengths), "cut_off_share": cut_off}


def _arguments(
    rows: list[Example], at: int, texts: list[str], answers: list[list[int]], step: int, total_steps: int
) -> dict[str, Any]:
    """For the group of `rows[at]`. A column that only other rows have is None, as it would be in a table."""
    prompt, columns, count = rows[at].values["prompt"], rows[at].values["columns"], len(texts)
    names = dict.fromkeys(name for row in rows for name in row.values["columns"])
    is_conversation = isinstance(prompt, list)
    return {name: [columns.get(name)] * count for name in names} | {
        "prompts": [prompt] * count,
        "completions": [[{"role": "assistant", "content": text}] for text in texts] if is_conversation else texts,
        "completion_ids": answers,
        "trainer_state": SimpleNamespace(global_step=step, max_steps=total_steps),
    }


def _reward_metrics(rewards: list[_Rewards], totals: list[list[float]]) -> dict[str, Any]:
    metrics: dict[str, Any] = {
        "reward": statistics.fmean(total for group in totals for total in group),
        "reward_std": statistics.fmean(map(statistics.stdev, totals)),
        "no_signal_share": statistics.fmean(len(set(group)) == 1 for group in totals),
    }
    short_names = [name.partition(":")[2] for name in rewards[0]]
    for name, short in zip(rewards[0], short_names, strict=True):
        given = [value for group in rewards for value in group[name] if value is not None]
        metrics[f"rewards/{short if short_names.count(short) == 1 else name}"] = (
            statistics.fmean(given) if given else None
        )
    return metrics
