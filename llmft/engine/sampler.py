"""Generates text for reinforcement learning, for samples during training, and for `eval` and `generate`.

With the model's key-value cache, each prompt runs once. Its cache is then copied for each of its samples, and a sample
leaves the batch when it ends. Where the cache cannot be used, as in a pipeline, each new token runs the whole text
again. Both ways choose the same tokens.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers import TopPLogitsWarper

from llmft.engine.engine import Engine
from llmft.model.forward.heads import LogitsHead
from llmft.types.examples import Example, Tokens
from llmft.types.microbatch import Continuation

_MOST_ROWS_WITHOUT_CACHE = 64  # samples in one pass; every rank holds a row of logits for each of them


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


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    decoding: Decoding
    seeds: Sequence[int] = (0,)
    """One seed for each sample that is wanted. Nothing else decides a sample's random numbers."""
    adapter: int = 0
    on_token: Callable[[int], None] | None = None
    """Is called with each token of the answer as it is chosen, on the ranks that work on this request."""


@dataclass
class Generation:
    ids: list[int] = field(default_factory=list)
    """The chosen tokens, with the stop token if there was one."""
    log_probs: list[float] = field(default_factory=list)
    """The log-probability of each chosen token, before the temperature is applied."""
    finish_reason: Literal["stop", "length"] = "length"

    @property
    def answer_ids(self) -> list[int]:
        """The chosen tokens without the stop token."""
        return self.ids[:-1] if self.finish_reason == "stop" else self.ids


@dataclass(frozen=True)
class CacheUse:
    """A way to use a model's key-value cache that has passed its parity check on the tiny model."""

    attention: str
    pads: bool
    """Whether prompts of different lengths can share a batch."""
    restarts_at: int | None = None
    """LongRoPE changes every position's encoding once a text is longer than this, which makes the cache stale."""


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    cache_use: CacheUse | None
    capacity: int
    """The most tokens in the cache. Only a single sample may exceed it."""

    def sample(self, requests: Sequence[Request]) -> list[list[Generation]]:
        """Samples from the current weights. All ranks must make the same requests, and all get the same samples."""
        groups = [_Group(request, [_Row(request, seed) for seed in request.seeds]) for request in requests]
        by_settings: dict[tuple[int, Decoding], list[_Group]] = defaultdict(list)
        for group in sorted(groups, key=lambda group: -len(group.request.prompt)):
            if group.room:
                by_settings[group.request.adapter, group.request.decoding].append(group)
        for (adapter, _), compatible in by_settings.items():
            engine = self.engine.for_adapter(adapter)
            if self.cache_use:
                self._sample_with_cache(engine, compatible, self.cache_use)
            else:
                _sample_without_cache(engine, [row for group in compatible for row in group.rows])
        return [[row.generation for row in group.rows] for group in groups]

    def _sample_with_cache(self, engine: Engine, groups: list["_Group"], use: CacheUse) -> None:
        """Divides the groups, which come longest prompt first, among the data-parallel ranks."""
        topology = engine.topology
        local_groups = groups[topology.data_rank :: topology.degrees.data]
        batches = self._batches([part for group in local_groups for part in group.split(self.capacity)], use)
        batch = next(batches, None)
        engine.runner.use_adapters([engine.adapter])
        with engine.runner.decoding(use.attention):
            while _needs_a_pass(engine, has_work=batch is not None):
                if batch is None:  # a dummy pass takes part in the other ranks' collectives
                    engine.runner.decode(Continuation(torch.zeros(1, 2, dtype=torch.long), torch.arange(2)[None]))
                    continue
                batch.advance(engine)
                if not batch.rows:
                    batch = next(batches, None)
        by_rank = topology.channel.gather([[vars(row.generation) for row in group.rows] for group in local_groups])
        for data_rank, results in enumerate(by_rank[:: topology.degrees.tensor]):
            for group, generations in zip(groups[data_rank :: topology.degrees.data], results, strict=True):
                for row, fields in zip(group.rows, generations, strict=True):
                    row.generation = Generation(**fields)

    def _batches(self, groups: list["_Group"], use: CacheUse) -> Iterator["_Batch"]:
        """Joins consecutive groups while their cache fits and their prompts can be padded to one length."""
        taken: list[_Group] = []
        for group in groups:
            if taken:
                rows = sum(len(other.rows) for other in (*taken, group))
                width = len(taken[0].request.prompt)
                is_too_large = rows * (width + group.room) > self.capacity
                may_restart = use.restarts_at is not None and width + group.room > use.restarts_at
                if is_too_large or (len(group.request.prompt) != width and (may_restart or not use.pads)):
                    yield _Batch(taken, use)
                    taken = []
            taken.append(group)
        if taken:
            yield _Batch(taken, use)


