"""Row look-ups whose gradients are summed in fp32.

A row that is read many times gets the sum of as many gradients. torch adds those up in the row's own dtype, and rounds
each time. bf16 has 8 bits of precision, so once the sum is 256 times a term, adding the term changes nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ELEMENTS_AT_ONCE = 1 << 24  # bounds the fp32 copy of the gradient


def select_rows(table: Tensor, index: Tensor) -> Tensor:
    """Returns `table[index]`, with a backward that sums in fp32."""
    return table.index_select(0, index) if table.dtype == torch.float32 else _SelectRows.apply(table, index)


def sum_embedding_gradients_in_fp32(embedding: nn.Module) -> None:
    """FSDP gathers a trainable embedding in 16 bits, and a common token occurs thousands of times in a microbatch."""
    original_forward = embedding.forward

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        with _ExactEmbedding():  # a subclass may do more than look rows up, so only the look-up is replaced
            return original_forward(*args, **kwargs)

    embedding.forward = forward


def _summed_by_row(grad: Tensor, index: Tensor, rows: int) -> Tensor:
    sums = grad.new_zeros(rows, *grad.shape[1:], dtype=torch.float32)
    at_once = max(_ELEMENTS_AT_ONCE // grad.shape[1:].numel(), 1)
    for grad_chunk, index_chunk in zip(grad.split(at_once), index.split(at_once), strict=True):
        sums.index_add_(0, index_chunk, grad_chunk.float())
    return sums.to(grad.dtype)


class _SelectRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.rows = len(table)
        return table.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _summed_by_row(grad, ctx.saved_tensors[0], ctx.rows), None


class _ExactEmbedding(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.embedding and args[1].dtype != torch.float32:
            ids, table = args[:2]
            return _Embedding.apply(table, ids.flatten(), kwargs.get("padding_idx")).view(*ids.shape, -1)
        return function(*args, **kwargs)


class _Embedding(torch.autograd.Function):
    """Like `_SelectRows`, but with no fp32 copy of the whole table: an id's sum collects at one of its positions."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding_id: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        ctx.padding_id = padding_id
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        sum_position = ids.new_empty(ctx.shape[0]).scatter_(0, ids, torch.arange(len(ids), device=ids.device))[ids]
        grad_table = grad.new_zeros(ctx.shape)
        grad_table[ids] = _summed_by_row(grad, sum_position, len(ids))[sum_position]
        if ctx.padding_id is not None:
            grad_table[ctx.padding_id] = 0
        return grad_table, None, None
