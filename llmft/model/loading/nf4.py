"""Keeps a frozen base in 4 bits (QLoRA), with bitsandbytes' NF4 kernels.

A linear layer becomes two integer matrices: the 4-bit codes, two to a byte, and a scale for each block of 64 weights.
Both have one row per row of the weight, so FSDP and tensor parallelism split them like any weight, and each rank
quantises just its own part. The result is bit for bit that of quantising the whole matrix.

The fused experts of an MoE layer are stored in the same way. A parameter `down_proj` of shape (experts, rows, columns)
becomes `down_proj_codes` and `down_proj_scales`. These keep its first two dimensions, so every layout splits them as it
would split the parameter.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from llmft.distributed.device import working_dtype
from llmft.model.loading.meta_model import MetaModel
from llmft.model.loading.quantized_files import DecodedFiles, require_bitsandbytes
from llmft.model.loading.structure import fused_experts, is_within, output_layer
from llmft.model.loading.weights import BaseWeights

BLOCK = 64  # the number of weights that share a scale
_DECODED_AT_ONCE = 1 << 30  # elements; bitsandbytes' kernels count them in 32 bits


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises a matrix, and returns its codes and its scales."""
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight.contiguous(), blocksize=BLOCK, quant_type="nf4")
    return codes.view(len(weight), -1), state.absmax.view(torch.int32).view(len(weight), -1)


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    shape = torch.Size((codes.shape[0], codes.shape[1] * 2))
    absmax = scales.detach().view(torch.float32).flatten()
    state = QuantState(absmax, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return dequantize_4bit(codes.detach().view(-1, 1), state).view(shape)


class Nf4Linear(nn.Module):
    """Replaces a frozen `nn.Linear` or `Conv1D`, and decodes its weight anew for each matmul."""

    is_plain_linear = True

    def __init__(self, layer: nn.Module, origin: tuple[str, ...]) -> None:
        super().__init__()
        weight: Any = layer.weight
        self.origin = origin
        self.dtype = weight.dtype
        self.is_transposed = isinstance(layer, Conv1D)
        outputs, inputs = reversed(weight.shape) if self.is_transposed else weight.shape
        self.rows_joined = BLOCK // math.gcd(inputs, BLOCK)
        """How many rows are stored as one, so that no block straddles two ranks. It is 1 if 64 divides the width."""
        rows = outputs // self.rows_joined
        columns = inputs * self.rows_joined
        self.codes = nn.Parameter(torch.empty(rows, columns // 2, dtype=torch.uint8, device="meta"), False)
        # The scales are fp32 bits held in an integer dtype, so that mixed precision does not cast them.
        self.scales = nn.Parameter(torch.empty(rows, columns // BLOCK, dtype=torch.int32, device="meta"), False)
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:
        """The decoded weight, in the orientation of the layer that this one replaces."""
        return self.decoded().T if self.is_transposed else self.decoded()

    def decoded(self) -> Tensor:
        rows = self.codes.shape[0] * self.rows_joined
        columns = self.codes.shape[1] * 2 // self.rows_joined
        return decode(self.codes, self.scales, self.dtype).view(rows, columns)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(working_dtype(x))
        outputs = self.codes.shape[0] * self.rows_joined
        output = _nf4_matmul(rows, self.codes, self.scales, self.dtype, outputs, True).view(*x.shape[:-1], outputs)
        return output if self.bias is None else output + self.bias.to(output.dtype)


@torch.library.custom_op("llmft::nf4_matmul", mutates_args=())
def _nf4_matmul(x: Tensor, codes: Tensor, scales: Tensor, dtype: torch.dtype, rows: int, transposes: bool) -> Tensor:
    """The matmul of `x` with the dequantised weight, which has `rows` rows, or with its transpose.

    As a custom operator it stays inside a compiled block's graph. Backward dequantises the weight again, so that the
    full-size weight is not kept in memory.
    """
    weight = decode(codes, scales, dtype).view(rows, -1).to(x.dtype)
    return x @ (weight.T if transposes else weight)


@_nf4_matmul.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, dtype: torch.dtype, rows: int, transposes: bool) -> Tensor:
    return x.new_empty(x.shape[0], rows if transposes else 2 * codes.numel() // rows)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ctx.dtype, ctx.rows, ctx.transposes = inputs
    ctx.save_for_backward(codes, scales)


def _input_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales = ctx.saved_tensors
    return _nf4_matmul(grad, codes, scales, ctx.dtype, ctx.rows, not ctx.transposes), None, None, None, None, None


_nf4_matmul.register_autograd(_input_gradient, setup_context=_save_weight)


def quantize_layers(meta: MetaModel, spares_layers: bool, towers: Collection[str]) -> None:
    """Replaces the meta model's frozen linear layers, except the head, the towers and what an upload spares."""
    require_bitsandbytes("model.quantization")
    spared = spared_weights(meta.weights) if spares_layers else set()
    head = set(output_layer(meta.transformer).modules())
    for name, layer in list(meta.model.named_modules()):
        origin = meta.origins.get(f"{name}.weight")
        if (
            type(layer) not in (nn.Linear, Conv1D)
            or not origin
            or layer.weight is None
            or len(origin) > 1
            or layer in head
            or is_within(name, towers)
            or origin[0] in spared
        ):
            continue
        weight: Any = layer.weight
        if not weight.requires_grad and weight.numel() % BLOCK == 0:
            meta.model.set_submodule(name, Nf4Linear(layer, origin))


def spared_weights(weights: BaseWeights | None) -> set[str]:
    """The weights that a 4-bit upload keeps in 16 bits, by their names in the plain model."""
    if weights is None or not isinstance(files := weights.files, DecodedFiles):
        return set()
    return {name for name, parts in weights.parts.items() if all(files.is_spared(part.stored) for part in parts)}


@dataclass(frozen=True)
class Nf4Experts:
    """One quantised parameter of an experts module. The module keeps these in its `nf4` dict, by parameter name."""

    module: nn.Module
    name: str
    origin: tuple[str, ...]
    dtype: torch.dtype

    @property
    def stored(self) -> tuple[Tensor, Tensor]:
        """The codes and the scales. Do not keep them: FSDP gathers them anew for each pass."""
        return getattr(self.module, f"{self.name}_codes"), getattr(self.module, f"{self.name}_scales")

    def decoded(self) -> Tensor:
        codes, scales = self.stored
        at_once = max(_DECODED_AT_ONCE // (2 * codes.shape[1:].numel()), 1)
        chunks = zip(codes.split(at_once), scales.split(at_once), strict=True)
        rows = [
            decode(chunk_codes.flatten(0, 1), chunk_scales.flatten(0, 1), self.dtype)
            for chunk_codes, chunk_scales in chunks
        ]
        return (rows[0] if len(rows) == 1 else torch.cat(rows)).unflatten(0, codes.shape[:2])


def quantize_experts(meta: MetaModel) -> list[str]:
    """Replaces every frozen parameter of the meta model's fused experts. Returns notices for the user."""
    parameters = dict(meta.model.named_parameters())
    unquantized = []
    for name in fused_experts(meta.model):
        weight = parameters[name]
        owner, _, attribute = name.rpartition(".")
        if weight.requires_grad:
            continue
        if not _can_be_quantized(weight):
            unquantized.append(attribute)
            continue
        module: Any = meta.model.get_submodule(owner)
        delattr(module, attribute)
        # The scales are fp32 bits held in an integer dtype, so that mixed precision does not cast them.
        for part, weights_per_element, dtype in (("codes", 2, torch.uint8), ("scales", BLOCK, torch.int32)):
            empty = torch.empty(*weight.shape[:2], weight.shape[2] // weights_per_element, dtype=dtype, device="meta")
            module.register_parameter(f"{attribute}_{part}", nn.Parameter(empty, requires_grad=False))
        vars(module).setdefault("nf4", {})[attribute] = Nf4Experts(module, attribute, meta.origins[name], weight.dtype)

    for parent in meta.model.modules():
        if isinstance(parent, ParamWrapper):  # PEFT nests these, and only the outermost one gets a new forward
            continue
        for outermost in parent.children():
            experts = outermost.get_base_layer() if isinstance(outermost, ParamWrapper) else outermost
            if "nf4" in vars(experts):
                outermost.forward = partial(_with_decoded_weights, experts, outermost.forward)
    if unquantized:
        names = " and ".join(dict.fromkeys(unquantized))
        return [f"model.quantization: the experts' {names} keep their full size, since {BLOCK} does not divide a row"]
    return []


def _can_be_quantized(weight: Tensor) -> bool:
    return weight.ndim == 3 and weight.shape[2] % BLOCK == 0


@torch.compiler.disable
def _with_decoded_weights(experts: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Decodes the weights for the length of one call, for experts that run their own forward, as Llama 4's do.

    The call is recomputed in backward, because autograd would otherwise keep the decoded weights.
    """

    def run(*args: Any) -> Any:
        for name, weight in experts.nf4.items():
            experts.register_buffer(name, weight.decoded())
        try:
            return forward(*args, **kwargs)
        finally:
            for name in experts.nf4:
                delattr(experts, name)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
