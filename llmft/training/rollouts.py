"""For an objective that trains on the model's own answers: from prompts to samples, their rewards, and examples.

A sample stays token ids throughout. Its text is made only for the rewards and the log, and is never tokenised again.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmft.data.tokenizer import HfTokenizer
from llmft.engine.decoding import Limits
from llmft.engine.sampling import Request, Sampler
from llmft.examples import Example, Tokens
from llmft.model.loading.initial_values import seed_of
from llmft.objectives.base import Sampling
from llmft.training.example_source import ExampleSource
from llmft.training.rewarding import Group, Rewarder


@dataclass(frozen=True)
class Rollout:
    examples: list[Example]
    """Group by group. Each has the value `reward`, which is None if no reward applies to it."""
    lines: list[dict[str, Any]]
    """For `samples.jsonl`."""
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Rollouts:
    sampler: Sampler
    sampling: Sampling
    limits: Limits
    tokenizer: HfTokenizer
    rewarder: Rewarder

    def roll_out(self, source: ExampleSource, indices: Sequence[int], step: int, seed: int | None) -> Rollout:
        """After `step` steps. Without a seed, each prompt gets one greedy answer. Collective."""
        rows, size = source.take(indices), 1 if seed is None else self.sampling.per_prompt
        prompts = [row.sequences[0].ids[:-1].tolist() for row in rows]  # the last token only holds the answer's place
        seeds = [[seed_of(seed, step, int(index), place) for place in range(size)] for index in indices]
        temperature = 0.0 if seed is None else self.sampling.temperature
        groups = self.sampler.sample(list(map(Request, prompts, seeds)), self.limits, temperature)
        answers = [[sample.ids for sample in group] for group in groups]
        texts = [list(map(self._text_of, group)) for group in answers]
        when = f"in the evaluation after step {step}" if seed is None else f"at step {step + 1}"
        places = [f"{source.data.place(int(index))} {when}" for index in indices]
        rewarded = self.rewarder.reward(list(map(Group, rows, answers, texts, places)), step)

        examples, lines = [], []
        for prompt, own_answers, own_texts, own in zip(prompts, answers, texts, rewarded, strict=True):
            for place, (ids, text, reward) in enumerate(zip(own_answers, own_texts, own.totals, strict=True)):
                tokens = Tokens(np.array(prompt + ids, np.int32), np.arange(len(prompt) + len(ids)) >= len(prompt))
                examples.append(Example((tokens,), {"reward": reward}))
                line = {"step": step + 1, "prompt_ids": prompt, "completion_ids": ids, "completion": text}
                line["reward"] = reward
                lines.append(line | {name: values[place] for name, values in own.columns.items() if name not in line})
        lengths = self._length_metrics([ids for group in answers for ids in group])
        return Rollout(examples, lines, self.rewarder.metrics(rewarded) | lengths)

    def _text_of(self, ids: list[int]) -> str:
        answer = ids[:-1] if ids[-1] in self.limits.stop_token_ids else ids
        return str(self.tokenizer.decode(answer, skip_special_tokens=True))

    def _length_metrics(self, answers: list[list[int]]) -> dict[str, Any]:
        lengths = list(map(len, answers))
        cut_off = statistics.fmean(ids[-1] not in self.limits.stop_token_ids for ids in answers)
        return {"sample_tokens": statistics.fmean(lengths), "longest_sample": max(lengths), "cut_off_share": cut_off}
