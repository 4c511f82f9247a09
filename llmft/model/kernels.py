"""Kernels that only some devices have. Each is used only after it has matched the portable path on this device."""

import platform
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from llmft import console

_SMALLEST_FOR_ONEDNN = 1 << 22  # multiplications; below this, setting the kernel up costs more than it saves


def linear(inputs: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + add_to` for matrices, outside autograd. It may overwrite `add_to`."""
    is_large = inputs.shape[0] * weight.numel() >= _SMALLEST_FOR_ONEDNN
    if is_large and inputs.dtype == torch.float32 and inputs.is_cpu and _prefers_onednn():
        return _onednn_linear(inputs, weight, add_to)
    return inputs @ weight.T if add_to is None else add_to.addmm_(inputs, weight.T)


def _onednn_linear(inputs: Tensor, weight: Tensor, add_to: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    if add_to is None:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(inputs, add_to, weight, None, "add")


@cache
def _prefers_onednn() -> bool:
    """torch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it."""
    cpu_info = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (cpu_info.read_text() if cpu_info.exists() else platform.processor())
    if not (is_amd and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    generator = torch.Generator().manual_seed(0)
    inputs, weight, addend = (torch.randn(shape, generator=generator) for shape in ((9, 33), (33, 17), (9, 17)))
    try:
        return torch.allclose(_onednn_linear(inputs, weight.T, addend), inputs @ weight + addend, atol=1e-4)
    except (RuntimeError, AttributeError):
        return False


def attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    """Over (1, heads, tokens, width); causal where `visible` is None."""
    run = partial(F.scaled_dot_product_attention, attn_mask=visible, dropout_p=dropout, is_causal=visible is None)
    if query.is_cpu:
        return run(query, key, value, scale=scale, enable_gqa=query.shape[1] != key.shape[1])
    # With grouped heads and a mask, or in fp32, CUDA would keep the whole score matrix. cuDNN plans each length anew.
    key, value = ungrouped(query, key, value)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return run(query, key, value, scale=scale)


def ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values with a head for each of the query's."""
    repeats = query.shape[1] // key.shape[1]
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, query_ends: Tensor, key_ends: Tensor, longest: int, scale: float | None
) -> Tensor:
    """Causal attention over (tokens, heads, width) runs. Each run's last query lines up with its last key."""
    output = varlen_attn(
        query, key, value, query_ends, key_ends, longest, longest, scale=scale, window_size=(-1, 0), enable_gqa=True
    )
    assert isinstance(output, Tensor)
    return output


@cache
def has_flash_attention(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> bool:
    if device.type != "cuda" or dtype == torch.float32:
        return False
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            problem = None if _flash_matches(device, dtype, heads, key_heads, width) else "its results differ"
    except Exception as error:
        problem = str(error).splitlines()[0]
    if problem:
        console.notice(f"variable-length flash attention is not used ({problem}); each example's attention runs alone")
    return problem is None


def _flash_matches(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> bool:
    """Two runs, the second with more keys than queries as after a shared prefix; outputs and gradients."""
    generator = torch.Generator(device).manual_seed(0)
    shapes = ((12, heads, width), (19, key_heads, width), (19, key_heads, width))
    inputs = [torch.randn(s, generator=generator, device=device, dtype=dtype, requires_grad=True) for s in shapes]
    query_ends, key_ends = torch.tensor([[0, 7, 12], [0, 7, 19]], dtype=torch.int32, device=device)
    fast = flash_attention(inputs[0], inputs[1], inputs[2], query_ends, key_ends, 12, None)
    ones = torch.ones(12, 12, dtype=torch.bool, device=device)
    mask = torch.block_diag(ones[:7, :7].tril(), ones[:5].tril(7))
    query, key, value = (tensor.float().transpose(0, 1) for tensor in inputs)
    portable = F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(0, 1)
    results = [(out, *torch.autograd.grad(out.float().square().sum(), inputs)) for out in (fast, portable)]
    return all((a.float() - b.float()).norm() <= 0.03 * b.float().norm() for a, b in zip(*results, strict=True))
