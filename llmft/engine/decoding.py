"""Where an answer ends, and greedy decoding without a cache. An answer leaves out the token that ends it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from llmft.examples import Example, Tokens
from llmft.scores import Scores


@dataclass(frozen=True)
class Limits:
    stop_token_ids: Sequence[int]
    most_new_tokens: int
    most_tokens: int | None = None
    """Of a prompt and its answer together."""
    vocabulary: int | None = None
    """Only the ids below this are sampled."""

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
