"""Workarounds for the differences between the versions of torch that llmft supports, which are 2.11 and newer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from llmft.errors import LayoutError

_FSDP_KNOWS_INTEGERS = torch.__version__ >= "2.13"  # torch's version string compares as a version, not as text


def reduce_unused_parameters(unit: nn.Module, holders: list[nn.Module]) -> None:
    """Makes an FSDP unit reduce all of its trainable parameters, including those that this rank's tokens did not reach.

    Ranks that reduced different parameters would mix up their gradients, or hang. `holders` are the modules that
    directly hold the unit's parameters.
    """
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)  # type: ignore[operator]
    else:
        start_gradients_at_zero(unit, holders)


def start_gradients_at_zero(unit: nn.Module, holders: list[nn.Module]) -> None:
    """torch 2.11 reduces only parameters that have a gradient, so each gets zeros as the unit's backward begins."""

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


@contextmanager
def sharding_integers(unit: nn.Module, casts: bool) -> Iterator[None]:
    """Lets `fully_shard` take the integer parameters of a 4-bit base, which are still on meta.

    torch 2.11 can gather integers but can only set up floats, so the parameters are floats inside this context. `casts`
    says that the unit casts what it gathers. That would cast the integers too, so it is refused.
    """
    dtypes = {}
    for name, parameter in unit.named_parameters():
        is_sharded = isinstance(parameter, DTensor)
        if not (is_sharded or _FSDP_KNOWS_INTEGERS or parameter.is_floating_point()):
            dtypes[name] = parameter.dtype
    if dtypes and casts:
        raise LayoutError(
            f"model.quantization: torch {torch.__version__} would round the 4-bit layers that share an FSDP unit with "
            "trained weights, such as their biases. Install torch 2.13 or newer, or leave out fsdp_config for DDP."
        )
    for name in dtypes:
        _change_dtype(unit.get_parameter(name), torch.float32)
    yield
    for name, dtype in dtypes.items():
        _change_dtype(unit.get_parameter(name), dtype)


def _change_dtype(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    torch.utils.swap_tensors(parameter, nn.Parameter(parameter.to(dtype), requires_grad=False))
