"""Runs an MoE layer's fused experts as grouped matmuls, in the run's precision, with LoRA kept in low rank.

transformers' own grouped path ignores autocast, so it runs fp32 weights in fp32. And PEFT adapts fused experts by
building W + BA for all of them in every pass, which backward then keeps: a second copy of nearly the whole model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from llmft.distributed.device import working_dtype
from llmft.model.forward.fp32_sums import select_rows
from llmft.model.kernels import Kernels
from llmft.model.kernels.gated_activation import activation_computed_by, gated_activation
from llmft.model.kernels.grouped_matmul import ALIGNMENT, grouped_matmul, on_reading_device
from llmft.model.loading.nf4 import Nf4Experts

_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


def group_experts(transformer: nn.Module, kernels: Kernels) -> None:
    """Replaces the forward of each module that follows transformers' experts interface, along with its adapters."""
    for parent in transformer.modules():
        if isinstance(parent, ParamWrapper):
            continue
        for outermost in parent.children():
            experts: Any = outermost
            adapters = {}
            while isinstance(experts, ParamWrapper):  # PEFT nests one wrapper for each adapted parameter
                adapters[experts.parameter_name] = experts
                experts = experts.base_layer
            if "is_concatenated" in vars(experts) and adapters.keys() <= set(_MATRICES):
                outermost.forward = GroupedExperts(experts, adapters, kernels)


class GroupedExperts:
    def __init__(self, experts: Any, adapters: dict[str, Any], kernels: Kernels) -> None:
        self._experts = experts
        self._adapters = adapters
        self._kernels = kernels
        self._activate = _activation_of(experts, kernels)
        self._quantized: dict[str, Nf4Experts] = vars(experts).get("nf4", {})
        self._count = len(
            self._quantized["down_proj"].stored[0] if "down_proj" in self._quantized else experts.down_proj
        )

    @torch.compiler.disable  # the shapes depend on the router's choices
    def __call__(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        tokens_of: dict[str, slice] | None = None,
    ) -> Tensor:
        """Maps (tokens, width) to (tokens, width), given each token's chosen experts and their weights.

        With `tokens_of`, each of several adapters acts on its own tokens. Otherwise the active adapter acts on all.
        """
        experts = self._experts
        dtype = working_dtype(hidden_states)
        tokens, top_k = top_k_index.shape
        # Each pair of a token and a chosen expert is one row. Sorting by expert makes each expert's rows contiguous.
        expert_of_row, order = top_k_index.flatten().sort(stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        every_expert = torch.arange(self._count, device=order.device)

        def ends_among(experts: Tensor) -> Tensor:
            return on_reading_device(torch.searchsorted(experts, every_expert, right=True, out_int32=True), dtype)

        ends = ends_among(expert_of_row)

        rows_of = None
        if tokens_of is not None:
            rows_of = {}
            for name, span in tokens_of.items():
                indices = inverse.view(tokens, top_k)[span].flatten().sort().values
                rows_of[name] = (indices, ends_among(expert_of_row[indices]))
        linear = partial(self._linear, expert_of_row=expert_of_row, ends=ends, rows_of=rows_of)

        with torch.autocast(hidden_states.device.type, enabled=False):
            rows = _Reorder.apply(hidden_states.to(dtype), order, inverse)
            rows = linear("gate_up_proj" if experts.has_gate else "up_proj", rows)
            rows = linear("down_proj", self._activate(rows).to(dtype))
            if getattr(experts, "has_post_expert_norm", False):
                rows = experts._apply_post_expert_norm(rows, expert_of_row)
            rows = _Reorder.apply(rows, inverse, order).view(tokens, top_k, -1)
            return (rows * top_k_weights.to(dtype)[..., None]).sum(1).to(hidden_states.dtype)

    def _linear(
        self,
        name: str,
        rows: Tensor,
        expert_of_row: Tensor,
        ends: Tensor,
        rows_of: dict[str, tuple[Tensor, Tensor]] | None,
    ) -> Tensor:
        """`rows_of` gives, for each adapter, the indices of its rows and where each expert's rows end among them."""
        experts = self._experts
        multiply = partial(grouped_matmul, self._kernels, ends=ends)
        if name in self._quantized:
            output = _Nf4Matmul.apply(rows, self._quantized[name], multiply, not experts.is_transposed)
        else:
            weight = getattr(experts, name).to(rows.dtype)
            output = multiply(rows, weight if experts.is_transposed else weight.mT)
        if (layer := self._adapters.get(name)) is not None:
            if rows_of is None:
                for adapter in layer.active_adapters:
                    output = output + self._low_rank(layer, adapter, rows, ends)
            else:
                for adapter, (indices, adapter_ends) in rows_of.items():
                    output = output.index_add(
                        0, indices, self._low_rank(layer, adapter, rows.index_select(0, indices), adapter_ends)
                    )
        if experts.has_bias:
            output = output + select_rows(getattr(experts, f"{name}_bias").to(rows.dtype), expert_of_row)
        return output

    def _low_rank(self, layer: Any, adapter: str, rows: Tensor, ends: Tensor) -> Tensor:
        down, up = _factors(layer, adapter, self._count, rows.dtype)
        low_rank = grouped_matmul(self._kernels, rows, down.mT, ends=ends) * layer.scaling[adapter]
        return grouped_matmul(self._kernels, low_rank, up.mT, ends=ends)


def _activation_of(experts: Any, kernels: Kernels) -> Callable[[Tensor], Tensor]:
    if not experts.has_gate:
        return experts.act_fn
    up = 16.0  # large enough to reveal a gate that clamps its `up` input
    name = activation_computed_by(lambda x: experts._apply_gate(torch.cat([x, torch.full_like(x, up)], -1)) / up)
    if name is None:
        return experts._apply_gate
    return lambda rows: gated_activation(kernels, name, *rows.chunk(2, dim=-1))


def _factors(layer: Any, adapter: str, experts: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns A as (experts, rank, in) and B as (experts, out, rank), with the LoRA rank zero-padded for the kernel."""
    down = layer.lora_A[adapter].weight.to(dtype).unflatten(0, (experts, -1))
    up = layer.lora_B[adapter].weight.to(dtype).unflatten(1, (-1, experts)).permute(2, 0, 1)
    if missing := -down.shape[1] % ALIGNMENT:
        down = F.pad(down, (0, 0, 0, missing))
        up = F.pad(up, (0, missing))
    return down, up.contiguous()


class _Nf4Matmul(torch.autograd.Function):
    """Backward decodes the experts again, so that they are never kept at their full size."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Nf4Experts, multiply: Callable[..., Tensor], transposes: bool
    ) -> Tensor:
        ctx.weight = weight
        ctx.multiply = multiply
        ctx.transposes = transposes
        decoded = weight.decoded().to(rows.dtype)
        return multiply(rows, decoded.mT if transposes else decoded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        decoded = ctx.weight.decoded().to(grad.dtype)
        return ctx.multiply(grad.contiguous(), decoded if ctx.transposes else decoded.mT), None, None, None


class _Reorder(torch.autograd.Function):
    """Repeats each row as often as it takes to fill `order`, and permutes the result.

    Backward permutes back and sums each row's copies in fp32, where indexing would add them one by one in 16 bits.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = len(order) // len(rows)
        return rows.index_select(0, order // ctx.copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.index_select(0, ctx.saved_tensors[0])
        return grad.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else grad, None, None
