"""Turns prompts into samples, rewards and examples, for an objective that trains on the model's own answers.

A sample stays token ids throughout. Its text is made only for the rewards and the log, and is never tokenised again.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.store.example_source import ExampleSource
from llmft.engine.sampling import Decoding, Generation, Request, Sampler
from llmft.model.loading.initial_values import seed_of
from llmft.rollouts.rewarder import Group, Rewarder
from llmft.types.examples import Example, Tokens


@dataclass(frozen=True)
class Rollout:
    examples: list[Example]
    """The samples, group by group. Each has the values `completion` and `reward`, which is None if no reward applies.
    """
    lines: list[dict[str, Any]]
    """A line of `samples.jsonl` for each sample."""
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Rollouts:
    sampler: Sampler
    samples_per_prompt: int
    decoding: Decoding
    tokenizer: HfTokenizer
    rewarder: Rewarder

    def roll_out(self, source: ExampleSource, indices: Sequence[int], step: int, seed: int | None) -> Rollout:
        """Samples answers after `step` training steps. Without a seed, each row gets one greedy answer. Collective."""
        groups = self.sampler.sample(self.requests(source, indices, step, seed))
        return self.rewarded(source, indices, step, groups, is_evaluation=seed is None)

    def requests(self, source: ExampleSource, indices: Sequence[int], step: int, seed: int | None) -> list[Request]:
        count = 1 if seed is None else self.samples_per_prompt
        decoding = replace(self.decoding, temperature=0.0) if seed is None else self.decoding
        return [
            Request(
                _prompt_of(row),
                decoding,
                seeds=[seed_of(seed, step, int(index), sample) for sample in range(count)],
                adapter=self.sampler.engine.adapter,
            )
            for row, index in zip(source.take(indices), indices, strict=True)
        ]

    def rewarded(
        self,
        source: ExampleSource,
        indices: Sequence[int],
        step: int,
        groups: Sequence[list[Generation]],
        is_evaluation: bool = False,
    ) -> Rollout:
        """Makes examples of what the sampler has returned for `requests`. Collective."""
        rows = source.take(indices)
        prompts = list(map(_prompt_of, rows))
        answers = [[generation.ids for generation in group] for group in groups]
        texts = [list(map(self._text_of, group)) for group in groups]
        when = f"in the evaluation after step {step}" if is_evaluation else f"at step {step + 1}"
        places = [f"{source.data.place(int(index))} {when}" for index in indices]
        rewarded = self.rewarder.reward(list(map(Group, rows, answers, texts, places)), step)

        examples = []
        lines = []
        for prompt, group_answers, group_texts, rewards in zip(prompts, answers, texts, rewarded, strict=True):
            for sample, (ids, text, reward) in enumerate(zip(group_answers, group_texts, rewards.totals, strict=True)):
                is_target = np.arange(len(prompt) + len(ids)) >= len(prompt)
                tokens = Tokens(np.array(prompt + ids, np.int32), is_target)
                examples.append(Example((tokens,), {"reward": reward, "completion": text}))
                line = {"step": step + 1, "prompt_ids": prompt, "completion_ids": ids, "completion": text}
                line["reward"] = reward
                extras = {name: values[sample] for name, values in rewards.columns.items() if name not in line}
                lines.append(line | extras)
        lengths = _length_metrics([generation for group in groups for generation in group])
        return Rollout(examples, lines, self.rewarder.metrics(rewarded) | lengths)

    def _text_of(self, generation: Generation) -> str:
        return str(self.tokenizer.decode(generation.answer_ids, skip_special_tokens=True))


def _prompt_of(row: Example) -> list[int]:
    return row.sequences[0].ids[:-1].tolist()  # the last token is a placeholder for the answer


def _length_metrics(generations: list[Generation]) -> dict[str, Any]:
    lengths = [len(generation.ids) for generation in generations]
    cut_off = statistics.fmean(generation.finish_reason == "length" for generation in generations)
    return {"sample_tokens": statistics.fmean(lengths), "longest_sample": max(lengths), "cut_off_share": cut_off}
