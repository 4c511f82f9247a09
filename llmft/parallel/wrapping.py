"""Puts code around one module's forward. No wrapper module is added, so names and types stay as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn


def wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """`around(forward, *args, **kwargs)` runs in place of the forward. A later call goes outside an earlier one."""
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
