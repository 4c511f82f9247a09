"""What the kernels share: a way to compile one, and a way to check one.

`fused` turns a small function of tensors into one kernel, with `torch.compile`. `require_match` compares a kernel's
outputs and gradients with those of the portable path, on random inputs.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

CHECKED_ROWS = 128  # enough for the compiler to choose its loops as it would for a real microbatch


def fused(
    function: Callable[..., Any], overwrites: tuple[str, ...] = (), **inductor_options: Any
) -> Callable[..., Any]:
    """Compiles the function into a torch operator, without autograd. The first dimension of its tensors counts tokens.

    As an operator it also runs on fake tensors, so a trace sees it as the single kernel that it is.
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


class Mismatch(Exception):
    """A kernel's results differ from the portable path's."""


def random_like(model: Tensor, *shape: int, seed: int = 0) -> Tensor:
    """Random values with the device and dtype of the tensor `model`. The run's random state is left alone."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(model.device, model.dtype)


def require_match(
    fast: Callable[..., Tensor], portable: Callable[..., Tensor], inputs: Sequence[Tensor], has_backward: bool = True
) -> None:
    """Raises `Mismatch` unless both functions agree. `fast` gets the inputs as they are, and `portable` in fp32."""
    tolerance = 1e-4 if all(x.dtype == torch.float32 for x in inputs) else 2e-2  # bf16 rounds by 4e-3 each time
    fast_results = _results(fast, [x.detach() for x in inputs], has_backward)
    portable_results = _results(portable, [x.detach().float() for x in inputs], has_backward)
    for index, (actual, expected) in enumerate(zip(fast_results, portable_results, strict=True)):
        error = ((actual.float() - expected).norm() / expected.norm()).item()
        if not error <= tolerance:
            raise Mismatch(f"its {'gradient' if index else 'output'} is {error:.1%} off the portable path's")


def _results(function: Callable[..., Tensor], inputs: list[Tensor], has_backward: bool) -> list[Tensor]:
    output = function(*(x.requires_grad_(has_backward) for x in inputs))
    if not has_backward:
        return [output]
    return [output, *torch.autograd.grad(output, inputs, random_like(output, *output.shape, seed=99))]
