"""Turns prompts into rollouts, rewards and examples, for an objective that trains on the model's own answers.

A sample stays token ids throughout. It is decoded only for the rewards and the log, and never tokenised again.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images.marks import as_text
from llmft.data.store.example_set import ExampleSet
from llmft.data.store.example_source import ExampleSource
from llmft.distributed.topology import Channel
from llmft.engine.sampling import Decoding, Sampler
from llmft.model.loading.initial_values import seed_of
from llmft.rollouts.episode import Episode
from llmft.rollouts.player import Group, Player, Rounds, run_rounds
from llmft.rollouts.rewarder import Rewarded, Rewarder
from llmft.types.examples import Example, Tokens

Line = dict[str, Any]


class RewardedGroup(NamedTuple):
    """A group that has been played and rewarded."""

    group: Group
    rewards: Rewarded


@dataclass(frozen=True)
class Rollout:
    """All that has been sampled for one step."""

    examples: list[Example]
    """The samples, group by group, with a sequence for each fork.

    Each has the values `row`, `completion`, `is_cut_off`, `log_probs` and `reward`, which is None if no reward applies.
    """
    metrics: dict[str, Any]
    lines: list[list[Line]] = field(default_factory=list)
    """For each sample, its lines of `samples.jsonl`: one for each fork."""
    errors: list[str] = field(default_factory=list)
    """The distinct errors that the model got from its tools."""

    def to_json(self) -> dict[str, Any]:
        """An image is stored as its start alone, since the example's row has the rest."""

        def stored(tokens: Tokens) -> list[list[int]]:
            return [tokens.ids.tolist(), tokens.is_target.tolist(), [image.start for image in tokens.images]]

        return vars(self) | {"examples": [(list(map(stored, one.sequences)), one.values) for one in self.examples]}

    @classmethod
    def from_json(cls, stored: dict[str, Any], rows: ExampleSet) -> "Rollout":
        def tokens(row: int, ids: list[int], is_target: list[bool], starts: list[int]) -> Tokens:
            pairs = zip(rows[row][0].images, starts, strict=True)
            images = tuple(image.moved(start - image.start) for image, start in pairs)
            return Tokens(np.array(ids, np.int32), np.array(is_target, bool), images=images)

        examples = [
            Example(tuple(tokens(values["row"], *sequence) for sequence in sequences), values)
            for sequences, values in stored["examples"]
        ]
        return cls(examples, stored["metrics"], stored["lines"], stored["errors"])


