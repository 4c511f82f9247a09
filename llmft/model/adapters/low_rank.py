"""The arithmetic of frozen linear layers that read one input, and of their LoRA adapters, as one autograd node.

A small model's step is bound by the number of kernels and nodes that the host must issue, so the adapters' factors are
stacked. For the query, key and value projections of one adapter:

    low_rank = x @ [A_q; A_k; A_v].T * scale                       one matmul, which reads x once
    q        = x @ W_q.T + low_rank[:, columns of q] @ B_q.T       and likewise k and v

On a GPU, several adapters go into one stack too. Each token then meets all of their factors, and a mask zeroes the
columns of `low_rank` that belong to other adapters. Such thin matmuls are bound by memory, so that costs next to
nothing.

The node keeps only the input, `low_rank`, and a one-byte mask if there is dropout. PEFT's forward makes three more
tensors of the output's size, and under mixed precision or dropout it keeps a copy of the input for each adapter.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from llmft.distributed.device import working_dtype
from llmft.model.kernels import Kernels

_HIGHEST_STACKED_RANK = 256  # on each layer; beyond this, an H100's matmul is bound by arithmetic and not by memory
_ALL_ROWS = slice(None)
_KEPT_OPERANDS: ContextVar[dict[Hashable, Any] | None] = ContextVar("kept_operands", default=None)

T = TypeVar("T")


@contextmanager
def keeping_operands(kept: dict[Hashable, Any]) -> Iterator[None]:
    """Stores the stacked factors and masks in `kept`, and reuses them. It is stale once the weights change."""
    token = _KEPT_OPERANDS.set(kept)
    try:
        yield
    finally:
        _KEPT_OPERANDS.reset(token)


@torch.no_grad()
def renew_operands(kept: dict[Any, Any]) -> None:
    """Copies a single adapter's current weights into its kept factors, with a few kernels for the whole model."""
    copies = [copy for (stack, _), factors in kept.items() for copy in stack.copies_into(factors)]
    if copies:
        torch._foreach_copy_([part for part, _ in copies], [weight for _, weight in copies])


@dataclass(frozen=True)
class AdapterRows:
    """Which rows of a layer's flattened input go through which adapter."""

    slices: dict[str, slice]
    """The rows of each adapter, by its name in PEFT. They follow each other in this order."""
    masks: dict[Hashable, Tensor] = field(default_factory=dict)
    """The masks that have been made for these rows, which every block can use again."""


class Pair(NamedTuple):
    """One adapter's two factors on one layer. `down` and `up` are the modules that hold LoRA's A and B."""

    layer: int
    adapter: str
    down: Any
    up: Any
    rank: int
    scale: float
    dropout: float


