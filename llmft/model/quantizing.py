"""A frozen base in 4 bits (QLoRA), with bitsandbytes' NF4 kernels.

A layer is two integer matrices with one row per row of its weight, so FSDP and tensor parallelism split them like any
weight, and each rank quantises just its own part. The bits equal those of quantising the whole matrix.
"""

import importlib.util
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from llmft.errors import RecipeError
from llmft.model.fused_lora import working_dtype
from llmft.model.kernels import linear
from llmft.model.skeleton import Skeleton

BLOCK = 64


class Nf4Linear(nn.Module):
    is_plain_linear = True

    def __init__(self, layer: nn.Module, origin: tuple[str, ...]) -> None:
        super().__init__()
        weight: Any = layer.weight
        self.origin, self.dtype, self.is_transposed = origin, weight.dtype, isinstance(layer, Conv1D)
        outputs, inputs = reversed(weight.shape) if self.is_transposed else weight.shape
        self.rows_joined = BLOCK // math.gcd(inputs, BLOCK)
        """Rows that are stored as one, so that no block of 64 straddles two ranks. 1 in any real model."""
        rows, columns = outputs // self.rows_joined, inputs * self.rows_joined
        self.codes = nn.Parameter(torch.empty(rows, columns // 2, dtype=torch.uint8, device="meta"), False)
        # fp32 bits in an integer type, which mixed precision leaves alone.
        self.scales = nn.Parameter(torch.empty(rows, columns // BLOCK, dtype=torch.int32, device="meta"), False)
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:
        """Decoded, in the orientation of the layer that this replaces."""
        return self.decoded().T if self.is_transposed else self.decoded()

    def decoded(self) -> Tensor:
        rows, columns = self.codes.shape[0] * self.rows_joined, self.codes.shape[1] * 2 // self.rows_joined
        return decode(self.codes, self.scales, self.dtype).view(rows, columns)

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        output = _Nf4Product.apply(x.reshape(-1, x.shape[-1]).to(working_dtype(x)), self).view(*x.shape[:-1], -1)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _Nf4Product(torch.autograd.Function):
    """Decodes the weight again in backward instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Nf4Linear) -> Tensor:
        ctx.layer = layer
        return linear(x, layer.decoded().to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return linear(grad, ctx.layer.decoded().to(grad.dtype).T), None


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type="nf4")
    return codes.view(len(weight), -1), state.absmax.view(torch.int32).view(len(weight), -1)


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    shape = torch.Size((codes.shape[0], codes.shape[1] * 2))
    absmax = scales.detach().view(torch.float32).flatten()
    state = QuantState(absmax, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return dequantize_4bit(codes.detach().view(-1, 1), state).view(shape)


def quantize_layers(skeleton: Skeleton) -> list[str]:
    """Replace every frozen linear layer but the head, on meta. Returns notices."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise RecipeError(
            "model.quantization needs bitsandbytes. Install llmft's `qlora` extra: pip install '.[qlora]'"
        )
    head = set(skeleton.transformer.get_output_embeddings().modules())
    for name, layer in list(skeleton.model.named_modules()):
        origin = skeleton.origins.get(f"{name}.weight")
        if type(layer) not in (nn.Linear, Conv1D) or not origin or len(origin) > 1 or layer in head:
            continue
        weight: Any = layer.weight
        if not weight.requires_grad and weight.numel() % BLOCK == 0:
            skeleton.model.set_submodule(name, Nf4Linear(layer, origin))
    if any(parameter.ndim > 2 and "expert" in name for name, parameter in skeleton.model.named_parameters()):
        return ["model.quantization covers linear layers only; this model's fused experts keep their full size"]
    return []
