"""All that differs between the versions of torch that llmft supports, 2.11 and newer."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.varlen import varlen_attn
from torch.utils._pytree import tree_leaves

GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
"""The arguments that let `varlen_attn` take fewer key heads than query heads. torch 2.11 takes them unasked."""


def reduce_unused_parameters(unit: nn.Module, holders: list[nn.Module]) -> None:
    """Make an FSDP unit reduce all of its trainable parameters, also those that this rank's tokens did not reach.

    Ranks that reduced different parameters would mix up their gradients, or hang. `holders` are the modules whose own
    parameters make up the unit.
    """
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)  # type: ignore[operator]
    else:
        start_gradients_at_zero(unit, holders)


def start_gradients_at_zero(unit: nn.Module, holders: list[nn.Module]) -> None:
    """torch 2.11 reduces the parameters that have a gradient, so give each one zeros as the unit's backward begins."""

    def after_forward(module: nn.Module, args: Any, output: Any) -> None:
        gathered = [p for holder in holders for p in holder.parameters(recurse=False) if p.requires_grad]

        def before_backward(gradient: Tensor) -> None:
            for parameter in gathered:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(before_backward)

    unit.register_forward_hook(after_forward, prepend=True)  # before FSDP's own hook puts the shards back
