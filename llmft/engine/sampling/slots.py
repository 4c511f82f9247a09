"""Samples with llmft's own cache of slots. A slot whose sample has ended goes to the next sample that is waiting.

Prompts run in packed rows, as in training, and all adapters' samples share each pass. On a GPU, a pass that adds a
token to every sample is a CUDA graph.
"""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmft.distributed import device as devices
from llmft.engine.engine import Engine
from llmft.engine.packing import common_prefix, pack, places_of_sequences
from llmft.engine.sampling.samples import Group, Request, Row, add_tokens, asking_for_next, position_shift
from llmft.model.adapters.low_rank import keeping_operands
from llmft.model.forward.heads import LogitsHead
from llmft.model.forward.slot_cache import Decode, Extent, Past, Prefill, Samples, SlotCache
from llmft.model.kernels.graphs import Graphs
from llmft.types.microbatch import AdapterSpan, Microbatch, PackingRules, Segment

_FIRST_ANSWER_ROOM = 512  # it doubles when an answer needs more, so that a generous limit costs nothing
_FEWEST_GRAPH_ROWS = 8  # a GPU is no faster with fewer
# A pass over new prompts holds up every sample, so it waits until this share of the slots is free.
_FREE_SHARE_FOR_PROMPTS = 0.25


@dataclass(frozen=True)
class Limits:
    cache_tokens: int
    """The most tokens in the cache. Only a single sample may exceed it."""
    tokens_for_logits: int
    """How many tokens of the cache take as much memory as choosing one sample's next token."""
    slots: int
    may_record: bool
    """Whether passes may be recorded as CUDA graphs, which rules out collectives within them."""


@dataclass
class Allowance:
    """How many more tokens' keys and values may be kept for later requests."""

    tokens: int


def passes(engine: Engine, groups: list[Group], limits: Limits, allowance: Allowance) -> Iterator[None]:
    """Samples these groups, which come longest prompt first. It yields before each pass of the model."""
    while groups:
        # Every region fits the longest prompt. If memory is short, texts of half its length get a cache of their own.
        count = len(groups)
        if _slots_that_fit(groups, limits) < min(sum(len(group.rows) for group in groups), limits.slots):
            room = max(group.room for group in groups)
            lengths = [len(group.request.prompt) + room for group in groups]
            count = sum(2 * length > lengths[0] for length in lengths)
        yield from _Batch(engine, groups[:count], limits, allowance).passes()
        groups = groups[count:]


def idle_pass(engine: Engine) -> None:
    """Takes part in the collectives of another rank's pass."""
    microbatch = pack([], [], PackingRules()).to(engine.topology.device)
    engine.runner.decode(partial(engine.scorer.run, microbatch, LogitsHead()))


def _regions_for(slots: int, groups: list[Group]) -> int:
    """How many prompts the cache holds at once.

    It is twice what the slots would need if each group's samples ended together, since a group's last sample keeps
    the whole region of its prompt.
    """
    rows = sum(len(group.rows) for group in groups)
    return min(len(groups), slots, math.ceil(2 * slots * len(groups) / rows))


def _slots_that_fit(groups: list[Group], limits: Limits) -> int:
    rows = sum(len(group.rows) for group in groups)
    prompt_share = min(2 * len(groups) / rows, 1)
    prompt = len(groups[0].request.prompt)
    tokens_per_slot = max(group.room for group in groups) + prompt_share * prompt + limits.tokens_for_logits
    return max(min(int(limits.cache_tokens / tokens_per_slot), rows, limits.slots), 1)


