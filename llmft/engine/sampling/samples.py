"""What a caller asks the sampler for, what it gets, and how each token of a sample is chosen."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers import TopPLogitsWarper

from llmft.distributed.device import sent_to
from llmft.engine.engine import Engine
from llmft.types.examples import Example, Image, Tokens


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen, and where an answer ends."""

    stop_token_ids: tuple[int, ...]
    max_new_tokens: int
    max_total_tokens: int | None = None
    """The limit on a prompt and its answer together."""
    temperature: float = 0.0
    """A temperature of 0 means greedy decoding."""
    top_p: float = 1.0
    vocab_size: int | None = None
    """Only the ids below this are chosen."""

    def room_after(self, prompt_length: int) -> int:
        """The most tokens that an answer to such a prompt can have.

        >>> Decoding((), max_new_tokens=8, max_total_tokens=10).room_after(7)
        3
        """
        if self.max_total_tokens is None:
            return self.max_new_tokens
        return max(min(self.max_new_tokens, self.max_total_tokens - prompt_length), 0)


@dataclass(eq=False)
class KeptCache:
    """A sample's keys and values, kept for a later prompt that starts with its text, such as a dialogue's next turn.

    It is valid only while the weights stay the same. The sampler leaves it empty if memory is short.
    """

    data_rank: int | None = None
    """Where the sample ran. Only that data-parallel rank has the other fields."""
    ids: list[int] = field(default_factory=list)
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    decoding: Decoding
    seeds: Sequence[int] = (0,)
    """One seed for each sample that is wanted. Nothing else decides a sample's random numbers."""
    adapter: int = 0
    on_token: Callable[[int], None] | None = None
    """Is called with each token of the answer as it is chosen, on the ranks that work on this request."""
    kept: Sequence[KeptCache] = ()
    """One cache for each seed, or none. The prompt reuses the first cache, and each sample then fills its own."""
    images: tuple[Image, ...] = ()
    """The images in the prompt."""


@dataclass
class Generation:
    ids: list[int] = field(default_factory=list)
    """The chosen tokens, with the stop token if there was one."""
    log_probs: list[float] = field(default_factory=list)
    """The log-probability of each chosen token, after the temperature but before top-p. Greedy decoding uses 1."""
    finish_reason: Literal["stop", "length"] = "length"

    @property
    def answer_ids(self) -> list[int]:
        """The chosen tokens without the stop token."""
        return self.ids[:-1] if self.finish_reason == "stop" else self.ids


class Row:
    """One sample while it is being generated."""

    def __init__(self, request: Request, seed: int, kept: KeptCache | None = None) -> None:
        self.request = request
        self.kept = kept
        self.random = np.random.PCG64(seed)
        self.generation = Generation()

    @property
    def text(self) -> list[int]:
        return self.request.prompt + self.generation.ids

    @property
    def has_ended(self) -> bool:
        room = self.request.decoding.room_after(len(self.request.prompt))
        return self.generation.finish_reason == "stop" or len(self.generation.ids) >= room

    def append(self, token: int, log_prob: float) -> None:
        self.generation.ids.append(token)
        self.generation.log_probs.append(log_prob)
        if token in self.request.decoding.stop_token_ids:
            self.generation.finish_reason = "stop"
        elif self.request.on_token:
            self.request.on_token(token)


@dataclass(frozen=True)
class Group:
    """The samples of one prompt."""

    request: Request
    rows: list[Row]

    @classmethod
    def of(cls, request: Request) -> "Group":
        return cls(request, [Row(request, *pair) for pair in zip_longest(request.seeds, request.kept)])

    @property
    def room(self) -> int:
        return self.request.decoding.room_after(len(self.request.prompt))


def asking_for_next(ids: list[int], request: Request) -> Example:
    """Appends a placeholder target to the text, so that the model predicts the next token."""
    is_target = np.arange(len(ids) + 1) == len(ids)
    return Example((Tokens(np.array([*ids, 0], np.int32), is_target, request.adapter, request.images),))


def position_shift(request: Request, engine: Engine) -> int:
    """A generated token's position less its index. It is 0 unless an image has fewer positions than tokens."""
    return engine.scorer.vision.shift_after(request.images) if engine.scorer.vision else 0


def add_tokens(rows: list[Row], logits: Tensor, places: Sequence[int], engine: Engine) -> None:
    """Chooses and appends each row's next token, from the logits at its place. It waits for the device once."""
    by_decoding: dict[tuple[object, ...], list[tuple[Row, int]]] = defaultdict(list)
    for row, place in zip(rows, places, strict=True):
        decoding = row.request.decoding
        by_decoding[decoding.temperature, decoding.top_p, decoding.vocab_size].append((row, place))
    results = []
    for batch in by_decoding.values():
        first_row, _ = batch[0]
        decoding = first_row.request.decoding
        batch_places = sent_to(logits.device, torch.tensor([place for _, place in batch]))
        batch_logits = logits.index_select(0, batch_places).float()
        if decoding.temperature not in (0, 1):
            batch_logits = batch_logits / decoding.temperature
        log_probs = batch_logits.log_softmax(-1)
        if engine.scorer.vision:  # if the image token were sampled, a later pass would look for an image there
            log_probs[:, engine.scorer.vision.token_id] = -math.inf
        tokens = _choose(log_probs, decoding, [row.random for row, _ in batch])
        if engine.topology.degrees.tensor > 1:  # if rounding made these ranks disagree on a token, they would hang
            dist.broadcast(tokens, group=engine.topology.group("tensor"), group_src=0)
        results.append(torch.cat([tokens[:, None], log_probs.gather(1, tokens[:, None])], dim=1))  # fp32 holds any id
    in_order = [row for batch in by_decoding.values() for row, _ in batch]
    for row, (token, log_prob) in zip(in_order, torch.cat(results).tolist(), strict=True):
        row.append(int(token), log_prob)


def _choose(log_probs: Tensor, decoding: Decoding, generators: list[np.random.PCG64]) -> Tensor:
    allowed = log_probs[:, : decoding.vocab_size]
    if not decoding.temperature:
        return allowed.argmax(-1)
    if decoding.top_p < 1:
        allowed = TopPLogitsWarper(decoding.top_p)(None, allowed)
    return draw(allowed, generators)


def draw(logits: Tensor, generators: list[np.random.PCG64]) -> Tensor:
    """Samples a token for each row, with that row's generator.

    With the Gumbel-max trick, rounding changes the choice only at a near tie, whereas a cumulative sum would carry the
    rounding errors of all earlier tokens. The trick is applied twice, to choose a block of the vocabulary and then a
    token within it, so that it needs few random numbers.
    """
    side = math.isqrt(logits.shape[1] - 1) + 1
    blocks = F.pad(logits, (0, side * side - logits.shape[1]), value=-math.inf).view(-1, side, side)
    # The raw stream is stable across NumPy's versions, and the same on every device.
    uniform = ((np.stack([generator.random_raw((2, side)) for generator in generators]) >> 12) + 0.5) / 2**52
    noise = sent_to(logits.device, torch.from_numpy(-np.log(-np.log(uniform))).float())
    block = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)
    within = (blocks[torch.arange(len(blocks), device=block.device), block] + noise[:, 1]).argmax(-1)
    return (block * side + within).clamp(max=logits.shape[1] - 1)  # logits of NaN may point anywhere
