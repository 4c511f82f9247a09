"""Multiplies each expert's contiguous group of rows by that expert's matrix."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.distributed.device import HOPPER, nvidia_generation
from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import random_like, require_match

ALIGNMENT = 8
"""The kernel needs the input and output widths to be multiples of this."""


def grouped_matmul(kernels: Kernels, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Concatenates `rows[ends[e - 1] : ends[e]] @ weights[e]` over the experts `e`. `weights` is (experts, in, out)."""
    _, inputs, outputs = weights.shape
    is_transposed = not weights.is_contiguous()

    def check() -> None:
        some_ends = torch.tensor([5, 5, 22], dtype=torch.int32)  # the second expert gets no row
        matrices = random_like(rows, 3, outputs, inputs).mT if is_transposed else random_like(rows, 3, inputs, outputs)
        operands = [random_like(rows, 22, inputs, seed=1), matrices]
        require_match(
            lambda x, y: _grouped(x, y, some_ends.to(x.device)), lambda *x: _InTurn.apply(*x, some_ends), operands
        )

    suits = inputs % ALIGNMENT == outputs % ALIGNMENT == 0 and ends.device == rows.device
    case = (rows.dtype, inputs, outputs, is_transposed)
    # A trace always takes the kernel, which keeps the same tensors as the loop. The loop's shapes depend on the
    # router's choices, which a trace does not know.
    if kernels.is_traced or (suits and kernels.allows(Kernel.GROUPED_MATMUL, case, check)):
        return _grouped(rows, weights, ends)
    return _InTurn.apply(rows, weights, ends)


def on_reading_device(ends: Tensor, dtype: torch.dtype) -> Tensor:
    """Moves `ends` to the host if a loop will read them there, since only bf16 on Hopper and later has a kernel."""
    generation = nvidia_generation(ends.device)
    return ends.cpu() if generation and (generation < HOPPER or dtype != torch.bfloat16) else ends


def _grouped(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if weights.requires_grad and torch.is_grad_enabled():
        weights = _ZeroIfUnused.apply(weights, ends)
    return F.grouped_mm(rows, weights, offs=ends)


class _ZeroIfUnused(torch.autograd.Function):
    """On some GPUs the kernel never writes the gradient of an expert without rows, which then holds any old values."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.ends = ends
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        is_unused = ctx.ends.diff(prepend=ctx.ends.new_zeros(1)) == 0
        return grad.masked_fill_(is_unused.to(grad.device, non_blocking=True)[:, None, None], 0), None


class _InTurn(torch.autograd.Function):
    """The portable path: a matmul for each expert that has rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        edges = pairwise([0, *ends.tolist()])
        ctx.groups = [(expert, slice(start, stop)) for expert, (start, stop) in enumerate(edges) if start < stop]
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights)
        return _multiplied(rows, weights, ctx.groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights = ctx.saved_tensors
        grad_rows = _multiplied(grad, weights.mT, ctx.groups) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_rows, None, None
        grad_weights = torch.zeros_like(weights)
        for expert, group in ctx.groups:
            torch.mm(rows[group].T, grad[group], out=grad_weights[expert])
        return grad_rows, grad_weights, None


def _multiplied(rows: Tensor, weights: Tensor, groups: list[tuple[int, slice]]) -> Tensor:
    output = rows.new_empty(len(rows), weights.shape[2])
    for expert, group in groups:
        torch.mm(rows[group], weights[expert], out=output[group])
    return output