class _Batch:
    """One cache, and the samples that go through it.

    A group waits for a region, and gets its samples' first tokens from its prompt's pass. Each sample then waits for a
    slot. Each adapter has its own share of the slots, so that a recorded pass can give it a fixed span of the row.
    """

    def __init__(self, engine: Engine, groups: list[Group], limits: Limits, allowance: Allowance) -> None:
        self._engine = engine
        self._allowance = allowance
        slots = _slots_that_fit(groups, limits)
        rows = Counter(row.request.adapter for group in groups for row in group.rows)
        self._shares = {adapter: max(slots * rows[adapter] // rows.total(), 1) for adapter in sorted(rows)}
        self._slot_count = sum(self._shares.values())
        self._largest_group = min(max(len(group.rows) for group in groups), self._slot_count)
        self._most_room = max(group.room for group in groups)
        regions = _regions_for(self._slot_count, groups)
        # The last region and the last slot are for the rows that pad a recorded pass.
        answer_room = min(self._most_room, _FIRST_ANSWER_ROOM)
        self._cache = SlotCache(regions + 1, len(groups[0].request.prompt), self._slot_count + 1, answer_room)

        self._waiting_groups = deque(_taking_turns(groups))
        self._waiting_rows: list[tuple[Row, int]] = []
        """Samples whose prompt is in the cache, each with that region."""
        self._running: dict[int, list[tuple[Row, int, int]]] = {adapter: [] for adapter in self._shares}
        """Each adapter's samples, each with its region and its slot."""
        self._free_regions = set(range(regions))
        self._free_slots = set(range(self._slot_count))
        self._users: Counter[int] = Counter()
        """For each region, how many samples still need it."""

        self._graphs = Graphs(engine.scorer.kernels) if limits.may_record else None
        self._inputs: dict[Hashable, Tensor] = {}
        self._operands: dict[Hashable, Any] = {}

    def passes(self) -> Iterator[None]:
        while self._waiting_groups or self._waiting_rows or any(self._running.values()):
            yield
            if groups := self._groups_to_start():
                self._run_prompts(groups)
            else:
                self._add_a_token()
            self._fill_slots()

    def _groups_to_start(self) -> list[Group]:
        wanted = len(self._free_slots) - len(self._waiting_rows)
        is_idle = not any(self._running.values())
        if wanted < _FREE_SHARE_FOR_PROMPTS * self._slot_count and not is_idle:
            return []
        groups: list[Group] = []
        tokens = 0
        while self._waiting_groups and wanted > 0 and len(groups) < len(self._free_regions):
            tokens += len(self._waiting_groups[0].request.prompt)
            if groups and tokens > self._engine.placement.eval_microbatch_tokens:
                break
            groups.append(self._waiting_groups.popleft())
            wanted -= len(groups[-1].rows)
        return groups

    def _run_prompts(self, groups: list[Group]) -> None:
        engine = self._engine
        device = engine.topology.device
        # A pass with images reuses no kept cache, since an image's positions and mask need its whole prompt in the row.
        has_images = any(group.request.images for group in groups)
        pasts = [_take_past(group.request, is_usable=not has_images) for group in groups]
        has_pasts = any(past.length for past in pasts)
        prompts = [
            asking_for_next(group.request.prompt[past.length :], group.request).sequences
            for group, past in zip(groups, pasts, strict=True)
        ]
        rules = PackingRules(shares_prefixes=engine.rules.shares_prefixes and not has_pasts)
        microbatch = pack(prompts, range(len(groups)), rules)
        groups = [groups[index] for index in microbatch.examples]
        pasts = [pasts[index] for index in microbatch.examples] if has_pasts else []
        regions = sorted(self._free_regions)[: len(groups)]
        lengths = [len(group.request.prompt) for group in groups]
        prompt_places = places_of_sequences(microbatch)
        for past, in_row in zip(pasts, prompt_places, strict=False):
            microbatch.position_ids[0, in_row] += past.length
        sources = np.arange(sum(lengths)) if has_pasts else np.concatenate(prompt_places)
        places = np.concatenate([np.arange(length) for length in lengths])
        copies = np.stack([sources, np.repeat(regions, lengths), places])
        prefill = Prefill(self._cache, pasts, *devices.sent_to(device, torch.from_numpy(copies)))
        engine.scorer.read_ahead([microbatch])
        run = partial(engine.scorer.run, microbatch.to(device), LogitsHead(), prefill)
        logits = engine.runner.decode(run)["logits"]

        rows = [(row, index) for index, group in enumerate(groups) for row in group.rows]
        for start in range(0, len(rows), self._slot_count):
            part = rows[start : start + self._slot_count]
            add_tokens([row for row, _ in part], logits, [index for _, index in part], engine)
        unfinished = [(row, regions[index]) for row, index in rows if not row.has_ended]
        self._waiting_rows += unfinished
        self._users.update(region for _, region in unfinished)
        self._free_regions -= {region for _, region in unfinished}

    def _fill_slots(self) -> None:
        still_waiting = []
        for row, region in self._waiting_rows:
            running = self._running[row.request.adapter]
            if len(running) < self._shares[row.request.adapter]:
                slot = min(self._free_slots)
                self._free_slots.remove(slot)
                running.append((row, region, slot))
            else:
                still_waiting.append((row, region))
        self._waiting_rows = still_waiting

    def _add_a_token(self) -> None:
        rows = [row for running in self._running.values() for row, _, _ in running]
        if max(len(row.generation.ids) for row in rows) > self._cache.answer_room:
            self._graphs = self._graphs and Graphs(self._engine.scorer.kernels)  # a graph would read the old cache
            self._cache.grow(min(2 * self._cache.answer_room, self._most_room))
        graphs = self._graphs if self._graphs and self._graphs.are_usable else None
        if graphs:
            counts = self._recorded_counts()
        else:
            counts = {adapter: len(running) for adapter, running in self._running.items() if running}
        table, places = self._table(counts)
        shape = tuple(counts.items())
        inputs = devices.sent_to(self._engine.topology.device, torch.from_numpy(table))
        if graphs:  # a graph reads its inputs from where they were when it was recorded
            inputs = self._inputs.setdefault(shape, inputs).copy_(inputs)
        run = partial(self._next_logits, inputs, counts, self._extent(table, is_recorded=graphs is not None))
        logits = self._engine.runner.decode(partial(graphs.run, shape, run) if graphs else run, has_few_tokens=True)
        add_tokens(rows, logits, places, self._engine)
        self._release_ended()

    def _recorded_counts(self) -> dict[int, int]:
        """Each adapter's rows in a recorded pass: its share of the slots, halved as often as all adapters allow."""
        counts = self._shares
        while sum(counts.values()) >= 2 * _FEWEST_GRAPH_ROWS:
            halved = {adapter: math.ceil(count / 2) for adapter, count in counts.items()}
            if halved == counts or any(len(self._running[adapter]) > count for adapter, count in halved.items()):
                break
            counts = halved
        return counts

    def _table(self, counts: dict[int, int]) -> tuple[np.ndarray, list[int]]:
        """Returns the pass's inputs as one matrix, which takes one copy to the device, and the samples' columns in it.

        The matrix has a row for the ids, one for the position ids, and one for each field of `Samples`. The columns
        that are not samples pad each adapter's tokens to its count.
        """
        padding = (0, 1, 1, 1, self._cache.prompt_regions - 1, 0, self._cache.slots - 1)
        columns: list[tuple[int, ...]] = []
        places = []
        readers: Counter[int] = Counter()
        for adapter, count in counts.items():
            for row, region, slot in self._running[adapter]:
                ids = row.generation.ids
                prompt_length = len(row.request.prompt)
                places.append(len(columns))
                index = prompt_length + len(ids) - 1
                position = index + position_shift(row.request, self._engine)
                columns.append((ids[-1], position, index, prompt_length, region, readers[region], slot))
                readers[region] += 1
            columns += [padding] * (count - len(self._running[adapter]))
        return np.array(columns, np.int64).T.copy(), places

    def _extent(self, table: np.ndarray, is_recorded: bool) -> Extent:
        cache = self._cache
        if is_recorded:
            return Extent(cache.prompt_regions, self._largest_group, cache.prompt_room, cache.slots, cache.answer_room)
        _, _, indices, prompt_lengths, regions, readers, slots = table
        largest = (regions + 1, readers + 1, prompt_lengths, slots + 1, indices - prompt_lengths + 1)
        return Extent(*(int(values.max()) for values in largest))

    def _next_logits(self, inputs: Tensor, counts: dict[int, int], extent: Extent) -> Tensor:
        ids, position_ids, *fields = inputs
        samples = Samples(*fields)
        every_token = torch.arange(len(ids), device=ids.device)
        microbatch = Microbatch(
            input_ids=ids[None],
            position_ids=position_ids[None],
            attention_mask=None,
            segments=(Segment(1),) * len(ids),
            sequences=len(ids),
            sequence_at=every_token,
            predict_at=every_token,
            labels=ids,
            target_prediction=every_token,
            target_sequence=every_token,
            examples=(),
            spans=tuple(AdapterSpan(adapter, count, count, count) for adapter, count in counts.items()),
        )
        runner = self._engine.runner
        # The check of a graph runs this too, and a check starts with gradients on and autocast off.
        with torch.no_grad(), devices.autocast(ids.device, runner.dtype), keeping_operands(self._operands):
            return self._engine.scorer.run(microbatch, LogitsHead(), Decode(self._cache, samples, extent))["logits"]

    def _release_ended(self) -> None:
        for running in self._running.values():
            for row, region, slot in running:
                if row.has_ended:
                    self._keep(row, region, slot)
                    self._free_slots.add(slot)
                    self._users[region] -= 1
                    if not self._users[region]:
                        self._free_regions.add(region)
            running[:] = [entry for entry in running if not entry[0].has_ended]

    def _keep(self, row: Row, region: int, slot: int) -> None:
        ids = row.text[:-1]  # the last token has not been through the model
        if row.kept and not row.request.images and len(ids) <= self._allowance.tokens:
            self._allowance.tokens -= len(ids)
            row.kept.ids = ids
            row.kept.layers = self._cache.copy_of(region, len(row.request.prompt), slot, len(row.generation.ids) - 1)


def _take_past(request: Request, is_usable: bool) -> Past:
    """Empties the request's kept cache, and returns the part of it with which the prompt starts."""
    if not (request.kept and request.kept[0].ids):
        return Past(0, [])
    kept = request.kept[0]
    past = Past(common_prefix(np.array(kept.ids), np.array(request.prompt[:-1])), kept.layers)
    kept.ids = []
    kept.layers = []
    return past if is_usable else Past(0, [])


def _taking_turns(groups: list[Group]) -> list[Group]:
    """Orders the groups so that every adapter gets through its own at the same pace, and none leaves its slots idle."""
    totals = Counter(group.request.adapter for group in groups)
    seen: Counter[int] = Counter()
    paces = []
    for group in groups:
        paces.append(seen[group.request.adapter] / totals[group.request.adapter])
        seen[group.request.adapter] += 1
    return [groups[index] for index in np.argsort(paces, kind="stable")]
