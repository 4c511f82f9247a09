"""Flash attention over all of a packed row's segments in one call, with or without a sliding window.

A T4 has no flash attention, and no GPU has it in fp32. There, torch's memory-efficient kernel takes the row instead.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention as torch_attention

from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import random_like, require_match

# Each version of the kernel, with torch's name for it.
_FASTEST_FIRST = {Kernel.FLASH_4: "FA4", Kernel.FLASH_3: "FA3", Kernel.FLASH: None}
WIDEST = 256
"""No version takes wider heads. They are not even tried, since a version that fails is dropped for all layers."""
_ALIGNED_AT_THE_END = 2  # the memory-efficient kernel's name for our kind of causal mask


class Runs(NamedTuple):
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
    # torch's `varlen_attn` wraps this operator in Python, which costs the host several times as much as the launch.
    run = torch.ops.aten._flash_attention_forward
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    outputs = run(
        query, key, value, *runs, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale, **reach
    )
    return outputs[0]


def is_usable(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, has_window: bool) -> bool:
    """Whether any installed version passes its check. This also makes torch run the fastest version that does."""
    if query.shape[2] != value.shape[2] or query.shape[2] > WIDEST or not takes(query.dtype):
        return False
    case = (query.dtype, query.shape[1:], key.shape[1], has_window)
    for kernel, version in _FASTEST_FIRST.items():

        def check(version: str | None = version) -> None:
            _activate(version)
            window = 4 if has_window else None
            _check(partial(flash_attention, window=window, scale=0.1), query, key.shape[1], window)

        if kernels.allows(kernel, case, check):
            return True
        if version:  # torch runs one version for all layers, so the next one takes over everywhere
            kernels.enabled.discard(kernel)
    return False


def efficient_attention(query: Tensor, key: Tensor, value: Tensor, runs: Runs, scale: float) -> Tensor:
    """Like `flash_attention` without a window. This kernel needs a key head for each query head."""
    repeats = query.shape[1] // key.shape[1]
    key, value = (x[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for x in (key, value))
    inputs = (x.contiguous()[None] for x in (query, key, value))
    run = torch.ops.aten._efficient_attention_forward
    return run(*inputs, None, *runs, 0.0, _ALIGNED_AT_THE_END, compute_log_sumexp=True, scale=scale)[0].squeeze(0)


def can_use_efficient(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor) -> bool:
    def check() -> None:
        _check(partial(efficient_attention, scale=0.1), query, key.shape[1], window=None)

    case = (query.dtype, query.shape[1:], key.shape[1])
    return query.shape[2] == value.shape[2] and kernels.allows(Kernel.EFFICIENT, case, check)


def active_version() -> str | None:
    """torch's name for the version that it runs, or None for its own."""
    return torch_attention.current_flash_attention_impl()


def takes(dtype: torch.dtype) -> bool:
    return dtype != torch.float32


def _activate(version: str | None) -> None:
    if version == active_version():
        return
    if version:
        torch_attention.activate_flash_attention_impl(version)
    else:
        torch_attention.restore_flash_attention_impl()


def _check(attend: Callable[..., Tensor], query: Tensor, key_heads: int, window: int | None) -> None:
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
    require_match(lambda q, k, v: attend(q, k, v, runs), portable, inputs)
