"""A frozen linear layer and its adapter with one hand-written backward.

PEFT's forward makes three more tensors of the output's size, and under mixed precision or dropout keeps a copy of the
input for each adapter. This keeps the input itself, which sibling layers share, and a one-byte dropout mask.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from llmft.device import working_dtype
from llmft.model.kernels import Kernels


class FusedLora(lora.Linear):
    def __init__(self, layer: nn.Module, name: str, config: LoraConfig, **kwargs: Any) -> None:
        # The config has one flag for all layers, and GPT-2's Conv1D layers set it.
        own = copy.copy(config)
        own.fan_in_fan_out = False
        super().__init__(layer, name, config=own, **kwargs)
        self.kernels = Kernels()

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not self._is_plain() or torch.compiler.is_compiling():
            return super().forward(x, *args, **kwargs)
        (name,) = self.active_adapters
        dropout = getattr(self.lora_dropout[name], "p", 0.0) if self.training else 0.0
        dtype, base, kernels = working_dtype(x), self.base_layer, self.kernels
        down, up = self.lora_A[name].weight.to(dtype), self.lora_B[name].weight.to(dtype)
        rows, scale = x.reshape(-1, x.shape[-1]).to(dtype), self.scaling[name] / (1 - dropout)
        with torch.no_grad():
            kept = torch.empty_like(rows, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
            low_rank = kernels.linear(rows if kept is None else rows * kept, down).mul_(scale)

        def compute_output() -> Tensor:
            weight = base.weight.to(dtype)
            if kept is None and kernels.prefers_merged_weight(rows, weight):
                output = kernels.linear(rows, torch.addmm(weight, up, down, alpha=scale))
            else:
                output = kernels.sum_of_linears(rows, weight, low_rank, up)
            return output if base.bias is None else output.add_(base.bias)

        # Recomputation stops at the last tensor that a block saves. Saving first spares it the block's last matmul.
        placeholder = _SaveForBackward.apply(rows, down, up, low_rank, kept, scale, self)
        return _ComputeOutput.apply(placeholder, compute_output).view(*x.shape[:-1], len(up))

    def _is_plain(self) -> bool:
        base = self.base_layer
        is_linear = type(base) is nn.Linear or getattr(base, "is_plain_linear", False)
        is_frozen = not any(parameter.requires_grad for parameter in base.parameters())
        is_lora = not (self.lora_variant or any(self.lora_bias.values()) or self.merged or self.disable_adapters)
        return is_linear and is_frozen and is_lora


class _SaveForBackward(torch.autograd.Function):
    """All of the layer's backward. Its forward only saves, and returns the output's shape with no memory behind it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        down: Tensor,
        up: Tensor,
        low_rank: Tensor,
        kept: Tensor | None,
        scale: float,
        layer: FusedLora,
    ) -> Tensor:
        ctx.save_for_backward(x, down, up, low_rank, kept)
        ctx.scale, ctx.layer = scale, layer
        return x.new_empty_strided((len(x), len(up)), (0, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up, low_rank, kept = ctx.saved_tensors
        grad, kernels = grad.contiguous(), ctx.layer.kernels
        grad_low_rank = kernels.linear(grad, up.T).mul_(ctx.scale)
        grad_down = kernels.linear(grad_low_rank.T, (x if kept is None else x * kept).T)
        grad_up = kernels.linear(low_rank.T, grad.T).T.contiguous()
        grad_x = None
        if ctx.needs_input_grad[0]:
            # The weight is looked up again: FSDP has gathered it anew, and NF4 decodes it anew.
            weight = ctx.layer.base_layer.weight.to(grad.dtype)
            if kept is not None:
                grad_x = kernels.linear(grad, weight.T).addcmul_(kernels.linear(grad_low_rank, down.T), kept)
            elif kernels.prefers_merged_weight(grad, weight):
                grad_x = kernels.linear(grad, torch.addmm(weight, up, down, alpha=ctx.scale).T)
            else:
                grad_x = kernels.sum_of_linears(grad, weight.T, grad_low_rank, down.T)
        return grad_x, grad_down, grad_up, None, None, None, None


class _ComputeOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, compute_output: Callable[[], Tensor]) -> Tensor:
        return compute_output()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
