"""Causal attention over a packed row on a CPU, with no masks and no copies of a shared prefix's keys.

Each segment attends to itself. All the tokens that follow a shared prefix then attend to it in one product, and the
results are merged by their softmax denominators. Backward splits into the same parts, given the merged denominators.
This calls the kernel behind torch's SDPA directly, since SDPA does not return those.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import random_like, require_match
from llmft.types.microbatch import Segment

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attention(query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment], scale: float) -> Tensor:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    return _Attention.apply(query, key, value, segments, scale)


def is_usable(kernels: Kernels, query: Tensor, key: Tensor, value: Tensor) -> bool:
    case = (query.dtype, query.shape[1], key.shape[1], query.shape[3])
    is_alike = query.shape[3] == value.shape[3]
    return is_alike and kernels.allows(Kernel.CPU_ATTENTION, case, lambda: _check(query, key.shape[1]))


def _segment_slices(segments: Sequence[Segment]) -> list[slice]:
    stops = list(accumulate(segment.length for segment in segments))
    return [slice(stop - segment.length, stop) for segment, stop in zip(segments, stops, strict=True)]


def _prefix_parts(segments: Sequence[Segment]) -> Iterator[tuple[slice, slice]]:
    """For each shared prefix, the queries that see it and its keys. Its descendants follow it without a gap."""
    slices = _segment_slices(segments)
    last_descendants = {ancestor: index for index, segment in enumerate(segments) for ancestor in segment.ancestors}
    for prefix, last in last_descendants.items():
        yield slice(slices[prefix].stop, slices[last].stop), slices[prefix]


class _Attention(torch.autograd.Function):
    """It computes in fp32 whatever the inputs are, because the kernel's backward is slower in 16 bits."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment], scale: float) -> Any:
        q, k, v = query.float(), key.float(), value.float()
        _, heads, tokens, width = q.shape
        by_token = q.new_empty(1, tokens, heads, width)
        output = by_token.transpose(1, 2)
        log_sums = q.new_empty(1, tokens, heads).transpose(1, 2)
        for span in _segment_slices(segments):
            inputs = q[:, :, span], k[:, :, span], v[:, :, span]
            output[:, :, span], log_sums[:, :, span] = _forward(*inputs, is_causal=True, scale=scale)
        for queries, keys in _prefix_parts(segments):
            part, part_log_sums = _forward(q[:, :, queries], k[:, :, keys], v[:, :, keys], scale=scale)
            so_far = log_sums[:, :, queries]
            output[:, :, queries].lerp_(part, (part_log_sums - so_far).sigmoid_()[..., None])
            so_far.copy_(torch.logaddexp(so_far, part_log_sums))
        result = by_token.to(query.dtype)
        ctx.save_for_backward(query, key, value, result, log_sums)
        ctx.segments = segments
        ctx.scale = scale
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sums = (tensor.float() for tensor in ctx.saved_tensors)
        grad, output = grad.float().transpose(1, 2), output.transpose(1, 2)
        # The kernel's backward gives each thread whole key heads, of which there are too few to share out evenly.
        key_heads = k.shape[1]
        k, v = (x.repeat_interleave(q.shape[1] // key_heads, dim=1) for x in (k, v))

        def gradients(queries: slice, keys: slice, is_causal: bool) -> Any:
            inputs = grad[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys]
            return _backward(*inputs, output[:, :, queries], log_sums[:, :, queries], 0.0, is_causal, scale=ctx.scale)

        grad_q, grad_k, grad_v = (torch.empty_like(x) for x in (q, k, v))
        for span in _segment_slices(ctx.segments):
            grad_q[:, :, span], grad_k[:, :, span], grad_v[:, :, span] = gradients(span, span, is_causal=True)
        for queries, keys in _prefix_parts(ctx.segments):
            totals = grad_q[:, :, queries], grad_k[:, :, keys], grad_v[:, :, keys]
            for total, part in zip(totals, gradients(queries, keys, is_causal=False), strict=True):
                total += part
        grad_k, grad_v = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (grad_k, grad_v))
        return grad_q, grad_k, grad_v, None, None


def _check(query: Tensor, key_heads: int) -> None:
    """Checks a prefix within a prefix, and a segment that stands alone."""
    _, heads, _, width = query.shape
    segments = (Segment(5), Segment(3, (0,)), Segment(2, (0, 1)), Segment(4, (0,)), Segment(3))
    sees = torch.eye(len(segments), dtype=torch.bool)
    for index, segment in enumerate(segments):
        sees[index, list(segment.ancestors)] = True
    segment_at = torch.repeat_interleave(torch.tensor([segment.length for segment in segments]))
    visible = sees[segment_at][:, segment_at].tril()

    def portable(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=0.1, enable_gqa=True).transpose(1, 2)

    inputs = [
        random_like(query, 1, len(segment_at), count, width, seed=seed).transpose(1, 2)
        for seed, count in enumerate((heads, key_heads, key_heads))
    ]
    require_match(lambda q, k, v: attention(q, k, v, segments, 0.1), portable, inputs)
