"""Builds a mixer's forward with and without third-party kernels: flash-linear-attention, causal-conv1d and mamba-ssm.

transformers decorates a plain torch function for each kernel, and calls the kernel instead whenever it is installed.
Here the torch functions are the portable path, and the kernels run only once the whole layer has matched that path.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from llmft.distributed.device import autocast, working_dtype
from llmft.model.forward.rebinding import called_by, rebound
from llmft.model.kernels import Kernel, Kernels
from llmft.model.kernels.toolkit import Mismatch, random_like, require_match

_CHECKED_LENGTHS = [70, 5, 21]  # the first is longer than a kernel's chunk


class MixerForwards:
    def __init__(self, mixer: nn.Module, kernels: Kernels) -> None:
        self._mixer = mixer
        self._kernels = kernels
        portable = _without_kernels(type(mixer).forward, keeps_some=False)
        self._has_kernels = portable is not None
        self.portable = MethodType(portable, mixer) if portable else mixer.forward
        with_kernels = _without_kernels(type(mixer).forward, keeps_some=True)
        self.with_kernels = MethodType(with_kernels, mixer) if with_kernels else mixer.forward

    def for_rows(self, hidden: Tensor) -> Callable[..., Any]:
        """The forward for rows that each hold one sequence."""
        return self.with_kernels if self._allows(Kernel.MIXER, hidden, self._check_rows) else self.portable

    def accepts_boundaries(self, hidden: Tensor) -> bool:
        """Whether `with_kernels` keeps the sequences of one row apart, given their `sequence_boundaries`."""
        return self._allows(Kernel.PACKED_MIXER, hidden, self._check_boundaries)

    def _allows(self, kernel: Kernel, hidden: Tensor, check: Callable[[Tensor], None]) -> bool:
        dtype = working_dtype(hidden)

        def check_without_dropout() -> None:
            with _no_dropout(self._mixer), autocast(hidden.device, dtype):
                check(random_like(hidden, 1, sum(_CHECKED_LENGTHS), hidden.shape[-1]))

        case = (type(self._mixer).__name__, dtype, self._mixer.training)
        return self._has_kernels and self._kernels.allows(kernel, case, check_without_dropout)

    def _check_rows(self, x: Tensor) -> None:
        _require_same_layer(self.with_kernels, self.portable, x)

    def _check_boundaries(self, x: Tensor) -> None:
        packed = partial(self.with_kernels, **sequence_boundaries(_CHECKED_LENGTHS, x.device))

        def apart(x: Tensor) -> Tensor:
            return torch.cat([self.portable(part) for part in x.split(_CHECKED_LENGTHS, dim=1)], dim=1)

        _require_same_layer(packed, apart, x)
        # That comparison's tolerance could hide a faint leak. The same kernel rounds the same tokens in the same way,
        # so changing the first sequence must leave the others' outputs exactly equal.
        first_length = _CHECKED_LENGTHS[0]
        changed = torch.cat([x[:, :first_length].roll(1, dims=-1), x[:, first_length:]], dim=1)
        if not torch.equal(packed(x)[:, first_length:], packed(changed)[:, first_length:]):
            raise Mismatch("it lets one example's state reach the next")


def sequence_boundaries(lengths: list[int], device: torch.device) -> dict[str, Tensor]:
    """Describes where the sequences start, in both of the forms that transformers passes on to kernels."""
    ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    sequence_index = torch.tensor(
        [[index for index, length in enumerate(lengths) for _ in range(length)]], dtype=torch.int32
    )
    return {
        "cu_seq_lens_q": ends.to(device, non_blocking=True),
        "seq_idx": sequence_index.to(device, non_blocking=True),
    }


def _require_same_layer(fast: Callable[..., Tensor], portable: Callable[..., Tensor], x: Tensor) -> None:
    """Both sides get their input in the run's dtype, because the layer's weights have that dtype."""
    require_match(
        lambda hidden: fast(hidden.to(x.dtype)), lambda hidden: portable(hidden.to(x.dtype)), [x.to(working_dtype(x))]
    )


@contextmanager
def _no_dropout(module: nn.Module) -> Iterator[None]:
    """Puts the submodules in eval mode. The module itself keeps its mode, by which it chooses between kernels."""
    active = [part for part in module.modules() if part is not module and part.training]
    try:
        for part in active:
            part.training = False
        yield
    finally:
        for part in active:
            part.training = True


@cache
def _without_kernels(function: Callable[..., Any], keeps_some: bool) -> Callable[..., Any] | None:
    """Copies a function so that it and its helpers call the torch functions. Returns None if nothing would change.

    With `keeps_some`, only the kernels that take a projection's raw weight are dropped, since they bypass its adapter.
    """
    replacements: dict[str, Callable[..., Any]] = {}
    for name, called in called_by(function).items():
        if isinstance(called, nn.Module):  # the `kernels` package, if it is installed, makes a layer of each function
            called = inspect.getclosurevars(type(called).forward).nonlocals.get("func", called)
        unwrapped = inspect.unwrap(called)
        if (
            not inspect.isfunction(unwrapped)
            or unwrapped.__module__ != function.__module__
            or name == function.__name__
        ):
            continue
        if _dispatches_to_a_kernel(called):
            takes_weights = any("proj_weight" in argument for argument in inspect.signature(unwrapped).parameters)
            if takes_weights or not keeps_some:
                replacements[name] = unwrapped
        elif helper := _without_kernels(called, keeps_some):
            replacements[name] = helper
    return rebound(function, replacements) if replacements else None


def _dispatches_to_a_kernel(function: Any) -> bool:
    while hasattr(function, "__wrapped__"):
        if inspect.isfunction(function) and "torch_function" in function.__code__.co_freevars:
            return True
        function = function.__wrapped__
    return False
