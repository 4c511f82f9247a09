"""What can be done to each decoder block under any layout: recompute it, offload its activations, compile it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmft.device import can_pin
from llmft.parallel.wrapping import wrap_forward


def recompute_in_backward(block: nn.Module) -> None:
    def around(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

    wrap_forward(block, around)


def offload_activations(block: nn.Module) -> None:
    """Unlike torch's `save_on_cpu`, this leaves the weights that backward needs where they are."""

    def to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
        if isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            return tensor, tensor.device
        copy = torch.empty_like(tensor, device="cpu", pin_memory=can_pin(tensor.device))
        return copy.copy_(tensor, non_blocking=True), tensor.device

    def around(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(to_host, lambda kept: kept[0].to(kept[1], non_blocking=True)):
            return forward(*args, **kwargs)

    wrap_forward(block, around)


def compile_block(block: nn.Module) -> None:
    """With dynamic shapes, all blocks and all lengths share the same few graphs."""
    block.forward = torch.compile(block.forward, dynamic=True)
