"""Computes `activation(gate) * up`, as in SwiGLU and GeGLU, in one kernel forward and one backward.

The activation's output is never stored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import CHECKED_ROWS, fused, random_like, require_match

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def activation_computed_by(function: Callable[[Tensor], Tensor]) -> str | None:
    """The name of the known activation that gives the same values as `function`, if there is one."""
    x = torch.linspace(-30, 30, 240)[None]
    try:
        output = function(x.clone())
        return next(name for name, known in _ACTIVATIONS.items() if torch.allclose(output, known(x), atol=1e-6))
    except Exception:  # no activation matches, or the function does not take one tensor
        return None


def gated_activation(kernels: Kernels, activation: str, gate: Tensor, up: Tensor) -> Tensor:
    width = gate.shape[-1]

    def portable(gate: Tensor, up: Tensor) -> Tensor:
        return _ACTIVATIONS[activation](gate) * up

    def fast(gate: Tensor, up: Tensor) -> Tensor:
        return _Gated.apply(gate.reshape(-1, width), up.reshape(-1, width), activation).view(gate.shape)

    def check() -> None:
        # These are two halves of one tensor, as a fused gate-and-up projection gives them.
        gates, ups = random_like(gate, CHECKED_ROWS, 2 * width).chunk(2, dim=1)
        require_match(fast, portable, [gates.contiguous(), ups.contiguous()] if gate.is_contiguous() else [gates, ups])

    are_alike = gate.shape == up.shape and gate.dtype == up.dtype
    case = (activation, gate.dtype, width, gate.is_contiguous())
    return fast(gate, up) if are_alike and kernels.allows(Kernel.GATED_ACTIVATION, case, check) else portable(gate, up)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _gated_activation(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (*_gated_activation_gradients(grad.contiguous(), *ctx.saved_tensors, ctx.activation), None)


@fused
def _gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return (_ACTIVATIONS[activation](gate.float()) * up.float()).to(gate.dtype)


@fused
def _gated_activation_gradients(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    dtype = gate.dtype
    grad = grad.float()
    gate = gate.float()
    if activation == "silu":
        sigmoid = gate.sigmoid()
        grad_gate = grad * up * sigmoid * (1 + gate * (1 - sigmoid))
        return grad_gate.to(dtype), (grad * gate * sigmoid).to(dtype)
    grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="none" if activation == "gelu" else "tanh")
    return grad_gate.to(dtype), (grad * _ACTIVATIONS[activation](gate)).to(dtype)
