"""A frozen linear layer and its adapter as one autograd node.

PEFT's forward makes three more tensors of the output's size, and under mixed precision or dropout keeps a copy of the
input for each adapter. This keeps the input itself, which sibling layers share, and a one-byte dropout mask.
"""

import copy
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from llmft.model.kernels import linear


def working_dtype(inputs: Tensor) -> torch.dtype:
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype


class FusedLora(lora.Linear):
    def __init__(self, layer: nn.Module, name: str, config: LoraConfig, **kwargs: Any) -> None:
        # The config has one flag for all layers, and GPT-2's Conv1D layers set it.
        own = copy.copy(config)
        own.fan_in_fan_out = False
        super().__init__(layer, name, config=own, **kwargs)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not self._is_plain() or torch.compiler.is_compiling():
            return super().forward(x, *args, **kwargs)
        (name,) = self.active_adapters
        dropout = getattr(self.lora_dropout[name], "p", 0.0) if self.training else 0.0
        down, up, dtype = self.lora_A[name].weight, self.lora_B[name].weight, working_dtype(x)
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        output = _AdaptedLinear.apply(rows, down.to(dtype), up.to(dtype), self.base_layer, self.scaling[name], dropout)
        return output.view(*x.shape[:-1], output.shape[-1])

    def _is_plain(self) -> bool:
        base = self.base_layer
        is_linear = type(base) is nn.Linear or getattr(base, "is_plain_linear", False)
        is_frozen = not any(parameter.requires_grad for parameter in base.parameters())
        is_lora = not (self.lora_variant or any(self.lora_bias.values()) or self.merged or self.disable_adapters)
        return is_linear and is_frozen and is_lora


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, base: nn.Linear, scale: float, dropout: float) -> Tensor:
        kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None
        ctx.base, ctx.scale = base, scale / (1 - dropout)
        narrow = linear(x if kept is None else x * kept, down).mul_(ctx.scale)
        ctx.save_for_backward(x, down, up, narrow, kept)
        output = linear(x, base.weight.to(x.dtype), add_to=linear(narrow, up))
        return output if base.bias is None else output.add_(base.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up, narrow, kept = ctx.saved_tensors
        grad = grad.contiguous()
        grad_narrow = linear(grad, up.T).mul_(ctx.scale)
        grad_down = linear(grad_narrow.T, (x if kept is None else x * kept).T)
        grad_up = linear(narrow.T, grad.T).T.contiguous()
        grad_x = None
        if ctx.needs_input_grad[0]:
            through_adapter = linear(grad_narrow, down.T)
            if kept is not None:
                through_adapter *= kept
            # The weight is looked up again: FSDP has gathered it anew, and NF4 decodes it anew.
            grad_x = linear(grad, ctx.base.weight.to(grad.dtype).T, add_to=through_adapter)
        return grad_x, grad_down, grad_up, None, None, None
