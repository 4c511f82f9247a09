"""Flash attention over all of a packed row's segments in one call, with or without a sliding window."""

from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention as torch_attention
from torch.nn.attention.varlen import varlen_attn

from llmft.distributed import compat
from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import random_like, require_match

# Each version of the kernel, with torch's name for it.
_FASTEST_FIRST = {Kernel.FLASH_4: "FA4", Kernel.FLASH_3: "FA3", Kernel.FLASH: None}


@dataclass(frozen=True)
class Runs:
    """Where each segment's queries and keys end. A segment's last query lines up with its last key."""

    query_ends: Tensor
    key_ends: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, query_lengths: list[int], key_lengths: list[int], device: torch.device) -> "Runs":
        ends = torch.tensor([[0, *accumulate(lengths)] for lengths in (query_lengths, key_lengths)], dtype=torch.int32)
        query_ends, key_ends = ends.to(device, non_blocking=True)
        return cls(query_ends, key_ends, max(query_lengths), max(key_lengths))


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, window: int | None, scale: float | None
) -> Tensor:
    """Causal attention over tensors of (tokens, heads, width). `window` includes the query's own position."""
    sizes = (runs.query_ends, runs.key_ends, runs.most_queries, runs.most_keys)
    window_size = (window - 1 if window else -1, 0)
    output = varlen_attn(query, key, value, *sizes, scale=scale, window_size=window_size, **compat.GROUPED_HEADS)
    assert isinstance(output, Tensor)
    return output


def is_usable(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, has_window: bool) -> bool:
    """Whether any installed version passes its check. This also makes torch run the fastest version that does."""
    if query.shape[2] != value.shape[2] or not takes(query.dtype):
        return False
    case = (query.dtype, query.shape[1:], key.shape[1], has_window)
    for kernel, version in _FASTEST_FIRST.items():

        def check(version: str | None = version) -> None:
            _activate(version)
            _check(query, key.shape[1], window=4 if has_window else None)

        if kernels.allows(kernel, case, check):
            return True
        if version:  # torch runs one version for all layers, so the next one takes over everywhere
            kernels.enabled.discard(kernel)
    return False


def takes(dtype: torch.dtype) -> bool:
    return dtype != torch.float32


def _activate(version: str | None) -> None:
    if version == torch_attention.current_flash_attention_impl():
        return
    if version:
        torch_attention.activate_flash_attention_impl(version)
    else:
        torch_attention.restore_flash_attention_impl()


def _check(query: Tensor, key_heads: int, window: int | None) -> None:
    """Checks the kernel on two segments. The second has more keys than queries, as it would after a shared prefix."""
    _, heads, width = query.shape
    runs = Runs.of([7, 5], [7, 12], query.device)
    distance = torch.arange(12, device=query.device)[:, None] - torch.arange(12, device=query.device)
    visible = (distance >= 0) & (distance < (window or 12))
    mask = torch.block_diag(visible[:7, :7], visible[7:])

    def portable(*inputs: Tensor) -> Tensor:
        query, key, value = (x.transpose(0, 1) for x in inputs)
        return F.scaled_dot_product_attention(query, key, value, mask, scale=0.1, enable_gqa=True).transpose(0, 1)

    shapes = ((12, heads, width), (19, key_heads, width), (19, key_heads, width))
    inputs = [random_like(query, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    require_match(lambda q, k, v: flash_attention(q, k, v, runs, window, 0.1), portable, inputs)
