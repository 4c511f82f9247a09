"""Turns a small function of tensors into one kernel, with `torch.compile`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


def fused(
    function: Callable[..., Any], overwrites: tuple[str, ...] = (), **inductor_options: Any
) -> Callable[..., Any]:
    """The function as a torch operator, without autograd. The first dimension of its tensors counts tokens.

    As an operator it also runs on tensors without data, where it shows as the one kernel that it is.
    """

    @cache
    def compiled() -> Callable[..., Any]:
        return torch.compile(function, dynamic=False, options=inductor_options)

    def run(*args: Any) -> Any:
        args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
        for arg in args:
            if isinstance(arg, Tensor):  # one kernel serves all lengths, while fixed widths let it use wide loads
                torch._dynamo.maybe_mark_dynamic(arg, 0)
        # Any change in autocast's settings, even its cache's, would compile the kernel again.
        with torch.no_grad(), torch.autocast(args[0].device.type, torch.bfloat16, enabled=False, cache_enabled=False):
            return compiled()(*args)

    schema = torch.library.infer_schema(function, mutates_args=overwrites)
    name = f"llmft::{function.__name__.lstrip('_')}"
    operator = torch.library.custom_op(name, run, mutates_args=overwrites, schema=schema)
    operator.register_fake(function)
    return operator