@dataclass(frozen=True)
class Rollouts:
    """Plays and rewards a task's prompts, for training and for evaluation."""

    player: Player
    rewarder: Rewarder
    tokenizer: HfTokenizer
    decoding: Decoding
    samples_per_prompt: int
    most_at_once: int
    """The most rollouts in an evaluation that use an environment at the same time."""
    private_texts: dict[str, str] = field(default_factory=dict)
    """Parts of a prompt that came from an environment variable, and what the log shows in their place."""

    def on_one_rank(self) -> "Rollouts":
        """Returns a copy none of whose methods is collective."""
        alone = Channel()
        return replace(self, player=replace(self.player, channel=alone), rewarder=replace(self.rewarder, channel=alone))

    def evaluate(self, sampler: Sampler, source: ExampleSource, indices: Sequence[int], step: int) -> list[Example]:
        """Returns one greedy rollout for each row, after `step` training steps. Collective."""
        when = f"in the evaluation after step {step}"
        rows = zip(source.take(indices), indices, strict=True)
        groups = [Group.for_evaluation(row, index, source.data.place(index), when) for row, index in rows]
        return self.summarise(self.judge_greedily(sampler, groups, step), step).examples

    def judge_greedily(self, sampler: Sampler, groups: list[Group], step: int) -> list[RewardedGroup]:
        """Plays the groups at a temperature of 0, and rewards them. Collective."""
        greedy = replace(self, decoding=replace(self.decoding, temperature=0.0))
        size = self.most_at_once if self.player.world else len(groups)
        judged = []
        for start in range(0, len(groups), size):
            part = groups[start : start + size]
            run_rounds(greedy.play(part, sampler.engine.adapter), sampler.sample)
            judged += self.judge(part, step)
        return judged

    def groups(self, source: ExampleSource, indices: Sequence[int], step: int, seed: int) -> list[Group]:
        """Returns the groups to play for the update that follows `step` steps."""
        groups = []
        seen: Counter[int] = Counter()
        for row, index in zip(source.take(indices), indices, strict=True):
            parts = (seed, step, index, *range(seen[index]))  # a mixture may draw a row twice for one step
            seen[index] += 1
            seeds = [seed_of(*parts, sample) for sample in range(self.samples_per_prompt)]
            groups.append(Group(row, index, source.data.place(index), f"at step {step + 1}", seeds, seed_of(parts)))
        return groups

    def play(self, groups: list[Group], adapter: int) -> Rounds[None]:
        """Fills in the groups' episodes. `judge` must follow, since it gives back the environments. Collective."""
        try:
            yield from self.player.play(groups, self.decoding, adapter)
        except BaseException:
            self.player.close(groups)
            raise

    def judge(self, groups: list[Group], step: int) -> list[RewardedGroup]:
        """Rewards groups that have been played, and gives back their environments. Collective."""
        try:
            return list(map(RewardedGroup, groups, self.rewarder.reward(groups, step)))
        finally:
            self.player.close(groups)

    def summarise(self, judged: list[RewardedGroup], step: int) -> Rollout:
        """Turns rewarded groups into the examples to train on, with their metrics and their lines for the log."""
        examples = []
        lines = []
        for group, rewards in judged:
            for sample, episode in enumerate(group.episodes):
                values = {
                    "row": group.index,
                    "reward": rewards.totals[sample],
                    "completion": "\n".join(episode.texts),
                    "is_cut_off": episode.is_cut_off,
                    "log_probs": [log_prob for fork in episode.forks for log_prob in fork.log_probs],
                }
                examples.append(Example(tuple(fork.tokens for fork in episode.forks), values))
                lines.append(self._lines(group, rewards, sample, step))
        episodes = [episode for group, _ in judged for episode in group.episodes]
        metrics = self.rewarder.metrics([rewards for _, rewards in judged]) | self._metrics(episodes)
        errors = dict.fromkeys(error for episode in episodes for error in episode.errors)
        return Rollout(examples, metrics, lines, list(errors))

    def _lines(self, group: Group, rewards: Rewarded, sample: int, step: int) -> list[Line]:
        episode = group.episodes[sample]
        lines = []
        for number, fork in enumerate(episode.forks):
            line: Line = {"step": step + 1, "row": group.place}
            if len(episode.forks) > 1:
                line["fork"] = number
            line |= {
                "prompt": self._without_private_texts(as_text(self.tokenizer, fork.prompt, fork.images)),
                "completion": self.tokenizer.decode(fork.ids) if self.player.world else episode.texts[0],
                "reward": rewards.totals[sample],
                "rewards": {name: values[sample] for name, values in rewards.by_name.items()},
                "advantage": None,  # the feed fills it in, once the objective has seen the whole step
                "is_cut_off": episode.is_cut_off,
                "prompt_ids": fork.prompt,
                "completion_ids": fork.ids,
                "completion_mask": list(map(int, fork.is_sampled)),
                "log_probs": fork.log_probs,
            }
            if self.player.world and fork is episode.forks[-1]:
                line["messages"] = episode.messages
            lines.append(line | {name: values[sample] for name, values in rewards.columns.items() if name not in line})
        return lines

    def _without_private_texts(self, text: str) -> str:
        for private, expression in self.private_texts.items():
            text = text.replace(private, expression)
        return text

    def _metrics(self, episodes: list[Episode]) -> dict[str, Any]:
        lengths = [episode.sampled_tokens for episode in episodes]
        metrics = {
            "sample_tokens": statistics.fmean(lengths),
            "longest_sample": max(lengths),
            "cut_off_share": statistics.fmean(episode.is_cut_off for episode in episodes),
        }
        if self.player.world:
            metrics["turns"] = statistics.fmean(episode.turns for episode in episodes)
            metrics["tool_calls"] = sum(episode.tool_calls for episode in episodes)
            metrics["tool_errors"] = sum(len(episode.errors) for episode in episodes)
        return metrics
