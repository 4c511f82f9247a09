"""Flash attention for sampling: each sample's new query reads its keys where they lie in the cache.

A cache is (regions, key heads, room, width). The kernel takes each head of each sample as a sequence of its own, which
starts anywhere in that memory. So samples can share a region, and nothing is copied.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.model.kernels import flash
from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import random_like, require_match


class Reach(NamedTuple):
    """The keys that each sample sees in one cache, as the kernel takes them."""

    query_ends: Tensor
    key_starts: Tensor
    key_counts: Tensor

    @classmethod
    def of(cls, query: Tensor, cache: Tensor, regions: Tensor, firsts: Tensor, counts: Tensor) -> "Reach":
        """Sample `i` sees `counts[i]` keys of region `regions[i]`, from `firsts[i]` on. No count may be 0."""
        _, key_heads, room, _ = cache.shape
        samples, _, group, _ = query.shape
        heads = torch.arange(key_heads, device=cache.device)
        starts = ((regions[:, None] * key_heads + heads) * room + firsts[:, None]).flatten()
        query_ends = torch.arange(0, samples * key_heads * group + 1, group, dtype=torch.int32, device=cache.device)
        # With the counts given, the kernel reads only where each sequence starts. It still expects a final entry.
        key_starts = F.pad(starts, (0, 1), value=len(cache) * key_heads * room).int()
        return cls(query_ends, key_starts, counts[:, None].expand(-1, key_heads).flatten().int())


def attention(query: Tensor, keys: Tensor, values: Tensor, reach: Reach, scale: float) -> tuple[Tensor, Tensor]:
    """`query` is (samples, key heads, group, width). Returns the output, and the log of each softmax's denominator."""
    *leading, group, width = query.shape
    q, k, v = (x.reshape(-1, 1, width) for x in (query, keys, values))
    output, log_sums = _kernel(q, k, v, reach, group, keys.shape[2], scale)
    return output.view(query.shape), log_sums.view(*leading, group, 1)


def _kernel(
    query: Tensor, keys: Tensor, values: Tensor, reach: Reach, most_queries: int, most_keys: int, scale: float
) -> tuple[Tensor, Tensor]:
    sizes = (reach.query_ends, reach.key_starts, most_queries, most_keys)
    options = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False, "scale": scale}
    run = torch.ops.aten._flash_attention_forward
    return run(query, keys, values, *sizes, seqused_k=reach.key_counts, **options)[:2]


def is_usable(kernels: Kernels, query: Tensor, values: Tensor) -> bool:
    fits = flash.takes(query.dtype) and query.shape[3] == values.shape[3] <= flash.WIDEST
    case = (query.dtype, query.shape[1:], flash.active_version())
    return fits and kernels.allows(Kernel.SLOT_FLASH, case, lambda: _check(query))


def _check(like: Tensor) -> None:
    """Two samples share a region, the regions are out of order, and one sample does not see its region's start."""
    _, key_heads, group, width = like.shape
    room = 150
    regions, firsts, counts = torch.tensor([[2, 0, 2], [0, 0, 7], [150, 1, 40]], device=like.device)
    places = torch.arange(room, device=like.device)
    visible = (places >= firsts[:, None]) & (places < (firsts + counts)[:, None])

    def fast(query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return attention(query, keys, values, Reach.of(query, keys, regions, firsts, counts), 0.1)

    def portable(query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        scores = (0.1 * query @ keys[regions].mT).masked_fill(~visible[:, None, None], -torch.inf)
        return scores.softmax(-1) @ values[regions], scores.logsumexp(-1, keepdim=True)

    inputs = [random_like(like, 3, key_heads, size, width, seed=seed) for seed, size in enumerate((group, room, room))]
    require_match(lambda *x: fast(*x)[0], lambda *x: portable(*x)[0], inputs, has_backward=False)
    require_match(lambda *x: fast(*x)[1].exp(), lambda *x: portable(*x)[1].exp(), inputs, has_backward=False)
