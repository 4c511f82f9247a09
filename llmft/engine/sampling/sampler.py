"""Divides requests among the ranks, finds memory for the cache, and chooses one of three ways to sample.

`slots.py` is the usual way, and `padded.py` is for models that need their own cache. Where no cache can be used, as in
a pipeline, each new token runs the whole text again. All three choose the same tokens.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from llmft.distributed import device as devices
from llmft.engine.engine import Engine
from llmft.engine.sampling import padded, slots
from llmft.engine.sampling.samples import Generation, Group, Request, Row, add_tokens, asking_for_next
from llmft.model.forward.attention import PACKED
from llmft.model.forward.heads import LogitsHead
from llmft.model.kernels import FUSED

_MOST_ROWS_WITHOUT_CACHE = 64  # samples in one pass; every rank holds a row of logits for each of them
_MOST_SLOTS = {"cpu": 64, "cuda": 512}  # with more, a pass takes longer in proportion
_GATHERED_SHARE = 0.5  # of the spare memory; sharded weights that take no more stay gathered while sampling


@dataclass(frozen=True)
class CacheUse:
    """A way to cache a model's keys and values that has passed its parity check on the tiny model."""

    attention: str
    """`PACKED` for llmft's cache of slots, or else the transformers implementation for the model's own cache."""
    pads: bool = True
    """Whether prompts of different lengths can share a batch."""
    restarts_at: int | None = None
    """LongRoPE changes every position's encoding once a text is longer than this, which makes the cache stale."""


@dataclass(frozen=True)
class Sizes:
    """The bytes that sampling needs on one rank."""

    cached_token: int
    """The keys and values of one token, in all layers."""
    prompt_token: int
    """The activations of one token, which exist only while its prompt runs."""
    logits: int
    """The logits of one sample, with the copies that are made while its next token is chosen."""


