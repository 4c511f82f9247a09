"""What can be done to each decoder block under any layout: recompute it in backward, or compile it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from llmft.parallel.wrapping import hidden_input, wrap_forward


class Recomputation:
    """Recomputes the first `count` blocks, a number that may change between passes.

    The last ones are the cheapest to keep: backward has freed their activations before it recomputes any other's.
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
    # `checkpoint` restores the random state of its tensor arguments' devices. With none, a GPU's dropout would differ.
    others = {name: value for name, value in kwargs.items() if name != "hidden_states"}
    return checkpoint(lambda x: forward(hidden_states=x, **others), hidden_input(args, kwargs), use_reentrant=False)


def compile_block(block: nn.Module) -> None:
    """With dynamic shapes, all blocks and all lengths share the same few graphs."""
    block.forward = torch.compile(block.forward, dynamic=True)
