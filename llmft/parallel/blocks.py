"""Wraps the forward of a module, to recompute it in backward, compile it, or transform its hidden states.

The wrappers replace the instance's `forward` and add no module, so parameter names and module types stay as they are.
They work under any layout.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """Makes the module call `around(forward, *args, **kwargs)`. A later wrapper goes outside an earlier one."""
    module.forward = partial(around, module.forward)


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


def map_hidden(
    module: nn.Module, before: Callable[[Tensor], Tensor] | None, after: Callable[[Tensor], Tensor] | None
) -> None:
    """Applies `before` to a module's input hidden states, and `after` to its output hidden states.

    The input may be positional or a keyword, and the output a tensor or the first item of a tuple.
    """

    def around(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if before and args:
            args = (before(args[0]), *args[1:])
        elif before:
            kwargs["hidden_states"] = before(kwargs["hidden_states"])
        output = forward(*args, **kwargs)
        if after is None:
            return output
        return (after(output[0]), *output[1:]) if isinstance(output, tuple) else after(output)

    wrap_forward(module, around)


class Recomputation:
    """Activation checkpointing for the first `count` blocks. The count may change between passes.

    The last blocks are the cheapest to keep, since backward frees their activations before it recomputes any others.
    """

    def __init__(self, blocks: Sequence[nn.Module], count: int) -> None:
        self.count = count
        for index, block in enumerate(blocks):
            wrap_forward(block, partial(self._run, index))

    def _run(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _recomputed(forward, *args, **kwargs) if index < self.count else forward(*args, **kwargs)


def recompute_in_backward(module: nn.Module) -> None:
    wrap_forward(module, _recomputed)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if args:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
    # `checkpoint` restores the random state only on the devices of its tensor arguments. The hidden states must be one
    # of those, or dropout on a GPU would differ in the recomputation.
    others = {name: value for name, value in kwargs.items() if name != "hidden_states"}
    return checkpoint(lambda x: forward(hidden_states=x, **others), hidden_input(args, kwargs), use_reentrant=False)


def compile_block(block: nn.Module) -> None:
    """Compiles with dynamic shapes, so that all blocks and all lengths share the same few graphs."""
    block.forward = torch.compile(block.forward, dynamic=True)
