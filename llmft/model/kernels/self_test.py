"""Runs every kernel once, at the widths of a small model, so that each one goes through its check."""

from functools import partial

import torch

from llmft.model.kernels import cpu_attention, cudnn, flash, flex, rope, slot_flash
from llmft.model.kernels.gated_activation import gated_activation
from llmft.model.kernels.graphs import Graphs
from llmft.model.kernels.grouped_matmul import grouped_matmul, on_reading_device
from llmft.model.kernels.rms_norm import Formula, rms_norm
from llmft.model.kernels.selection import Kernel, Kernels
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
    ends = torch.tensor([99, 256], dtype=torch.int32, device=device)
    grouped_matmul(kernels, hidden, ones(2, 256, 256).mT, on_reading_device(ends, dtype))
    by_token = ones(256, 4, 64), ones(256, 2, 64), ones(256, 2, 64)
    for has_window in (False, True):
        flash.is_usable(kernels, *by_token, has_window)
    cudnn.is_usable(kernels, *by_token, lengths=[cudnn.SHORTEST])
    flash.can_use_efficient(kernels, *by_token)
    cpu_attention.is_usable(kernels, heads, heads[:, :2], heads[:, :2])
    slot_flash.is_usable(kernels, ones(3, 2, 2, 64), ones(3, 2, 256, 64))
    kernels.weight_gradient(hidden, hidden, torch.float32)
    if Kernel.GRAPH in kernels.enabled:
        graphs = Graphs(kernels)
        for _ in range(2):  # the second pass is the one that is recorded
            graphs.run("a matmul", lambda: hidden @ hidden)
    flex.is_usable(kernels, heads, heads[:, :2], heads[:, :2], ones(4), scale=0.125, softcap=30.0)
