"""Greedy answers during training. They go through the same passes as evaluation, so every layout can make them.

There is no key-value cache: each new token runs the whole text again. That suits a few short samples, and nothing more.
"""

from typing import Any

import numpy as np
import torch

from llmft.checkpoint.state import RunIdentity
from llmft.config.recipe import Recipe
from llmft.data.prompting import encode_prompt
from llmft.data.store import ExampleSet
from llmft.data.stream import BatchStream
from llmft.examples import Tokens
from llmft.microbatch import Microbatch, Scores
from llmft.parallel.passes import Passes

_DEFAULT_PROMPTS = 2


class Sampler:
    def __init__(
        self,
        recipe: Recipe,
        passes: Passes,
        stream: BatchStream,
        tokenizer: Any,
        identity: RunIdentity,
        evals: dict[str, ExampleSet],
    ) -> None:
        self._passes, self._stream, self._tokenizer = passes, stream, tokenizer
        self._stops = {*identity.stop_token_ids, tokenizer.eos_token_id}
        self._longest = recipe.seq_len_of(recipe.train_loader)
        self._prompts: list[list[int]] = []
        settings = recipe.callbacks.generate_callback
        self._most_tokens = settings.max_new_tokens if settings else 0
        if settings and settings.prompts:
            conversations = [[{"role": "user", "content": prompt}] for prompt in settings.prompts]
            self._prompts = [encode_prompt(tokenizer, identity.prompt_format, turns) for turns in conversations]
        elif settings:
            held = next(iter(evals.values()))
            sequences = [held[index][0] for index in range(min(_DEFAULT_PROMPTS, len(held)))]
            self._prompts = [sequence.ids[: sequence.is_target.argmax()].tolist() for sequence in sequences]

    def generate(self) -> list[tuple[str, str]]:
        """Each prompt and its answer. Collective."""
        answers: list[list[int]] = [[] for _ in self._prompts]
        going = [index for index, prompt in enumerate(self._prompts) if len(prompt) < self._longest]
        for _ in range(self._most_tokens):
            if not going:
                break
            tokens = self._next_tokens([self._prompts[index] + answers[index] for index in going])
            for index, token in zip(list(going), tokens, strict=True):
                answers[index] += [] if token in self._stops else [token]
                if token in self._stops or len(self._prompts[index]) + len(answers[index]) >= self._longest:
                    going.remove(index)
        decode = self._tokenizer.decode
        return [(decode(p, skip_special_tokens=True), decode(a)) for p, a in zip(self._prompts, answers, strict=True)]

    def _next_tokens(self, texts: list[list[int]]) -> list[int]:
        # A placeholder target after each text makes the model predict there.
        examples = [(Tokens(np.array([*ids, 0], np.int32), np.arange(len(ids) + 1) == len(ids)),) for ids in texts]
        chosen = torch.zeros(len(texts), dtype=torch.int64, device=self._passes.topology.device)

        def record(microbatch: Microbatch, scores: Scores) -> None:
            if self._passes.reports:
                chosen[microbatch.examples] = scores.likeliest[microbatch.target_prediction]

        self._passes.infer(self._stream.batch(examples, range(len(examples))).microbatches, record)
        return self._passes.topology.sum(chosen).tolist()