class Stack:
    """Pairs whose `down` factors multiply the input together. They are in the order of their layers."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.pairs = pairs
        self.ranks = [pair.rank for pair in pairs]
        self.adapters = {pair.adapter for pair in pairs}
        self.dropout = pairs[0].dropout
        self.scale = pairs[0].scale / (1 - self.dropout) if len(self.adapters) == 1 else 1.0
        """With several adapters, the mask holds each one's scale."""
        self.by_layer: dict[int, list[Pair]] = defaultdict(list)
        for pair in pairs:
            self.by_layer[pair.layer].append(pair)
        self.widths = [sum(pair.rank for pair in layer_pairs) for layer_pairs in self.by_layer.values()]
        """How many columns of the low-rank product each layer has."""
        self._columns = tuple((pair.adapter, pair.rank, pair.scale) for pair in pairs)

    def factors(self, dtype: torch.dtype) -> list[Tensor]:
        """Returns the stacked `down`, and then the stacked `up` of each layer."""
        downs = [pair.down.weight for pair in self.pairs]
        ups = [_joined([pair.up.weight for pair in layer_pairs], dim=1) for layer_pairs in self.by_layer.values()]
        if all(down.dtype == dtype for down in downs):
            return [_joined(downs, dim=0), *ups]
        down = downs[0].new_empty(sum(self.ranks), downs[0].shape[1], dtype=dtype)
        cast_ups = [torch.empty_like(up, dtype=dtype) for up in ups]
        torch._foreach_copy_([*down.split_with_sizes(self.ranks), *cast_ups], [*downs, *ups])  # a single kernel
        return [down, *cast_ups]

    def copies_into(self, factors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Pairs each part of one adapter's `factors` with the weight that it is a copy of."""
        down, *ups = factors
        weights = [pair.down.weight for pair in self.pairs] + [pair.up.weight for pair in self.pairs]
        parts = zip([*_pieces(down, self.ranks, dim=0), *ups], weights, strict=True)
        return [(part, weight) for part, weight in parts if part is not weight]

    def rows_and_mask(self, rows: AdapterRows, x: Tensor) -> tuple[slice, Tensor | None]:
        """The rows of `x` that this stack multiplies and, for several adapters, what then multiplies each element."""
        if len(rows.slices) == 1:
            return _ALL_ROWS, None
        adapter_spans = [span for name, span in rows.slices.items() if name in self.adapters]
        span = slice(adapter_spans[0].start, adapter_spans[-1].stop)
        if (span.start, span.stop) == (0, len(x)):
            span = _ALL_ROWS
        if len(adapter_spans) == 1:
            return span, None
        counts = {name: other.stop - other.start for name, other in rows.slices.items()}

        def make_mask() -> Tensor:
            scales = [[scale * (adapter == name) for adapter, _, scale in self._columns] for name in counts]
            by_adapter = torch.from_numpy(np.repeat(np.array(scales, np.float32), self.ranks, axis=1))
            owners = torch.from_numpy(np.repeat(np.arange(len(counts)), list(counts.values()))[span])
            return by_adapter.to(x.device, non_blocking=True)[owners.to(x.device, non_blocking=True)]

        return span, _reused((self._columns, *counts.items()), make_mask, otherwise=rows.masks)


def stacks_of(pairs: Sequence[Pair], joins_adapters: bool) -> list[Stack]:
    """Groups the pairs into stacks, up to the size that is fastest. A pair with dropout needs a stack of its own."""
    ranks: dict[str, int] = defaultdict(int)
    for pair in pairs:
        ranks[pair.adapter] = max(ranks[pair.adapter], pair.rank)
    adapters_at_once = max(_HIGHEST_STACKED_RANK // max(ranks.values()), 1) if joins_adapters else 1
    places = {adapter: place for place, adapter in enumerate(ranks)}
    groups: dict[Hashable, list[Pair]] = defaultdict(list)
    for pair in pairs:
        groups[pair if pair.dropout else places[pair.adapter] // adapters_at_once].append(pair)
    return [stack for group in groups.values() for stack in _with_one_scale_or_a_mask(group)]


def _with_one_scale_or_a_mask(pairs: list[Pair]) -> list[Stack]:
    """A stack of one adapter has no mask, so layers that `alpha_pattern` has given other scales are kept apart."""
    if len({pair.adapter for pair in pairs}) > 1:
        return [Stack(pairs)]
    scales = dict.fromkeys(pair.scale for pair in pairs)
    return [Stack([pair for pair in pairs if pair.scale == scale]) for scale in scales]


def run_layers(x: Tensor, bases: list[Any], stacks: list[Stack], rows: AdapterRows, kernels: Kernels) -> list[Tensor]:
    """Returns the output of each frozen layer in `bases`, with its adapters."""
    run = _Pass(bases, stacks, rows, kernels, is_training=torch.is_grad_enabled())
    if not run.is_training:
        return run.outputs(x.shape, *run.begin(x))
    weights = [module.weight for stack in stacks for pair in stack.pairs for module in (pair.down, pair.up)]
    # Recomputation stops at the last tensor that a block saves. The node saves and returns placeholders, which get
    # their values only afterwards, so that a block's last large matmul is never recomputed.
    begun: list[Any] = []
    placeholders = _Node.apply(run, begun, x, *weights)
    with torch.no_grad():
        for placeholder, output in zip(placeholders, run.outputs(x.shape, *begun), strict=True):
            placeholder.data = output
    return list(placeholders)


class _Product(NamedTuple):
    """One stack's part of a pass."""

    stack: Stack
    rows: slice
    low_rank: Tensor
    """The stack's rows of the input, multiplied by `down`, and by the scale or the mask."""
    mask: Tensor | None
    kept: Tensor | None
    """The dropout mask."""
    down: Tensor
    ups: Sequence[Tensor]

    @property
    def is_plain(self) -> bool:
        return self.rows == _ALL_ROWS and self.kept is None

    def by_layer(self, columns: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For each of the stack's layers: its index, its part of `columns`, and its `up`."""
        return zip(self.stack.by_layer, _pieces(columns, self.stack.widths, dim=1), self.ups, strict=True)


@dataclass(frozen=True)
class _Pass:
    bases: list[Any]
    stacks: list[Stack]
    rows: AdapterRows
    kernels: Kernels
    is_training: bool

    def begin(self, x: Tensor) -> tuple[Tensor, list[_Product]]:
        """Returns the input as a matrix, and all else that backward needs."""
        x = _cast(x.reshape(-1, x.shape[-1]), working_dtype(x))
        return x, [self._product(stack, x) for stack in self.stacks]

    def _product(self, stack: Stack, x: Tensor) -> _Product:
        rows, mask = stack.rows_and_mask(self.rows, x)
        # Zero times NaN is NaN, so an adapter that has diverged would spoil the others in its stack. Training notices
        # that, and runs each of them again alone. Sampling would not, so there the NaN is removed.
        removes_nan = mask is not None and not self.is_training

        def factors() -> list[Tensor]:
            return [factor.nan_to_num() if removes_nan else factor for factor in stack.factors(x.dtype)]

        down, *ups = _reused((stack, x.dtype), factors)
        inputs = _at(x, rows)
        kept = torch.empty_like(inputs, dtype=torch.bool).bernoulli_(1 - stack.dropout) if stack.dropout else None
        low_rank = x.new_empty(inputs.shape[0], down.shape[0])
        self.kernels.linear_into(low_rank, inputs if kept is None else inputs * kept, down, stack.scale)
        if mask is not None:
            low_rank.mul_(mask)
        if removes_nan:
            low_rank.nan_to_num_()
        return _Product(stack, rows, low_rank, mask, kept, down, ups)

    def outputs(self, shape: torch.Size, x: Tensor, products: list[_Product]) -> list[Tensor]:
        terms: list[list[tuple[_Product, Tensor, Tensor]]] = [[] for _ in self.bases]
        for product in products:
            for layer, low_rank, up in product.by_layer(product.low_rank):
                terms[layer].append((product, low_rank, up))
        return [self._output(layer, x, of_layer).view(*shape[:-1], -1) for layer, of_layer in enumerate(terms)]

    def _output(self, layer: int, x: Tensor, terms: list[tuple[_Product, Tensor, Tensor]]) -> Tensor:
        weight = _cast(self.bases[layer].weight, x.dtype)
        bias = self.bases[layer].bias
        bias = bias if bias is None else _cast(bias, x.dtype)
        (first, low_rank, up), *others = terms
        if first.rows != _ALL_ROWS:
            output = self.kernels.linear(x, weight, bias)
            others = terms
        elif first.is_plain and first.mask is None and self.kernels.prefers_merged_weight(x, weight):
            output = self.kernels.linear(x, _merged(weight, first, layer), bias)
        else:
            output = self.kernels.sum_of_linears(x, weight, low_rank, up, bias)
        for product, low_rank, up in others:
            _at(output, product.rows).addmm_(low_rank, up.T)
        return output

    def factor_gradients(self, product: _Product, x: Tensor, grads: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns the gradient of the input times `down`, and those of each pair's two factors in turn."""
        stack = product.stack
        dtype = stack.pairs[0].down.weight.dtype
        grad_low_rank = torch.empty_like(product.low_rank)
        grad_ups: list[Tensor] = []
        parts = zip(product.by_layer(product.low_rank), _pieces(grad_low_rank, stack.widths, dim=1), strict=True)
        for (layer, low_rank, up), grad_columns in parts:
            grad = _at(grads[layer], product.rows)
            self.kernels.linear_into(grad_columns, grad, up.T, stack.scale)
            grad_up = self.kernels.weight_gradient(grad, low_rank, dtype)
            grad_ups += _contiguous_columns(grad_up, [pair.rank for pair in stack.by_layer[layer]])
        if product.mask is not None:
            grad_low_rank.mul_(product.mask)
        inputs = _at(x, product.rows)
        inputs = inputs if product.kept is None else inputs * product.kept
        grad_downs = _pieces(self.kernels.weight_gradient(grad_low_rank, inputs, dtype), stack.ranks, dim=0)
        return grad_low_rank, [grad for of_pair in zip(grad_downs, grad_ups, strict=True) for grad in of_pair]

    def input_gradient(self, grads: list[Tensor], terms: list[tuple[_Product, Tensor]]) -> Tensor:
        """`terms` pairs each product with the gradient that `factor_gradients` has found for it."""
        kernels = self.kernels
        (first, grad_low_rank), *others = terms
        # The weights are looked up again: FSDP has gathered them anew, and NF4 decodes them anew, one at a time.
        weights = (_cast(base.weight, grads[0].dtype) for base in self.bases)
        weight = next(weights)
        if not first.is_plain:
            total = kernels.linear(grads[0], weight.T)
            others = terms
        elif not others and first.mask is None and kernels.prefers_merged_weight(grads[0], weight.T):
            total = kernels.linear(grads[0], _merged(weight, first, 0).T)
            weights = (_merged(other, first, layer) for layer, other in enumerate(weights, start=1))
        else:
            total = kernels.sum_of_linears(grads[0], weight.T, grad_low_rank, first.down.T)
        for grad, weight in zip(grads[1:], weights, strict=True):
            kernels.add_linear(total, grad, weight.T)
        for product, grad_low_rank in others:
            if product.kept is None:
                _at(total, product.rows).addmm_(grad_low_rank, product.down)
            else:
                _at(total, product.rows).addcmul_(kernels.linear(grad_low_rank, product.down.T), product.kept)
        return total


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Pass, begun: list[Any], x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        """`weights` only tells autograd where the gradients go. The result of `run.begin` is left in `begun`."""
        begun += run.begin(x)
        matrix, products = begun
        ctx.save_for_backward(matrix, *(t for p in products for t in (p.low_rank, p.kept, p.down, *p.ups)))
        ctx.run = run
        ctx.shape = x.shape
        ctx.rows_and_masks = [(product.rows, product.mask) for product in products]  # all blocks share a mask
        widths = {layer: up.shape[0] for p in products for layer, up in zip(p.stack.by_layer, p.ups, strict=True)}
        no_memory = (0,) * x.ndim
        return tuple(matrix.new_empty_strided((*x.shape[:-1], widths[layer]), no_memory) for layer in sorted(widths))

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        run: _Pass = ctx.run
        saved = iter(ctx.saved_tensors)
        x = next(saved)
        grads = [grad.reshape(-1, grad.shape[-1]).contiguous() for grad in output_grads]
        terms = []
        weight_grads = []
        for stack, (rows, mask) in zip(run.stacks, ctx.rows_and_masks, strict=True):
            low_rank, kept, down, *ups = islice(saved, 3 + len(stack.by_layer))
            product = _Product(stack, rows, low_rank, mask, kept, down, ups)
            grad_low_rank, factor_grads = run.factor_gradients(product, x, grads)
            terms.append((product, grad_low_rank))
            weight_grads += factor_grads
        grad_x = run.input_gradient(grads, terms).view(ctx.shape) if ctx.needs_input_grad[2] else None
        return None, None, grad_x, *weight_grads


def _merged(weight: Tensor, product: _Product, layer: int) -> Tensor:
    """A layer's weight with the product's one adapter added to it."""
    place = list(product.stack.by_layer).index(layer)
    down = _pieces(product.down, product.stack.widths, dim=0)[place]
    return torch.addmm(weight, product.ups[place], down, alpha=product.stack.scale)


def _reused(key: Hashable, make: Callable[[], T], otherwise: dict[Hashable, Any] | None = None) -> T:
    """Keeps the result with the operands of `keeping_operands` or, outside that context, in `otherwise` if given."""
    store = _KEPT_OPERANDS.get()
    store = otherwise if store is None else store
    if store is None:
        return make()
    if key not in store:
        store[key] = make()
    return store[key]


# Each of the following skips its operation where that would change nothing, since even a view costs the host time.


def _at(matrix: Tensor, rows: slice) -> Tensor:
    return matrix if rows == _ALL_ROWS else matrix[rows]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _pieces(matrix: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    return (matrix,) if len(sizes) == 1 else matrix.split_with_sizes(sizes, dim)


def _contiguous_columns(matrix: Tensor, widths: list[int]) -> list[Tensor]:
    """Splits a matrix with one kernel. Given views, autograd would copy each with a kernel of its own."""
    if len(widths) == 1:
        return [matrix]
    pieces = [matrix.new_empty(len(matrix), width) for width in widths]
    torch.split_with_sizes_copy(matrix, widths, dim=1, out=pieces)
    return pieces
