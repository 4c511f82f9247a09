"""Multiplies each expert's contiguous group of rows by that expert's matrix."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import random_like, require_match

ALIGNMENT = 8
"""The kernel needs the input and output widths to be multiples of this."""


def grouped_matmul(kernels: Kernels, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Concatenates `rows[ends[e - 1] : ends[e]] @ weights[e]` over the experts `e`. `weights` is (experts, in, out)."""
    _, inputs, outputs = weights.shape
    is_transposed = not weights.is_contiguous()

    def check() -> None:
        ends = torch.tensor([5, 5, 22], dtype=torch.int32, device=rows.device)  # the second expert gets no row
        matrices = random_like(rows, 3, outputs, inputs).mT if is_transposed else random_like(rows, 3, inputs, outputs)
        operands = [random_like(rows, 22, inputs, seed=1), matrices]
        require_match(partial(F.grouped_mm, offs=ends), partial(_in_turn, ends=ends), operands)

    is_aligned = inputs % ALIGNMENT == outputs % ALIGNMENT == 0
    case = (rows.dtype, inputs, outputs, is_transposed)
    # A trace always takes the kernel, which keeps the same tensors as the loop. The loop's shapes depend on the
    # router's choices, which a trace does not know.
    if kernels.is_traced or (is_aligned and kernels.allows(Kernel.GROUPED_MATMUL, case, check)):
        return F.grouped_mm(rows, weights, offs=ends)
    return _in_turn(rows, weights, ends)


def _in_turn(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    groups = rows.split(ends.diff(prepend=ends.new_zeros(1)).tolist())
    return torch.cat([group @ weight for group, weight in zip(groups, weights.unbind(), strict=True)])
