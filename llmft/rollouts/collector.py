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
from llmft.engine.sampler import Decoding, Generation, Request, Sampler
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
        rows = source.take(indices)
        prompts = [row.sequences[0].ids[:-1].tolist() for row in rows]  # the last token is a placeholder for the answer
        count = 1 if seed is None else self.samples_per_prompt
        decoding = replace(self.decoding, temperature=0.0) if seed is None else self.decoding
        requests = [
            Request(
                prompt,
                decoding,
                seeds=[seed_of(seed, step, int(index), sample) for sample in range(count)],
                adapter=self.sampler.engine.adapter,
            )
            for prompt, index in zip(prompts, indices, strict=True)
        ]
        groups = self.sampler.sample(requests)
        answers = [[generation.ids for generation in group] for group in groups]
        texts = [list(map(self._text_of, group)) for group in groups]
        when = f"in the evaluation after step {step}" if seed is None else f"at step {step + 1}"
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


def _length_metrics(generations: list[Generation]) -> dict[str, Any]:
    lengths = [len(generation.ids) for generation in generations]
    cut_off = statistics.fmean(generation.finish_reason == "length" for generation in generations)
    return {"sample_tokens": statistics.fmean(lengths), "longest_sample": max(lengths), "cut_off_share": cut_off}
