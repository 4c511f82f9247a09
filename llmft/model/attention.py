"""Attention over a packed row, in which each example sees only its own tokens and the prefixes that it shares.

Both halves plug into transformers' own registries. The mask half receives the model's own rule for who sees whom, and
applies it in each example's own positions, so windows and chunks of any size are honoured without being known here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from llmft.microbatch import Segment
from llmft.model import kernels

PACKED = "llmft_packed"
_SEGMENTS: ContextVar[tuple[Segment, ...]] = ContextVar("segments")


@contextmanager
def packed_as(segments: tuple[Segment, ...]) -> Iterator[None]:
    token = _SEGMENTS.set(segments)
    try:
        yield
    finally:
        _SEGMENTS.reset(token)


class PackedMask:
    """Stands in for the mask tensor. The model hands it to each block, so a recomputed block gets its own again."""

    def __init__(self, **rule: Any) -> None:
        self._segments = _SEGMENTS.get()
        self._rule = rule

    @cached_property
    def lengths(self) -> list[int]:
        return [segment.length for segment in self._segments]

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """For each segment, the segments whose keys it sees."""
        return [(*segment.ancestors, index) for index, segment in enumerate(self._segments)]

    @cached_property
    def key_lengths(self) -> list[int]:
        return [sum(self.lengths[index] for index in path) for path in self.paths]

    def is_causal(self, keys: int) -> bool:
        """Whether the model's rule is plain causal attention over this many keys."""
        window = self._rule.get("local_size")
        return bool(self._rule.get("allow_is_causal_skip")) and (window is None or keys <= window)

    @cached_property
    def visible(self) -> list[Tensor | None]:
        """Each segment's (queries, keys) mask; None for the causal square."""
        rule = {name: self._rule[name] for name in ("mask_function", "use_vmap", "device") if name in self._rule}
        return [
            None
            if queries == keys and self.is_causal(keys)
            else sdpa_mask(1, queries, keys, q_offset=keys - queries, allow_is_causal_skip=False, **rule)
            for queries, keys in zip(self.lengths, self.key_lengths, strict=True)
        ]

    @cached_property
    def runs(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """For a variable-length kernel: where queries and keys end, and the keys' order when prefixes repeat."""
        device = self._rule["device"]
        starts = [0, *accumulate(self.lengths)]
        ends = torch.tensor([starts, [0, *accumulate(self.key_lengths)]], dtype=torch.int32)
        query_ends, key_ends = ends.to(device, non_blocking=True)
        if self.key_lengths == self.lengths:
            return query_ends, key_ends, None
        order = torch.cat([torch.arange(starts[index], starts[index + 1]) for path in self.paths for index in path])
        return query_ends, key_ends, order.to(device, non_blocking=True)


@torch.compiler.disable  # the loop depends on the row, and the blocks around it must not be recompiled for each one
def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PackedMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    mask = attention_mask
    query, key = query.to(value.dtype), key.to(value.dtype)  # fp32 rotary tables promote these under autocast
    is_standard = softcap is None and s_aux is None
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if is_standard and not dropout and mask.is_causal(max(mask.key_lengths)) and _has_flash(query, key, value):
        query_ends, key_ends, order = mask.runs
        key, value = (x[0] if order is None else x[0].index_select(0, order) for x in (key, value))
        output = kernels.flash_attention(query[0], key, value, query_ends, key_ends, max(mask.key_lengths), scaling)
        return output[None], None

    # One split, not a slice for each segment: the backward of a slice allocates the whole row.
    queries, keys, values = (tensor.split(mask.lengths, dim=1) for tensor in (query, key, value))
    outputs = []
    for own, path, visible in zip(queries, mask.paths, mask.visible, strict=True):
        q, k, v = (x.transpose(1, 2) for x in (own, _joined(keys, path), _joined(values, path)))
        if is_standard:
            output = kernels.attention(q, k, v, visible, dropout, scaling)
        else:
            output = _written_out(q, k, v, visible, dropout, scaling, softcap, s_aux)
        outputs.append(output.transpose(1, 2))
    return _joined(outputs, tuple(range(len(outputs)))).contiguous(), None


def _has_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    heads, width = query.shape[2:]
    return width == value.shape[3] and kernels.has_flash_attention(
        query.device, query.dtype, heads, key.shape[2], width
    )


def _joined(parts: Any, path: tuple[int, ...]) -> Tensor:
    return parts[path[0]] if len(path) == 1 else torch.cat([parts[index] for index in path], dim=1)


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    dropout: float,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention with a soft cap or sinks, which SDPA does not have."""
    key, value = kernels.ungrouped(query, key, value)
    scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if visible is None:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    scores = scores.masked_fill(~visible, -torch.inf).float()
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return F.dropout(weights, dropout) @ value


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, PackedMask)
