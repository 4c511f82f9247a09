"""Context parallelism in the manner of Ulysses: ranks split a row's tokens, and trade them for heads around attention.

    outside attention    rank 0: the first half of the tokens, all heads     rank 1: the second half, all heads
    inside               rank 0: all tokens, the first half of the heads     rank 1: all tokens, the second half

Attention therefore sees whole sequences, so packing, shared prefixes and sliding windows work unchanged. For the
weights, these ranks are like data-parallel ranks: FSDP shards over them, and gradients are summed over them.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from llmft.distributed.topology import listed_divisors
from llmft.errors import LayoutError

KEY = "cp_config.context_parallel_degree"


def check_heads(heads: Collection[int], tensor_degree: int, degree: int) -> None:
    """`heads` has each layer's number of query heads. Key-value heads need no check, since they can be repeated."""
    common = math.gcd(*heads) // tensor_degree
    if common % degree:
        choices = listed_divisors(common)
        whose = "that each tensor-parallel rank has" if tensor_degree > 1 else "of the model"
        raise LayoutError(
            f"{KEY}: {degree} does not divide the {common} attention heads {whose}. Values that work: {choices}."
        )


@dataclass(frozen=True)
class Ulysses:
    """The collectives among the `size` ranks that split one row. This rank is number `index` of them."""

    group: dist.ProcessGroup | None
    index: int
    size: int

    def to_heads(self, x: Tensor) -> Tensor:
        """Exchanges (1, heads, local tokens, width) for (1, local heads, tokens, width)."""
        copies = self.size // math.gcd(x.shape[1], self.size)
        if copies > 1:  # the key-value heads cannot be divided evenly among the ranks
            x = x.repeat_interleave(copies, dim=1)
        by_receiver = x[0].unflatten(0, (self.size, -1)).transpose(1, 2)
        return _AllToAll.apply(by_receiver, self).flatten(0, 1).transpose(0, 1)[None]

    def to_tokens(self, x: Tensor) -> Tensor:
        """Exchanges (1, tokens, local heads, width) for (1, local tokens, heads, width)."""
        by_sender = _AllToAll.apply(x[0].unflatten(0, (self.size, -1)), self)
        return by_sender.transpose(0, 1).flatten(1, 2)[None]

    def local_heads(self, per_head: Tensor) -> Tensor:
        return per_head.chunk(self.size)[self.index]

    def total(self, part: Tensor) -> Tensor:
        """Sums the ranks' parts. Every rank must go on to compute the same loss from the sum."""
        return _Sum.apply(part, self)

    def all_to_all(self, sent: Tensor) -> Tensor:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return received

    def all_reduce(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self.group)


class _AllToAll(torch.autograd.Function):
    """Sends row i to rank i, and receives row i from it. The exchange is its own inverse, so backward repeats it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ulysses) -> Tensor:
        ctx.ranks = ranks
        return ranks.all_to_all(x.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.all_to_all(grad.contiguous()), None


class _Sum(torch.autograd.Function):
    """An all-reduce that needs no collective in backward, because every rank computes the whole loss."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, ranks: Ulysses) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        ranks.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
