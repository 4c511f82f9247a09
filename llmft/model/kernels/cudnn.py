"""cuDNN's causal attention for long sequences on Hopper and later, where it is far faster than torch's flash attention.

cuDNN builds a plan for each new length, so a sequence is padded at its end to one of a few. Causal attention keeps the
padding from the real tokens.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import random_like, require_match

SHORTEST = 2048  # below this, attention is too small a part of the step to pay for a call for each sequence
_WIDEST = 128


def padded_length(length: int) -> int:
    """Rounds up to one of 16 lengths between two powers of two.

    >>> [padded_length(length) for length in (2048, 2049, 4095, 100_000)]
    [2048, 2176, 4096, 102400]
    """
    step = 1 << max(length.bit_length() - 5, 0)
    return -(-length // step) * step


def attention(query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float) -> Tensor:
    """Attends within each of the row's sequences. The tensors are (tokens, heads, width)."""
    if len(lengths) == 1:
        return _attend_to_one(query, key, value, scale)
    sequences = zip(*(x.split(lengths) for x in (query, key, value)), strict=True)
    return torch.cat([_attend_to_one(q, k, v, scale) for q, k, v in sequences])


def _attend_to_one(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    padding = padded_length(len(query)) - len(query)
    inputs = [F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x.contiguous() for x in (query, key, value)]
    q, k, v = (x[None].transpose(1, 2) for x in inputs)
    output = _kernel(q, k, v, scale).transpose(1, 2).squeeze(0)
    return output[: len(query)] if padding else output


def _kernel(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    # llmft turns this back end off for SDPA, which would use it for every length.
    run = torch.ops.aten._scaled_dot_product_cudnn_attention
    return run(query, key, value, attn_bias=None, compute_log_sumexp=True, is_causal=True, scale=scale)[0]


def is_usable(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> bool:
    """The row's last segment may be short, since that is where its padding is."""
    are_long = min(lengths[:-1] or lengths) >= SHORTEST
    fits = query.shape[2] == value.shape[2] <= _WIDEST
    case = (query.dtype, query.shape[1:], key.shape[1])
    return are_long and fits and kernels.allows(Kernel.CUDNN, case, lambda: _check(query, key.shape[1]))


def _check(query: Tensor, key_heads: int) -> None:
    _, heads, width = query.shape
    lengths = [256, 131, 3]
    visible = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool, device=query.device).tril() for n in lengths))

    def portable(*inputs: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1) for x in inputs)
        return F.scaled_dot_product_attention(q, k, v, visible, scale=0.1, enable_gqa=True).transpose(0, 1)

    counts = (heads, key_heads, key_heads)
    inputs = [random_like(query, sum(lengths), count, width, seed=seed) for seed, count in enumerate(counts)]
    require_match(lambda q, k, v: attention(q, k, v, lengths, 0.1), portable, inputs)
