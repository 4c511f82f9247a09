"""Runs every kernel once, at the widths of a small model, so that each one goes through its check."""

from functools import partial

import torch

from llmft.model.kernels import flash, flex, rope
from llmft.model.kernels.gated_activation import gated_activation
from llmft.model.kernels.grouped_matmul import grouped_matmul
from llmft.model.kernels.rms_norm import Formula, rms_norm
from llmft.model.kernels.selection import Kernels
from llmft.model.kernels.softmax import Softmax


def try_every_kernel(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """Leaves the outcome of each check in `kernels.problems`."""
    ones = partial(torch.ones, device=device, dtype=dtype)
    hidden = ones(256, 256)
    heads = ones(1, 256, 4, 64).transpose(1, 2)
    table = ones(1, 256, 64)
    kernels.linear(hidden, hidden)
    rms_norm(kernels, Formula(1e-6), hidden, ones(256), otherwise=lambda x: x)
    gated_activation(kernels, "silu", hidden, hidden)
    rope.fuse(kernels, lambda query, key, cos, sin: (query, key))(heads, heads, table, table)
    Softmax(kernels, 1.0, None).score(hidden, ones(256).long())
    grouped_matmul(kernels, hidden, ones(2, 256, 256).mT, torch.tensor([99, 256], dtype=torch.int32, device=device))
    for has_window in (False, True):
        flash.is_usable(kernels, ones(256, 4, 64), ones(256, 2, 64), ones(256, 2, 64), has_window)
    flex.is_usable(kernels, heads, heads[:, :2], heads[:, :2], ones(4), scale=0.125, softcap=30.0)
