"""Runs fp32 matmuls through oneDNN, with one of torch's private operators.

torch itself uses MKL, which leaves AVX-512 unused on AMD's processors. Everywhere else the two are equally fast.
"""

import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from llmft.model.kernels.toolkit import random_like, require_match

_FEWEST_MULTIPLICATIONS = 1 << 22  # below this, setting the kernel up costs more than it saves


@cache
def is_faster_here() -> bool:
    """Decides from the kind of processor and not from a timing, so that a resumed run rounds as it did before."""
    cpu_info = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (cpu_info.read_text() if cpu_info.exists() else platform.processor())
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def suits(inputs: Tensor, weight: Tensor) -> bool:
    return inputs.dtype == torch.float32 and len(inputs) * weight.numel() >= _FEWEST_MULTIPLICATIONS


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def check() -> None:
    fp32 = torch.empty(0)
    inputs = [random_like(fp32, 9, 33), random_like(fp32, 33, 17)]
    require_match(lambda x, weight: linear(x, weight.T), torch.matmul, inputs, has_backward=False)
