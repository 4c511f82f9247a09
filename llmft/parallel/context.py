"""Context parallelism in the manner of Ulysses: ranks split a row's tokens, and trade them for heads around attention.

    outside attention    rank 0: the first half of the tokens, all heads     rank 1: the second half, all heads
    inside               rank 0: all tokens, the first half of the heads     rank 1: all tokens, the second half

So attention sees whole sequences, and packing, shared prefixes and windows need to know nothing of it. To the weights,
these ranks are like any others that see different tokens: FSDP shards over them, and gradients are summed over them.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from llmft.errors import LayoutError

KEY = "cp_config.context_parallel_degree"


def check_heads(heads: Collection[int], tensor_degree: int, degree: int) -> None:
    """`heads` has each layer's number of query heads. Key-value heads are repeated as needed."""
    shared = math.gcd(*heads) // tensor_degree
    if shared % degree:
        works = ", ".join(str(n) for n in range(1, shared + 1) if shared % n == 0)
        whose = "that each tensor-parallel rank has" if tensor_degree > 1 else "of the model"
        raise LayoutError(
            f"{KEY}: {degree} does not divide the {shared} attention heads {whose}. Values that work: {works}."
        )


@dataclass(frozen=True)
class Ulysses:
    group: dist.ProcessGroup | None
    index: int
    size: int

    def to_heads(self, x: Tensor) -> Tensor:
        """From (1, heads, own tokens, width) to (1, own heads, tokens, width)."""
        if (copies := self.size // math.gcd(x.shape[1], self.size)) > 1:  # too few key-value heads to go round
            x = x.repeat_interleave(copies, dim=1)
        by_receiver = x[0].unflatten(0, (self.size, -1)).transpose(1, 2)
        return _AllToAll.apply(by_receiver, self).flatten(0, 1).transpose(0, 1)[None]

    def to_tokens(self, x: Tensor) -> Tensor:
        """From (1, tokens, own heads, width) to (1, own tokens, heads, width)."""
        by_sender = _AllToAll.apply(x[0].unflatten(0, (self.size, -1)), self)
        return by_sender.transpose(0, 1).flatten(1, 2)[None]

    def own_heads(self, per_head: Tensor) -> Tensor:
        return per_head.chunk(self.size)[self.index]

    def total(self, part: Tensor) -> Tensor:
        """The sum of the ranks' parts. Each rank must go on to compute the same loss from it."""
        return _Sum.apply(part, self)

    def all_to_all(self, sent: Tensor) -> Tensor:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return received

    def all_reduce(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self.group)


class _AllToAll(torch.autograd.Function):
    """Row i goes to rank i, and comes from it. That is its own inverse, so backward does the same."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ulysses) -> Tensor:
        ctx.ranks = ranks
        return ranks.all_to_all(x.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.all_to_all(grad.contiguous()), None


class _Sum(torch.autograd.Function):
    """Every rank has the whole loss, so its gradient is already that of the rank's own part."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, ranks: Ulysses) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        ranks.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
