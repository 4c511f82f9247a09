"""A 16-bit matmul that writes its fp32 sums as they are, which saves a kernel to cast them, and their rounding."""

import torch
from torch import Tensor

from llmft.model.kernels.toolkit import CHECKED_ROWS, random_like, require_match


def product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32)


def check(like: Tensor) -> None:
    inputs = [random_like(like, CHECKED_ROWS, 48).T, random_like(like, CHECKED_ROWS, 16, seed=1)]
    require_match(product, torch.mm, inputs, has_backward=False)
