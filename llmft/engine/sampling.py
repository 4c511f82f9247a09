"""Samples answers from the weights that are being trained, through the model's own key-value cache.

Each prompt runs once. Its cache is then copied for each of its samples, and a sample leaves the batch when it ends.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.engine.decoding import Limits
from llmft.engine.runner import Runner
from llmft.microbatch import Continuation


class Request(NamedTuple):
    prompt: list[int]
    seeds: Sequence[int]
    """One for each sample. Nothing else decides a sample's random numbers."""


class Sample(NamedTuple):
    ids: list[int]
    """They end with a stop token, unless the sample was cut off."""
    log_probs: list[float]
    """Of each, at a temperature of 1."""


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], limits: Limits, temperature: float) -> list[list[Sample]]:
        """From the weights as they are now. A temperature of 0 is greedy. Every rank asks, and gets the same."""


@dataclass(frozen=True)
class CacheUse:
    """How a model's cache has been proven to work."""

    attention: str
    pads: bool
    """Whether prompts of different lengths can share a batch."""


@dataclass(frozen=True)
class CachedSampler:
    runner: Runner
    use: CacheUse
    capacity: int
    """The most tokens in the cache. Only a single sample may exceed it."""

    def sample(self, requests: Sequence[Request], limits: Limits, temperature: float) -> list[list[Sample]]:
        topology = self.runner.topology
        by_length = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
        groups = {
            index: _Group.of(requests[index], limits)
            for index in by_length[topology.data_rank :: topology.degrees.data]
        }
        parts = [part for group in groups.values() if group.room > 0 for part in group.split(self.capacity)]
        batches = self._batches(parts)
        batch = next(batches, None)
        with self.runner.decoding(self.use.attention):
            while self._is_needed(batch is not None):
                if batch is None:  # FSDP's gathers need every rank
                    self.runner.decode(Continuation(torch.zeros(1, 2, dtype=torch.long), torch.arange(2)[None]))
                    continue
                batch.advance(*self.runner.decode(batch.inputs), limits, temperature)
                batch = batch if batch.rows else next(batches, None)
        own = [(index, [row.sample for row in group.rows]) for index, group in groups.items()]
        found = dict(item for items in topology.channel.gather(own) for item in items)
        return [[Sample(*sample) for sample in found[index]] for index in range(len(requests))]

    def _is_needed(self, has_work: bool) -> bool:
        if self.runner.units.policy is None:
            return has_work
        topology = self.runner.topology
        return bool(topology.sum(torch.tensor([float(has_work)], device=topology.device)).item())

    def _batches(self, groups: list["_Group"]) -> Iterator["_Batch"]:
        """The groups come longest prompt first."""
        taken: list[_Group] = []
        for group in groups:
            if taken:
                rows, longest = sum(len(own.rows) for own in (*taken, group)), len(taken[0].prompt)
                is_too_large = rows * (longest + group.room) > self.capacity
                if is_too_large or (len(group.prompt) != longest and not self.use.pads):
                    yield _Batch(taken)
                    taken = []
            taken.append(group)
        if taken:
            yield _Batch(taken)


@dataclass
class _Row:
    random: np.random.PCG64
    room: int
    sample: Sample = field(default_factory=lambda: Sample([], []))


@dataclass(frozen=True)
class _Group:
    prompt: list[int]
    room: int
    rows: list[_Row]

    @classmethod
    def of(cls, request: Request, limits: Limits) -> "_Group":
        room = limits.room_after(len(request.prompt))
        return cls(request.prompt, room, [_Row(np.random.PCG64(seed), room) for seed in request.seeds])

    def split(self, capacity: int) -> list["_Group"]:
        """Into parts whose cache fits. Each part runs the prompt again."""
        most = max(capacity // (len(self.prompt) + self.room), 1)
        return [replace(self, rows=self.rows[start : start + most]) for start in range(0, len(self.rows), most)]


class _Batch:
    """Some groups' unfinished samples, and the inputs of their next pass."""

    def __init__(self, groups: list[_Group]) -> None:
        self.rows = [row for group in groups for row in group.rows]
        self._sources = torch.tensor([index for index, group in enumerate(groups) for _ in group.rows])
        """For each sample, its row in the pass: at first its prompt's."""
        lengths = torch.tensor([len(group.prompt) for group in groups])
        width = int(lengths.max())
        ids = torch.tensor([group.prompt[:1] * (width - len(group.prompt)) + group.prompt for group in groups])
        positions = torch.arange(width) - (width - lengths)[:, None]
        mask = (positions >= 0).long() if lengths.min() < width else None
        self.inputs = Continuation(ids, positions.clamp(min=0), mask)

    def advance(self, logits: Tensor, cache: dict[str, Any], limits: Limits, temperature: float) -> None:
        log_probs = logits.float().log_softmax(-1)[self._sources]
        allowed = log_probs[:, : limits.vocabulary]
        tokens = draw(allowed / temperature, [row.random for row in self.rows]) if temperature else allowed.argmax(-1)
        chosen, going_on = log_probs.gather(1, tokens[:, None])[:, 0].tolist(), []
        for index, (row, token) in enumerate(zip(self.rows, tokens.tolist(), strict=True)):
            row.sample.ids.append(token)
            row.sample.log_probs.append(chosen[index])
            if token not in limits.stop_token_ids and len(row.sample.ids) < row.room:
                going_on.append(index)
        self.rows, kept = [self.rows[index] for index in going_on], self._sources[going_on]
        if not self.rows:
            return
        if not torch.equal(kept, torch.arange(len(logits))):
            for own in cache.values():
                own.reorder_cache(kept.to(logits.device))
        before, self._sources = self.inputs, torch.arange(len(kept))
        mask = None if before.attention_mask is None else F.pad(before.attention_mask[kept], (0, 1), value=1)
        self.inputs = Continuation(tokens[going_on, None], before.position_ids[kept, -1:] + 1, mask, cache)


def draw(logits: Tensor, generators: list[np.random.PCG64]) -> Tensor:
    """A token for each row, from that row's generator.

    The Gumbel-max trick changes its choice only at a near tie, where a cumulative sum would carry the rounding of every
    token before. Used twice, for a block of the vocabulary and then within it, it takes few random numbers.
    """
    side = math.isqrt(logits.shape[1] - 1) + 1
    blocks = F.pad(logits, (0, side * side - logits.shape[1]), value=-math.inf).view(-1, side, side)
    # The raw stream is stable across NumPy's versions, and the same on every device.
    uniform = ((np.stack([own.random_raw((2, side)) for own in generators]) >> 12) + 0.5) / 2**52
    noise = torch.from_numpy(-np.log(-np.log(uniform))).float().to(logits.device)
    block = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)
    within = (blocks[torch.arange(len(blocks)), block] + noise[:, 1]).argmax(-1)
    return (block * side + within).clamp(max=logits.shape[1] - 1)  # logits of NaN may point anywhere
