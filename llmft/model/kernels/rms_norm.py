"""RMSNorm in one kernel forward and one backward.

In plain torch operations it takes seven passes over memory, and keeps two copies of its input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import CHECKED_ROWS, fused, random_like, require_match

_ROWS_PER_SUM = 48  # the check's rows make two such chunks and a remainder


@dataclass(frozen=True)
class Formula:
    """A variant of RMSNorm: `x / sqrt(mean(x²) + eps) * (offset + weight)`."""

    eps: float
    offset: float = 0.0
    promotes: bool = False
    """Whether an fp32 weight makes the output of a 16-bit input fp32."""

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * (self.offset + weight)


def rms_norm(kernels: Kernels, formula: Formula, x: Tensor, weight: Tensor, otherwise: Callable[..., Tensor]) -> Tensor:
    """Runs the kernel if it is allowed, or else `otherwise(x)`, which is the module's own forward."""
    # torch's own operator is fused only on CUDA, and only if both dtypes are the same. It has no offset either, and
    # passing it 1 + weight would lose the weight's digits in bf16.
    torch_has_it = x.is_cuda and x.dtype == weight.dtype and not formula.offset
    fast = partial(_with_torch if torch_has_it else _with_compiler, formula)
    width = x.shape[-1]

    def check() -> None:
        rows = random_like(x, CHECKED_ROWS, width)
        scale = random_like(weight, width, seed=1)
        if weight.requires_grad:
            require_match(fast, formula, [rows, scale])
        else:
            require_match(lambda x: fast(x, scale), lambda x: formula(x, scale.float()), [rows])

    case = (formula, x.dtype, weight.dtype, weight.requires_grad, width)
    return fast(x, weight) if kernels.allows(Kernel.RMS_NORM, case, check) else otherwise(x)


def _with_torch(formula: Formula, x: Tensor, weight: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # autocast would run the norm in fp32
        return F.rms_norm(x, weight.shape, weight, formula.eps)


def _with_compiler(formula: Formula, x: Tensor, weight: Tensor) -> Tensor:
    return _RmsNorm.apply(x.reshape(-1, x.shape[-1]), weight, formula).view(x.shape)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, formula: Formula) -> Tensor:
        dtype = torch.promote_types(x.dtype, weight.dtype) if formula.promotes else x.dtype
        output, inverse_rms = _rms_norm(x, weight[None], formula.eps, formula.offset, dtype)
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.offset = formula.offset
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        grad = grad.contiguous()
        grad_weight = _weight_gradient(grad, x, inverse_rms) if ctx.needs_input_grad[1] else None
        return _rms_norm_gradient(grad, x, weight[None], inverse_rms, ctx.offset), grad_weight, None


@fused
def _rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = x.float()
    inverse_rms = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return (x * inverse_rms * (offset + weight.float())).to(dtype), inverse_rms


@fused
def _rms_norm_gradient(grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, offset: float) -> Tensor:
    normalized = x.float() * inverse_rms
    scaled = grad.float() * (offset + weight.float())
    return ((scaled - normalized * (scaled * normalized).mean(-1, keepdim=True)) * inverse_rms).to(x.dtype)


def _weight_gradient(grad: Tensor, x: Tensor, inverse_rms: Tensor) -> Tensor:
    """Sums in two stages. One kernel over all rows would give a GPU only as many tasks as the norm is wide."""
    whole = len(x) - len(x) % _ROWS_PER_SUM
    tail = (grad[whole:].float() * x[whole:] * inverse_rms[whole:]).sum(0)
    if not whole:
        return tail
    chunks = (tensor[:whole].unflatten(0, (-1, _ROWS_PER_SUM)) for tensor in (grad, x, inverse_rms))
    return _rms_norm_weight_gradient(*chunks).sum(0).add_(tail)


@fused
def _rms_norm_weight_gradient(grad: Tensor, x: Tensor, inverse_rms: Tensor) -> Tensor:
    return (grad.float() * x.float() * inverse_rms).sum(1)
