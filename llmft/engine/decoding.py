"""Greedy decoding, whatever sampling settings the base model came with. An answer leaves out the token that ends it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from llmft.examples import Example, Tokens
from llmft.model.loading.architectures import for_the_language_model
from llmft.scores import Scores


@dataclass(frozen=True)
class Limits:
    stop_token_ids: Sequence[int]
    most_new_tokens: int
    most_tokens: int | None = None
    """Of a prompt and its answer together."""

    def room_after(self, prompt_tokens: int) -> int:
        return min(self.most_new_tokens, self.most_tokens - prompt_tokens) if self.most_tokens else self.most_new_tokens


def decode_by_scoring(
    score: Callable[[list[Example]], Scores], prompts: list[list[int]], limits: Limits
) -> list[list[int]]:
    """Each new token runs the whole text again. That works on every layout, and suits a few short answers."""
    answers: list[list[int]] = [[] for _ in prompts]

    def has_room(index: int) -> bool:
        return len(answers[index]) < limits.room_after(len(prompts[index]))

    unfinished = [index for index in range(len(prompts)) if has_room(index)]
    while unfinished:
        likeliest = score([_asking_for_next(prompts[index] + answers[index]) for index in unfinished]).likeliest
        assert likeliest is not None
        going_on = []
        for index, token in zip(unfinished, likeliest.tolist(), strict=True):
            if token not in limits.stop_token_ids:
                answers[index].append(token)
                going_on.append(index)
        unfinished = [index for index in going_on if has_room(index)]
    return answers


def _asking_for_next(ids: list[int]) -> Example:
    """A placeholder target after the text makes the model predict there."""
    return Example((Tokens(np.array([*ids, 0], np.int32), np.arange(len(ids) + 1) == len(ids)),))


def decode_with_cache(
    transformer: Any, attention: str, prompts: list[list[int]], limits: Limits, streamer: Any
) -> list[list[int]]:
    """Through transformers' key-value cache, which needs the whole model and its own `attention`."""
    stops, width, device = list(limits.stop_token_ids), max(map(len, prompts)), transformer.device
    ids = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    room = (limits.most_tokens or 0) - width
    attention_for_scoring = transformer.config._attn_implementation
    transformer.set_attn_implementation(for_the_language_model(transformer.config, attention))
    try:
        output = transformer.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=min(limits.most_new_tokens, room) if room > 0 else limits.most_new_tokens,
            max_length=None,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=stops,
            pad_token_id=stops[0],
            use_cache=True,
            streamer=streamer,
        )
    finally:
        transformer.set_attn_implementation(for_the_language_model(transformer.config, attention_for_scoring))
    answers = output[:, width:].tolist()
    return [answer[: next((i for i, token in enumerate(answer) if token in stops), None)] for answer in answers]