@dataclass(frozen=True)
class Sampler:
    engine: Engine
    cache_use: CacheUse | None
    sizes: Sizes
    compiles: bool = False
    """Whether to use the fused kernels. Compiling them pays only where training needs them anyway."""
    memory: int | None = None
    """The bytes that sampling may take. None takes what the device has to spare at each call."""

    def sample(self, requests: Sequence[Request]) -> list[list[Generation]]:
        """Samples from the current weights. All ranks must make the same requests, and all get the same samples."""
        groups = list(map(Group.of, requests))
        switch = self.engine.scorer.switch
        mixes = switch is not None and switch.mixes and self._uses_slots
        together: dict[int | None, list[Group]] = defaultdict(list)
        for group in sorted(groups, key=lambda group: -len(group.request.prompt)):
            if group.room and group.rows:
                together[None if mixes else group.request.adapter].append(group)
        for batch in together.values():
            if self.cache_use:
                self._sample_with_cache(batch, self.cache_use)
            else:
                engine = self.engine.for_adapter(batch[0].request.adapter)
                _sample_without_cache(engine, [row for group in batch for row in group.rows])
        return [[row.generation for row in group.rows] for group in groups]

    def can_stay_gathered(self) -> bool:
        """Whether there is room for all the weights that FSDP has sharded. Collective."""
        memory, gathered_bytes = self._memory_and_gathered_bytes()
        return gathered_bytes <= _GATHERED_SHARE * memory

    def _memory_and_gathered_bytes(self) -> tuple[int, int]:
        """The least memory that any rank can spare, and the most that any needs for the gathered weights."""
        topology = self.engine.topology
        on_this_rank = [
            self.memory or devices.spare_memory(topology.device),
            self.engine.runner.units.bytes_to_gather(),
        ]
        memories, sizes = zip(*topology.channel.gather(on_this_rank), strict=True)
        return min(memories), max(sizes)

    @property
    def keeps_caches(self) -> bool:
        """Whether `Request.kept` has any effect."""
        return self._uses_slots

    @property
    def _uses_slots(self) -> bool:
        return self.cache_use is not None and self.cache_use.attention == PACKED

    def _sample_with_cache(self, groups: list[Group], use: CacheUse) -> None:
        """Divides the groups, which come longest prompt first, among the data-parallel ranks."""
        engine = self.engine
        topology = engine.topology
        units = engine.runner.units
        dealt = _deal(groups, topology.degrees.data)
        local_groups = dealt[topology.data_rank]
        engine.runner.use_adapters(sorted({group.request.adapter for group in groups}))
        memory, gathered_bytes = self._memory_and_gathered_bytes()
        is_gathered = gathered_bytes <= _GATHERED_SHARE * memory
        idle_pass = slots.idle_pass if self._uses_slots else padded.idle_pass
        with ExitStack() as settings:
            settings.enter_context(engine.runner.decoding(use.attention))
            if not (self.compiles and self._uses_slots):
                settings.enter_context(engine.scorer.kernels.without(FUSED))
            if is_gathered:
                settings.enter_context(units.staying_gathered())
                memory -= gathered_bytes
            passes = self._passes(local_groups, use, memory, may_record=is_gathered and topology.degrees.tensor == 1)
            if is_gathered:
                if units.policy:  # this gathers the weights, after which no rank has to wait for another
                    idle_pass(engine)
                for _ in passes:
                    pass
            else:
                _run_in_step(engine, passes, idle_pass)
        by_rank = topology.channel.gather([[vars(row.generation) for row in group.rows] for group in local_groups])
        for rank_groups, results in zip(dealt, by_rank[:: topology.degrees.tensor], strict=True):
            for group, generations in zip(rank_groups, results, strict=True):
                for row, fields in zip(group.rows, generations, strict=True):
                    row.generation = Generation(**fields)

    def _passes(self, groups: list[Group], use: CacheUse, memory: int, may_record: bool) -> Iterator[None]:
        engine = self.engine
        sizes = self.sizes
        if not self._uses_slots:
            # All of a batch's prompts run at once, and the model's cache is copied as it grows.
            capacity = memory // (2 * sizes.cached_token + sizes.prompt_token)
            return padded.passes(engine, groups, capacity, use.pads, use.restarts_at)
        prompt_tokens = max([engine.placement.eval_microbatch_tokens, *(len(g.request.prompt) for g in groups[:1])])
        cache_tokens = (memory - prompt_tokens * sizes.prompt_token) // sizes.cached_token
        most_slots = _MOST_SLOTS[engine.topology.device.type]
        kept_tokens = cache_tokens // 2 if any(group.request.kept for group in groups) else 0
        limits = slots.Limits(cache_tokens - kept_tokens, sizes.logits // sizes.cached_token, most_slots, may_record)
        return slots.passes(engine, groups, limits, slots.Allowance(kept_tokens))


def _deal(groups: list[Group], ranks: int) -> list[list[Group]]:
    """The data-parallel ranks take the groups in turn, but a group stays with the rank that has kept its cache."""
    dealt: list[list[Group]] = [[] for _ in range(ranks)]
    for index, group in enumerate(groups):
        kept = group.request.kept
        data_rank = kept[0].data_rank if kept and kept[0].data_rank is not None else index % ranks
        dealt[data_rank].append(group)
        for cache in kept:
            cache.data_rank = data_rank
    return dealt


def _run_in_step(engine: Engine, passes: Iterator[None], idle_pass: Callable[[Engine], None]) -> None:
    """FSDP gathers weights from every rank, so a rank without work takes part for as long as another has some."""

    def has_any_rank_work(has_work: bool) -> bool:
        return bool(engine.topology.sum(torch.tensor([float(has_work)], device=engine.topology.device)).item())

    for _ in passes:
        has_any_rank_work(True)
    while has_any_rank_work(False):
        idle_pass(engine)


def _sample_without_cache(engine: Engine, rows: list[Row]) -> None:
    """Every rank tracks every sample, and the engine divides the work of each pass among the ranks."""
    while rows:
        batch = rows[:_MOST_ROWS_WITHOUT_CACHE]
        waiting = rows[_MOST_ROWS_WITHOUT_CACHE:]
        logits = engine.score([asking_for_next(row.text, row.request) for row in batch], LogitsHead()).outputs["logits"]
        add_tokens(batch, logits, range(len(batch)), engine)
        rows = [row for row in batch if not row.has_ended] + waiting
