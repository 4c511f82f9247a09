"""The sampler's key-value cache, which never moves or copies what it holds.

    prompts   [ P0 P0 P0 P0 ] [ P1 P1 .  .  ]                   a region for each prompt, however many samples it has
    answers   [ a a a . ] [ b . . . ] [ c c . . ] [ . . . . ]   a slot for each sample, which the next one takes over

The model runs without a cache of its own, on one packed row. Its attention function calls `Prefill`, which stores
some prompts' keys and values, or `Decode`, which attends from each sample's latest token to its prompt and its answer.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.model.forward.attention import PackedMask, attend
from llmft.model.kernels import slot_flash


class _Store(NamedTuple):
    """Each tensor is (regions, key heads, room, width)."""

    keys: Tensor
    values: Tensor

    def write(self, regions: Tensor, places: Tensor, keys: Tensor, values: Tensor) -> None:
        self.keys[regions, :, places] = keys
        self.values[regions, :, places] = values


@dataclass
class SlotCache:
    prompt_regions: int
    prompt_room: int
    slots: int
    answer_room: int
    layers: list[tuple[_Store, _Store]] = field(default_factory=list)
    """The prompts and the answers of each call of attention in a pass. The first pass shows their shapes."""

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[_Store, _Store]:
        def store(regions: int, room: int) -> _Store:
            return _Store(*(x.new_zeros(regions, x.shape[1], room, x.shape[3]) for x in (key, value)))

        if index == len(self.layers):
            self.layers.append((store(self.prompt_regions, self.prompt_room), store(self.slots, self.answer_room)))
        return self.layers[index]

    def grow(self, answer_room: int) -> None:
        padding = (0, 0, 0, answer_room - self.answer_room)
        self.answer_room = answer_room
        for index, (prompts, answers) in enumerate(self.layers):
            self.layers[index] = prompts, _Store(*(F.pad(tensor, padding) for tensor in answers))

    def copy_of(self, region: int, prompt_length: int, slot: int, answer_length: int) -> list[tuple[Tensor, Tensor]]:
        """Returns one sample's keys and values in each layer, as (key heads, tokens, width)."""

        def joined(prompts: Tensor, answers: Tensor) -> Tensor:
            return torch.cat([prompts[region, :, :prompt_length], answers[slot, :, :answer_length]], dim=1)

        return [
            (joined(prompts.keys, answers.keys), joined(prompts.values, answers.values))
            for prompts, answers in self.layers
        ]


class Past(NamedTuple):
    """The first `length` tokens of a prompt, whose keys and values are known from `SlotCache.copy_of`."""

    length: int
    layers: list[tuple[Tensor, Tensor]]


@dataclass
class Prefill:
    """One pass over some prompts. Key `sources[i]` of the row belongs at `places[i]` of region `regions[i]`."""

    cache: SlotCache
    pasts: list[Past]
    """One for each prompt, or none. The row then holds only each prompt's new tokens, and `sources` indexes the keys
    after each prompt's past has been put in front of them."""
    sources: Tensor
    regions: Tensor
    places: Tensor
    _calls: int = 0

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        mask: PackedMask,
        scale: float,
        softcap: float | None,
    ) -> Tensor | None:
        prompts, _ = self.cache.layer(self._calls, key, value)
        output = None
        if self.pasts:
            key, value = (self._with_pasts(x, kind, mask.lengths) for kind, x in enumerate((key, value)))
            longer_mask = mask.after(tuple(past.length for past in self.pasts))
            output = attend(query, key, value, sinks, longer_mask, 0.0, scale, softcap, None)
        self._calls += 1
        key, value = (x[0].transpose(0, 1)[self.sources] for x in (key, value))
        prompts.write(self.regions, self.places, key, _without_nan(value))
        return output

    def _with_pasts(self, row: Tensor, kind: int, lengths: list[int]) -> Tensor:
        parts = []
        for segment, past in zip_longest(row[0].split(lengths, dim=1), self.pasts):  # the row may end in padding
            if past and past.length:
                parts.append(past.layers[self._calls][kind][:, : past.length])
            parts.append(segment)
        return torch.cat(parts, dim=1)[None]


class Samples(NamedTuple):
    """For each token of a decoding pass, which sample it belongs to."""

    positions: Tensor
    """Each token's index in its text. After an image, the position that RoPE uses may be smaller."""
    prompt_lengths: Tensor
    regions: Tensor
    readers: Tensor
    """Numbers the samples that read the same prompt region, from 0."""
    slots: Tensor


class Extent(NamedTuple):
    """Bounds on the values in `Samples`. The portable attention works on this much of the cache."""

    regions: int
    readers: int
    prompt_length: int
    slots: int
    answer_length: int


