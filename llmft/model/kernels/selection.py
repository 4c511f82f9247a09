"""Which kernels a run may try, and which of them have passed their check."""

import importlib.util
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import StrEnum
from importlib.machinery import PathFinder

import torch
from torch import Tensor

from llmft.distributed.device import is_out_of_memory
from llmft.io import console
from llmft.model.kernels import onednn


class Kernel(StrEnum):
    RMS_NORM = "fused RMSNorm"
    GATED_ACTIVATION = "fused gated activation"
    ROPE = "fused RoPE"
    SOFTMAX = "fused softmax of the head"
    FLASH_4 = "FlashAttention 4"
    FLASH_3 = "FlashAttention 3"
    FLASH = "variable-length flash attention"
    FLEX = "FlexAttention"
    GROUPED_MATMUL = "grouped matmul"
    MIXER = "hybrid layers' kernel"
    PACKED_MIXER = "hybrid layers' packed kernel"
    ONEDNN = "oneDNN matmul"


FUSED = frozenset({Kernel.RMS_NORM, Kernel.GATED_ACTIVATION, Kernel.ROPE, Kernel.SOFTMAX})
"""These kernels need `torch.compile`, and with it a C++ compiler on a CPU or Triton on a GPU."""
MIXERS = frozenset({Kernel.MIXER, Kernel.PACKED_MIXER})
"""These kernels are checked on a model's own layers."""
MIXER_PACKAGES = ("fla", "causal_conv1d", "mamba_ssm")
_ON_ANY_GPU = frozenset({Kernel.FLASH, Kernel.FLEX, Kernel.GROUPED_MATMUL})
_FEW_ROWS = 64  # up to this many rows, as in sampling, MKL is a quarter faster with the weight on the left


@dataclass
class Kernels:
    """The kernels of one run. `Kernels()` enables none of them, which gives the portable path."""

    enabled: set[Kernel] = field(default_factory=set)
    is_traced: bool = False
    """Whether the tensors are fake, as in `llmft plan`. Nothing is checked then, and every enabled kernel passes."""
    problems: dict[tuple[Kernel, Hashable], str | None] = field(default_factory=dict)
    """The outcome of each check, by the kernel and the dtypes and widths that it was tried with. None is a pass."""

    @classmethod
    def for_device(cls, device: torch.device, fuses: bool = True) -> "Kernels":
        enabled = set(FUSED) if fuses else set()
        if device.type == "cuda":
            enabled |= _ON_ANY_GPU | _installed_flash_versions()
            if any(map(importlib.util.find_spec, MIXER_PACKAGES)):
                enabled |= MIXERS
        elif onednn.is_faster_here():
            enabled.add(Kernel.ONEDNN)
        return cls(enabled)

    @classmethod
    def for_tracing(cls, is_gpu: bool, fuses: bool = True) -> "Kernels":
        enabled = set(_ON_ANY_GPU) if is_gpu else set()
        return cls(enabled | FUSED if fuses else enabled, is_traced=True)

    def allows(self, kernel: Kernel, case: Hashable, check: Callable[[], None]) -> bool:
        """Whether to use the kernel. `check` runs once for each `case`, and the kernel passes if it raises nothing."""
        if kernel not in self.enabled or self.is_traced:
            return kernel in self.enabled
        if (kernel, case) not in self.problems:
            problem = _problem_of(check)
            if problem and not self.problem_with(kernel):
                console.notice(f"{kernel} is not used ({problem}); training is slower, and its result the same")
            self.problems[kernel, case] = problem
        return self.problems[kernel, case] is None

    def problem_with(self, kernel: Kernel) -> str | None:
        return next((problem for (tried, _), problem in self.problems.items() if tried == kernel and problem), None)

    def linear(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """`inputs @ weight.T` for matrices, outside autograd."""
        return onednn.linear(inputs, weight) if self._uses_onednn(inputs, weight) else inputs @ weight.T

    def sum_of_linears(self, inputs: Tensor, weight: Tensor, low_rank: Tensor, up: Tensor) -> Tensor:
        """`inputs @ weight.T + low_rank @ up.T`, with no second tensor of the output's size."""
        if self._uses_onednn(inputs, weight):  # oneDNN's fused addition takes a quarter longer than the matmul alone
            return onednn.linear(inputs, weight).addmm_(low_rank, up.T)
        if inputs.is_cpu and len(inputs) <= _FEW_ROWS and weight.is_contiguous():
            return (up @ low_rank.T).addmm_(weight, inputs.T).T.contiguous()
        return (low_rank @ up.T).addmm_(inputs, weight.T)  # the large matmul hides the time of reading the small one

    def prefers_merged_weight(self, inputs: Tensor, weight: Tensor) -> bool:
        """Whether an adapter is added faster as `weight + up @ down`, which is smaller than the output of many rows.

        This holds only for oneDNN. It cannot hide the addition as other matmuls do, and it runs in fp32, where the
        merged weight loses nothing.
        """
        return len(inputs) > inputs.shape[1] and self._uses_onednn(inputs, weight)

    def _uses_onednn(self, inputs: Tensor, weight: Tensor) -> bool:
        return onednn.suits(inputs, weight) and self.allows(Kernel.ONEDNN, (), onednn.check)


def _problem_of(check: Callable[[], None]) -> str | None:
    """Runs a check, and returns the first line of its error, or None if it passes."""
    # A check runs in the middle of a pass, so shield it from that pass's autocast, recomputation and offloading.
    try:
        with (
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
        ):
            check()
    except Exception as error:
        if is_out_of_memory(error):  # this says nothing about the kernel, and the slower path needs even more memory
            raise
        first_line = next(iter(str(error).strip().splitlines()), type(error).__name__)
        return f"{first_line:.200}"
    return None


def _installed_flash_versions() -> set[Kernel]:
    installed = set()
    if importlib.util.find_spec("flash_attn_interface"):
        installed.add(Kernel.FLASH_3)
    # Looking `flash_attn.cute` up by name would import FlashAttention 2, which shares the package and may be broken.
    package = importlib.util.find_spec("flash_attn")
    if package and PathFinder.find_spec("cute", package.submodule_search_locations or []):
        installed.add(Kernel.FLASH_4)
    return installed
