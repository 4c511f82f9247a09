"""Rotary position embeddings in one call forward and one backward, for models that pair the two halves of a head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import CHECKED_ROWS, fused, random_like, require_match

ApplyRope = Callable[..., tuple[Tensor, Tensor]]
"""Rotates queries and keys of (batch, heads, tokens, width) by a cosine and a sine of (batch, tokens, width)."""


def is_computed_by(apply_rope: ApplyRope) -> bool:
    """Whether a model's RoPE function computes the same rotation as the kernel."""
    fp32 = torch.empty(0)
    query = random_like(fp32, 1, 3, 5, 8)
    key = random_like(fp32, 1, 2, 5, 8, seed=1)
    cos, sin = random_like(fp32, 2, 1, 5, 8, seed=2)
    try:
        pairs = zip(apply_rope(query, key, cos, sin), (query, key), strict=True)
        return all(torch.allclose(found, _rotated(x, cos[:, None], sin[:, None]), atol=1e-5) for found, x in pairs)
    except Exception:  # the function takes other arguments, or other shapes
        return False


def fuse(kernels: Kernels, apply_rope: ApplyRope) -> ApplyRope:
    """Wraps the model's RoPE function. Any call that the kernel does not cover still goes to that function."""

    def apply_fused(*args: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        if len(args) == 4 and not options:
            query, key, cos, sin = args
            rotates_whole_heads = cos.ndim == 3 and cos.shape[1:] == query.shape[2:] == key.shape[2:]
            if rotates_whole_heads and not cos.requires_grad and _passes(kernels, query, key, cos):
                return _Rope.apply(query, key, cos, sin)
        return apply_rope(*args, **options)

    return apply_fused


def _passes(kernels: Kernels, query: Tensor, key: Tensor, table: Tensor) -> bool:
    width = query.shape[3]

    def check() -> None:
        cos, sin = (random_like(table, 1, CHECKED_ROWS, width, seed=seed) for seed in (1, 2))
        require_match(
            lambda *inputs: torch.cat(_Rope.apply(*inputs, cos, sin), dim=1),
            lambda *inputs: _rotated(torch.cat(inputs, dim=1), cos[:, None], sin[:, None]),
            [random_like(x, 1, CHECKED_ROWS, x.shape[1], width).transpose(1, 2) for x in (query, key)],
        )

    case = (query.dtype, key.dtype, table.dtype, query.shape[1], key.shape[1], width)
    return kernels.allows(Kernel.ROPE, case, check)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        batch, _, tokens, width = query.shape
        cos, sin = (table.expand(batch, tokens, width).reshape(-1, 1, width) for table in (cos, sin))
        ctx.save_for_backward(cos, sin)
        return _by_token(_rope, query, key, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        return *_by_token(_rope_gradient, grad_query, grad_key, *ctx.saved_tensors), None, None


def _by_token(kernel: Callable[..., Any], query: Tensor, key: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
    batch, _, tokens, width = query.shape
    # The tensors already have this order in memory.
    rows = (x.transpose(1, 2).reshape(batch * tokens, -1, width).contiguous() for x in (query, key))
    # Autograd forbids changing a view that a node has returned, and a detached tensor does not count as one.
    return tuple(x.view(batch, tokens, -1, width).transpose(1, 2).detach() for x in kernel(*rows, *tables))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), cosines, sines = (tensor.float().chunk(2, dim=-1) for tensor in (x, cos, sin))
    halves = [first * cosines[0] - second * sines[0], second * cosines[1] + first * sines[1]]
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1)


@fused
def _rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotated(query, cos, sin), _rotated(key, cos, sin)


@fused
def _rope_gradient(grad_query: Tensor, grad_key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotated_back(grad_query, cos, sin), _rotated_back(grad_key, cos, sin)


def _rotated_back(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), cosines, sines = (tensor.float().chunk(2, dim=-1) for tensor in (grad, cos, sin))
    halves = [first * cosines[0] + second * sines[1], second * cosines[1] - first * sines[0]]
    return torch.cat([half.to(grad.dtype) for half in halves], dim=-1)