class Decode:
    """One pass that adds a token to each sample. What all layers have in common is worked out by the first."""

    def __init__(self, cache: SlotCache, samples: Samples, extent: Extent) -> None:
        self._cache = cache
        self._samples = samples
        self._extent = extent
        self._places = samples.positions - samples.prompt_lengths
        self._calls = 0
        self._shared: dict[Hashable, Any] = {}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        mask: PackedMask,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        """Takes (1, heads, samples, width), and returns (1, samples, heads, width)."""
        prompts, answers = self._cache.layer(self._calls, key, value)
        self._calls += 1
        _, heads, count, width = query.shape
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        query = query.reshape(count, key.shape[1], -1, width)
        visible = self._once(mask, lambda: self._visible(mask))
        if softcap is None and sinks is None and slot_flash.is_usable(mask.kernels, query, prompts.values):
            answers.write(self._samples.slots, self._places, key, value)
            output = self._with_flash(query, prompts, answers, mask, visible, scale)
        else:
            answers.write(self._samples.slots, self._places, key, _without_nan(value))
            output = self._written_out(query, prompts, answers, visible, sinks, scale, softcap)
        return output.reshape(1, count, heads, -1)

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _visible(self, mask: PackedMask) -> Tensor:
        """For each sample, which places it sees in its prompt's region, and then in its slot."""
        positions = self._samples.positions[:, None]
        lengths = self._samples.prompt_lengths[:, None]
        in_prompt = torch.arange(self._extent.prompt_length, device=lengths.device).expand(len(lengths), -1)
        in_answer = lengths + torch.arange(self._extent.answer_length, device=lengths.device)
        is_filled = torch.cat([in_prompt < lengths, in_answer <= positions], dim=1)
        return is_filled & mask.sees(positions, torch.cat([in_prompt, in_answer], dim=1))

    def _with_flash(
        self, query: Tensor, prompts: _Store, answers: _Store, mask: PackedMask, visible: Tensor, scale: float
    ) -> Tensor:
        """Attends to the prompt and to the answer apart, and merges the two by their softmax denominators."""

        def reaches() -> tuple[slot_flash.Reach, slot_flash.Reach, Tensor]:
            samples = self._samples
            # Whether the rule is causal, a sliding window or chunks, a query sees the keys just before it.
            counts = [part.sum(1) for part in visible.tensor_split([self._extent.prompt_length], dim=1)]
            in_prompt = counts[0].clamp(min=1)
            return (
                slot_flash.Reach.of(
                    query, prompts.keys, samples.regions, samples.prompt_lengths - in_prompt, in_prompt
                ),
                slot_flash.Reach.of(query, answers.keys, samples.slots, self._places + 1 - counts[1], counts[1]),
                torch.where(counts[0] > 0, 0.0, -torch.inf).view(-1, 1, 1, 1),  # a window may have left the prompt
            )

        prompt_reach, answer_reach, prompt_bias = self._once((mask, query.shape), reaches)
        from_prompt, prompt_log_sums = slot_flash.attention(query, *prompts, prompt_reach, scale)
        from_answer, answer_log_sums = slot_flash.attention(query, *answers, answer_reach, scale)
        prompt_share = prompt_log_sums.sub_(answer_log_sums).add_(prompt_bias).sigmoid_()
        return from_answer.lerp_(from_prompt, prompt_share.to(query.dtype))

    def _written_out(
        self,
        query: Tensor,
        prompts: _Store,
        answers: _Store,
        visible: Tensor,
        sinks: Tensor | None,
        scale: float,
        softcap: float | None,
    ) -> Tensor:
        samples = self._samples
        extent = self._extent
        prompt_keys, prompt_values = (x[: extent.regions, :, : extent.prompt_length] for x in prompts)
        answer_keys, answer_values = (x[: extent.slots, :, : extent.answer_length] for x in answers)
        first_reader = self._once("zeros", lambda: torch.zeros_like(samples.slots))
        with_prompts = _Seating(samples.regions, samples.readers, extent.readers)
        with_answers = _Seating(samples.slots, first_reader, 1)

        parts = [with_prompts.multiply(query, prompt_keys.mT), with_answers.multiply(query, answer_keys.mT)]
        scores = torch.cat(parts, dim=-1).float().mul_(scale)
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = torch.where(visible[:, None, None], scores, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(*query.shape[1:3], 1).expand(*query.shape[:3], 1)], dim=-1)
        weights = scores.softmax(-1).to(query.dtype)
        on_prompt, on_answer, _ = weights.tensor_split([extent.prompt_length, visible.shape[1]], dim=-1)
        return with_prompts.multiply(on_prompt, prompt_values).add_(with_answers.multiply(on_answer, answer_values))


class _Seating(NamedTuple):
    """Puts the rows of the samples that read one region side by side, so that the cache need not be gathered."""

    regions: Tensor
    seats: Tensor
    seats_in_a_region: int

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """`rows @ matrices[regions]`, where `rows` is (samples, key heads, group, width)."""
        _, key_heads, group, width = rows.shape
        seated = rows.new_zeros(len(matrices), key_heads, self.seats_in_a_region, group, width)
        seated[self.regions, :, self.seats] = rows
        return (seated.flatten(2, 3) @ matrices).unflatten(2, (-1, group))[self.regions, :, self.seats]


def _without_nan(values: Tensor) -> Tensor:
    """A slot's next sample gives the values that are left in it a weight of 0, but 0 times NaN would still be NaN."""
    return values.nan_to_num()
