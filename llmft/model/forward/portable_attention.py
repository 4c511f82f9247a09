"""Computes one sequence's attention on any device, in memory that grows linearly with the sequence's length.

Where torch's SDPA has a fused kernel, it keeps no score matrix. Everywhere else the queries run a tile at a time, and
backward computes each tile's scores again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_LARGEST_KEPT_MASK = 1 << 22  # elements; SDPA keeps its mask for backward
_TILE_SCORES = {"cpu": 1 << 22, "cuda": 1 << 25}
_FEWEST_TILE_QUERIES = 32


@dataclass(frozen=True)
class Attention:
    scale: float
    dropout: float
    softcap: float | None
    window: int | None
    """The sliding window: no query sees further back than this many positions."""
    is_causal: Callable[[int], bool]
    """Whether, among this many keys, each query sees exactly itself and every key before it."""
    visible: Callable[[range, range], Tensor]
    """Gives the boolean mask for these queries and keys, which are ranges of positions in the sequence."""
    bias: Callable[[int, int, torch.dtype], Tensor]
    """Gives that mask as 0 and -inf, for a number of final queries and a number of keys. All layers share it."""
    lookahead: int = 0
    """No query sees further ahead than this many positions."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        """The tensors are (1, heads, tokens, width). The last query lines up with the last key."""
        queries, keys = query.shape[2], key.shape[2]
        if self.has_fused_kernel(query, value, sinks):
            if queries == keys and self.is_causal(keys):
                return _sdpa(query, key, value, None, self.dropout, self.scale)
            if queries * keys <= _LARGEST_KEPT_MASK:
                return _sdpa(query, key, value, self.bias(queries, keys, query.dtype), self.dropout, self.scale)
        seed = int(torch.randint(1 << 62, ())) if self.dropout else 0
        return _InTiles.apply(query, key, value, sinks, self, seed)

    def has_fused_kernel(self, query: Tensor, value: Tensor, sinks: Tensor | None) -> bool:
        if self.softcap is not None or sinks is not None:
            return False
        if query.is_cpu:
            return not self.dropout and query.shape[3] == value.shape[3]
        return query.shape[3] % 8 == value.shape[3] % 8 == 0

    def tiles(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, seed: int
    ) -> Iterator[tuple[slice, slice, Callable[..., Tensor]]]:
        """Yields each tile's slice of the queries, the slice of keys that they may see, and its attention function."""
        _, heads, queries, _ = query.shape
        keys = key.shape[2]
        # Backward must draw the same dropout mask as forward, so dropout rules out the fused kernel.
        is_fused = self.has_fused_kernel(query, value, sinks) and not self.dropout
        scores_per_query = min(keys, 2 * (self.window or keys)) * (1 if is_fused else heads)
        size = max(_TILE_SCORES[query.device.type] // scores_per_query, _FEWEST_TILE_QUERIES)
        size = min(size, max(self.window or size, 8 * _FEWEST_TILE_QUERIES))
        generator = torch.Generator(query.device).manual_seed(seed) if self.dropout else None
        for start in range(0, queries, size):
            tile_queries = range(keys - queries + start, min(keys - queries + start + size, keys))
            first_key = max(tile_queries.start - (self.window or keys) + 1, 0)
            tile_keys = range(first_key, min(tile_queries.stop + self.lookahead, keys))
            attend = partial(self._tile, self.visible(tile_queries, tile_keys), is_fused, generator)
            yield slice(start, start + size), slice(tile_keys.start, tile_keys.stop), attend

    def _tile(
        self,
        visible: Tensor,
        is_fused: bool,
        generator: torch.Generator | None,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):  # backward recomputes the tile without autocast
            if is_fused:
                return _sdpa(query, key, value, visible, 0.0, self.scale)
            return written_out(query, key, value, sinks, visible, self.scale, self.softcap, self.dropout, generator)


def written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    visible: Tensor,
    scale: float,
    softcap: float | None,
    dropout: float = 0.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Computes attention by its definition, with the whole score matrix."""
    _, heads, queries, _ = query.shape
    _, key_heads, keys, _ = key.shape
    scores = (query.reshape(1, key_heads, -1, query.shape[3]) @ key.mT).view(1, heads, queries, keys).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(1, heads, queries, 1)], dim=-1)
    weights = scores.softmax(-1)[..., :keys]
    if dropout:
        weights = weights * torch.empty_like(weights).bernoulli_(1 - dropout, generator=generator) / (1 - dropout)
    return (weights.to(value.dtype).reshape(1, key_heads, -1, keys) @ value).view(1, heads, queries, -1)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, scale: float) -> Tensor:
    """Calls torch's SDPA, which is causal if `mask` is None."""
    run = partial(F.scaled_dot_product_attention, attn_mask=mask, dropout_p=dropout, is_causal=mask is None)
    repeats = query.shape[1] // key.shape[1]
    if query.is_cpu:
        return run(query, key, value, scale=scale, enable_gqa=repeats > 1)
    # The key-value heads are repeated, because with grouped heads and a mask, or in fp32, CUDA would keep the whole
    # score matrix. cuDNN is left out, because it makes a new plan for each length.
    key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return run(query, key, value, scale=scale)


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, attention: Attention, seed: int
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.attention = attention
        ctx.seed = seed
        output = value.new_empty(1, query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        for queries, keys, attend in attention.tiles(query, key, value, sinks, seed):
            output[:, :, queries] = attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], sinks)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = saved = ctx.saved_tensors
        # Every tile adds to the keys' gradients, so they are summed in fp32.
        sums = [None if x is None else torch.zeros_like(x, dtype=torch.float32) for x in saved]
        for queries, keys, attend in ctx.attention.tiles(query, key, value, sinks, ctx.seed):
            parts = [(..., queries, slice(None)), (..., keys, slice(None)), (..., keys, slice(None)), (...,)]
            inputs = [
                x if x is None else x[part].detach().requires_grad_() for x, part in zip(saved, parts, strict=True)
            ]
            with torch.enable_grad():
                output = attend(*inputs)
            gradients = torch.autograd.grad(output, [x for x in inputs if x is not None], grad[:, :, queries])
            for total, part, gradient in zip(sums, parts, gradients, strict=False):
                assert total is not None
                total[part] += gradient
        return (*sums, None, None)
