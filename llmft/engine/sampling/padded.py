"""Samples with the model's own cache, on left-padded rows. Hybrid layers and LongRoPE need this.

Each prompt runs once. Its cache is then copied for each of its samples, and a sample leaves the batch when it ends.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from llmft.engine.engine import Engine
from llmft.engine.sampling.samples import Group, Request, add_tokens, position_shift
from llmft.types.microbatch import Continuation, ImageSpan, PassImages


def passes(engine: Engine, groups: list[Group], capacity: int, pads: bool, restarts_at: int | None) -> Iterator[None]:
    """Samples these groups of one adapter, which come longest prompt first. It yields before each pass of the model.

    `capacity` is the most tokens in the cache. Only a single sample may exceed it.
    """
    parts = [part for group in groups for part in _split(group, capacity)]
    for taken in _batches(parts, capacity, pads, restarts_at):
        batch = _Batch(taken, restarts_at)
        while batch.rows:
            yield
            batch.advance(engine)


def idle_pass(engine: Engine) -> None:
    """Takes part in the collectives of another rank's pass."""
    step = Continuation(torch.zeros(1, 2, dtype=torch.long), torch.arange(2)[None])
    engine.runner.decode(partial(engine.scorer.continue_texts, step.to(engine.topology.device)))


def _split(group: Group, capacity: int) -> list[Group]:
    """Splits the samples into groups whose cache fits. Each of those groups runs the prompt again."""
    most = max(capacity // (len(group.request.prompt) + group.room), 1)
    return [replace(group, rows=group.rows[start : start + most]) for start in range(0, len(group.rows), most)]


def _batches(groups: list[Group], capacity: int, pads: bool, restarts_at: int | None) -> Iterator[list[Group]]:
    """Joins consecutive groups while their cache fits and their prompts can be padded to one length."""
    taken: list[Group] = []
    for group in groups:
        if taken:
            rows = sum(len(other.rows) for other in (*taken, group))
            width = len(taken[0].request.prompt)
            longest = width + max(other.room for other in (*taken, group))
            may_restart = restarts_at is not None and longest > restarts_at
            if rows * longest > capacity or (len(group.request.prompt) != width and (may_restart or not pads)):
                yield taken
                taken = []
        taken.append(group)
    if taken:
        yield taken


class _Batch:
    """Some groups' unfinished samples, and the inputs of their next pass."""

    def __init__(self, groups: list[Group], restarts_at: int | None) -> None:
        self.rows = [row for group in groups for row in group.rows]
        self._restarts_at = restarts_at
        self._sources = torch.tensor([index for index, group in enumerate(groups) for _ in group.rows])
        """For each sample, its row in the next pass. In the first pass, the samples of one prompt share a row."""
        self._inputs = _left_padded([(group.request.prompt, group.request) for group in groups])

    def advance(self, engine: Engine) -> None:
        """Adds one token to each sample."""
        engine.scorer.read_ahead([self._inputs])
        step = self._inputs.to(engine.topology.device)
        logits, cache = engine.runner.decode(partial(engine.scorer.continue_texts, step))
        add_tokens(self.rows, logits, self._sources.tolist(), engine)
        unfinished = [index for index, row in enumerate(self.rows) if not row.has_ended]
        kept = self._sources[unfinished]
        self.rows = [self.rows[index] for index in unfinished]
        self._sources = torch.arange(len(kept))
        if not self.rows:
            return
        previous = self._inputs
        positions = previous.position_ids[kept, -1:] + 1
        if previous.images:
            positions += torch.tensor([[position_shift(row.request, engine)] for row in self.rows])
        if int(positions[0]) == self._restarts_at:  # the cache is stale from here on, so the whole text runs again
            self._inputs = _left_padded([(row.text, row.request) for row in self.rows])
            return
        if not torch.equal(kept, torch.arange(len(logits))):
            for layers in cache.values():
                layers.reorder_cache(kept.to(logits.device))
        mask = None if previous.attention_mask is None else F.pad(previous.attention_mask[kept], (0, 1), value=1)
        tokens = torch.tensor([row.generation.ids[-1:] for row in self.rows])
        self._inputs = Continuation(tokens, positions, mask, cache)


def _left_padded(rows: list[tuple[list[int], Request]]) -> Continuation:
    texts = [text for text, _ in rows]
    lengths = torch.tensor([len(text) for text in texts])
    width = int(lengths.max())
    ids = torch.tensor([text[-1:] * (width - len(text)) + text for text in texts])  # no image ends a prompt
    positions = torch.arange(width) - (width - lengths)[:, None]
    spans = tuple(
        ImageSpan(image, end - len(text) + image.start, end)
        for end, (text, request) in zip(range(width, ids.numel() + 1, width), rows, strict=True)
        for image in request.images
    )
    mask = (positions >= 0).long() if lengths.min() < width else None
    return Continuation(ids, positions.clamp(min=0), mask, images=PassImages(spans, ids.numpy()) if spans else None)