class _Row:
    """One sample while it is being generated."""

    def __init__(self, request: Request, seed: int) -> None:
        self.request = request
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
class _Group:
    """The samples of one prompt."""

    request: Request
    rows: list[_Row]

    @property
    def room(self) -> int:
        return self.request.decoding.room_after(len(self.request.prompt))

    def split(self, capacity: int) -> list["_Group"]:
        """Splits the samples into groups whose cache fits. Each of those groups runs the prompt again."""
        most = max(capacity // (len(self.request.prompt) + self.room), 1)
        return [replace(self, rows=self.rows[start : start + most]) for start in range(0, len(self.rows), most)]


class _Batch:
    """Some groups' unfinished samples, and the inputs of their next pass."""

    def __init__(self, groups: list[_Group], use: CacheUse) -> None:
        self.rows = [row for group in groups for row in group.rows]
        self._restarts_at = use.restarts_at
        self._sources = torch.tensor([index for index, group in enumerate(groups) for _ in group.rows])
        """For each sample, its row in the next pass. In the first pass, the samples of one prompt share a row."""
        self._inputs = _left_padded([group.request.prompt for group in groups])

    def advance(self, engine: Engine) -> None:
        """Adds one token to each sample."""
        logits, cache = engine.runner.decode(self._inputs)
        tokens = _add_tokens(self.rows, logits.float().log_softmax(-1)[self._sources], engine)
        unfinished = [index for index, row in enumerate(self.rows) if not row.has_ended]
        kept = self._sources[unfinished]
        self.rows = [self.rows[index] for index in unfinished]
        self._sources = torch.arange(len(kept))
        if not self.rows:
            return
        previous = self._inputs
        positions = previous.position_ids[kept, -1:] + 1
        if int(positions[0]) == self._restarts_at:  # the cache is stale from here on, so the whole text runs again
            self._inputs = _left_padded([row.text for row in self.rows])
            return
        if not torch.equal(kept, torch.arange(len(logits))):
            for layers in cache.values():
                layers.reorder_cache(kept.to(logits.device))
        mask = None if previous.attention_mask is None else F.pad(previous.attention_mask[kept], (0, 1), value=1)
        self._inputs = Continuation(tokens[unfinished, None], positions, mask, cache)


def _left_padded(texts: list[list[int]]) -> Continuation:
    lengths = torch.tensor([len(text) for text in texts])
    width = int(lengths.max())
    ids = torch.tensor([text[:1] * (width - len(text)) + text for text in texts])
    positions = torch.arange(width) - (width - lengths)[:, None]
    return Continuation(ids, positions.clamp(min=0), (positions >= 0).long() if lengths.min() < width else None)


def _needs_a_pass(engine: Engine, has_work: bool) -> bool:
    """FSDP gathers weights from every rank, so a rank without work takes part for as long as another has some."""
    if engine.placement.fsdp is None:
        return has_work
    return bool(engine.topology.sum(torch.tensor([float(has_work)], device=engine.topology.device)).item())


def _sample_without_cache(engine: Engine, rows: list[_Row]) -> None:
    """Every rank tracks every sample, and the engine divides the work of each pass among the ranks."""
    while rows:
        batch = rows[:_MOST_ROWS_WITHOUT_CACHE]
        waiting = rows[_MOST_ROWS_WITHOUT_CACHE:]
        logits = engine.score([_asking_for_next(row.text) for row in batch], LogitsHead()).outputs["logits"]
        _add_tokens(batch, logits.log_softmax(-1), engine)
        rows = [row for row in batch if not row.has_ended] + waiting


def _asking_for_next(ids: list[int]) -> Example:
    """Appends a placeholder target to the text, so that the model predicts the next token."""
    return Example((Tokens(np.array([*ids, 0], np.int32), np.arange(len(ids) + 1) == len(ids)),))


def _add_tokens(rows: list[_Row], log_probs: Tensor, engine: Engine) -> Tensor:
    """Chooses and appends each row's next token, and returns those tokens."""
    decoding = rows[0].request.decoding
    allowed = log_probs[:, : decoding.vocab_size]
    if not decoding.temperature:
        tokens = allowed.argmax(-1)
    else:
        scaled = allowed / decoding.temperature
        if decoding.top_p < 1:
            scaled = TopPLogitsWarper(decoding.top_p)(None, scaled)
        tokens = draw(scaled, [row.random for row in rows])
    if engine.topology.degrees.tensor > 1:  # if rounding made these ranks disagree on a token, they would hang
        dist.broadcast(tokens, group=engine.topology.group("tensor"), group_src=0)
    chosen = log_probs.gather(1, tokens[:, None])[:, 0]
    for row, token, log_prob in zip(rows, tokens.tolist(), chosen.tolist(), strict=True):
        row.append(token, log_prob)
    return tokens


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
    noise = torch.from_numpy(-np.log(-np.log(uniform))).float().to(logits.device)
    block = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)
    within = (blocks[torch.arange(len(blocks)), block] + noise[:, 1]).argmax(-1)
    return (block * side + within).clamp(max=logits.shape[1] - 1)  # logits of NaN may point anywhere
