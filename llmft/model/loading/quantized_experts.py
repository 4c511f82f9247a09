"""A mixture's fused experts in 4 bits.

The parameter `down_proj` of (experts, rows, columns) becomes `down_proj_codes` and `down_proj_scales`, which keep its
first two dimensions, so that every layout splits them as it would the parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmft.model.loading.meta_model import MetaModel
from llmft.model.loading.quantizing import BLOCK, decode
from llmft.model.loading.structure import fused_experts

_DECODED_AT_ONCE = 1 << 30  # elements; bitsandbytes' kernels count them in 32 bits


@dataclass(frozen=True)
class Nf4Experts:
    """Stands for one parameter of an experts module, which has these by name in its `nf4`."""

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
        parts = zip(codes.split(at_once), scales.split(at_once), strict=True)
        rows = [decode(own.flatten(0, 1), own_scales.flatten(0, 1), self.dtype) for own, own_scales in parts]
        return (rows[0] if len(rows) == 1 else torch.cat(rows)).unflatten(0, codes.shape[:2])


def quantize_experts(meta: MetaModel) -> list[str]:
    """Replaces every frozen parameter of fused experts, on meta. Returns notices."""
    parameters, left = dict(meta.model.named_parameters()), []
    for name in fused_experts(meta.model):
        weight, (owner, _, own_name) = parameters[name], name.rpartition(".")
        if weight.requires_grad:
            continue
        if not _can_be_quantized(weight):
            left.append(own_name)
            continue
        module: Any = meta.model.get_submodule(owner)
        delattr(module, own_name)
        # The scales are fp32 bits held in an integer dtype, so that mixed precision does not cast them.
        for part, weights_each, dtype in (("codes", 2, torch.uint8), ("scales", BLOCK, torch.int32)):
            empty = torch.empty(*weight.shape[:2], weight.shape[2] // weights_each, dtype=dtype, device="meta")
            module.register_parameter(f"{own_name}_{part}", nn.Parameter(empty, requires_grad=False))
        vars(module).setdefault("nf4", {})[own_name] = Nf4Experts(module, own_name, meta.origins[name], weight.dtype)

    for parent in meta.model.modules():
        for outermost in () if isinstance(parent, ParamWrapper) else parent.children():
            experts = outermost.get_base_layer() if isinstance(outermost, ParamWrapper) else outermost
            if "nf4" in vars(experts):
                outermost.forward = partial(_with_decoded_weights, experts, outermost.forward)
    if left:
        names = " and ".join(dict.fromkeys(left))
        return [f"model.quantization: the experts' {names} keep their full size, since {BLOCK} does not divide a row"]
    return []


def _can_be_quantized(weight: Tensor) -> bool:
    return weight.ndim == 3 and weight.shape[2] % BLOCK == 0


@torch.compiler.disable
def _with_decoded_weights(experts: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For experts that run their own forward, as Llama 4's do. It is recomputed, or backward would keep the weights."""

    def run(*args: Any) -> Any:
        for name, weight in experts.nf4.items():
            experts.register_buffer(name, weight.decoded())
        try:
            return forward(*args, **kwargs)
        finally:
            for name in experts.nf4:
                delattr(experts, name)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
