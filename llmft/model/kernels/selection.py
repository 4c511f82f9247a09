"""Which kernels a run may try, and which of them have passed their check."""

import importlib.util
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from importlib.machinery import PathFinder

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.distributed.device import AMPERE, HOPPER, is_out_of_memory, nvidia_generation
from llmft.errors import first_line
from llmft.io import console
from llmft.model.kernels import fp32_product, onednn


class Kernel(StrEnum):
    RMS_NORM = "fused RMSNorm"
    GATED_ACTIVATION = "fused gated activation"
    ROPE = "fused RoPE"
    SOFTMAX = "fused softmax of the head"
    FLASH_4 = "FlashAttention 4"
    FLASH_3 = "FlashAttention 3"
    FLASH = "variable-length flash attention"
    EFFICIENT = "memory-efficient attention"
    CUDNN = "cuDNN attention"
    CPU_ATTENTION = "CPU attention over shared prefixes"
    FLEX = "FlexAttention"
    SLOT_FLASH = "flash attention for sampling"
    GRAPH = "CUDA graph for sampling"
    FP32_PRODUCT = "16-bit matmul into fp32"
    GROUPED_MATMUL = "grouped matmul"
    MIXER = "hybrid layers' kernel"
    PACKED_MIXER = "hybrid layers' packed kernel"
    ONEDNN = "oneDNN matmul"


FUSED = frozenset({Kernel.RMS_NORM, Kernel.GATED_ACTIVATION, Kernel.ROPE, Kernel.SOFTMAX})
"""These kernels need `torch.compile`, and with it a C++ compiler on a CPU or Triton on a GPU."""
MIXERS = frozenset({Kernel.MIXER, Kernel.PACKED_MIXER})
"""These kernels are checked on a model's own layers."""
MIXER_PACKAGES = ("fla", "causal_conv1d", "mamba_ssm")
_ON_ANY_GPU = frozenset({Kernel.FLASH, Kernel.FLEX, Kernel.GROUPED_MATMUL, Kernel.FP32_PRODUCT})
_FEW_ROWS = 64  # up to this many rows, as in sampling, MKL is a quarter faster with the weight on the left


@dataclass
class Kernels:
    """The kernels of one run. `Kernels()` enables none of them, which gives the portable path."""

    enabled: set[Kernel] = field(default_factory=set)
    is_traced: bool = False
    """Whether the tensors are fake, as in `llmft plan`. Nothing is checked then, and every enabled kernel passes."""
    problems: dict[tuple[Kernel, Hashable], str | None] = field(default_factory=dict)
    """The outcome of each check, by the kernel and the dtypes and widths that it was tried with. None is a pass."""
    stacks_adapters: bool = False
    """Whether a job's adapters share their matmuls. That trades arithmetic for fewer kernels, which suits a GPU."""

    @classmethod
    def for_device(cls, device: torch.device, fuses: bool = True) -> "Kernels":
        enabled = set(FUSED) if fuses else set()
        if device.type != "cuda":
            return cls(enabled | {Kernel.CPU_ATTENTION} | ({Kernel.ONEDNN} if onednn.is_faster_here() else set()))
        enabled |= _ON_ANY_GPU | {Kernel.EFFICIENT, Kernel.SLOT_FLASH, Kernel.GRAPH} | _installed_flash_versions()
        if any(map(importlib.util.find_spec, MIXER_PACKAGES)):
            enabled |= MIXERS
        generation = nvidia_generation(device)
        if generation and generation >= HOPPER:
            enabled.add(Kernel.CUDNN)
        elif generation and generation < AMPERE:
            enabled -= {Kernel.FLASH, Kernel.SLOT_FLASH}
        return cls(enabled, stacks_adapters=True)

    @classmethod
    def for_tracing(cls, is_gpu: bool, fuses: bool) -> "Kernels":
        enabled = set(_ON_ANY_GPU) if is_gpu else {Kernel.CPU_ATTENTION}
        return cls(enabled | FUSED if fuses else enabled, is_traced=True, stacks_adapters=is_gpu)

    @contextmanager
    def without(self, unwanted: frozenset[Kernel]) -> Iterator[None]:
        suspended = self.enabled & unwanted
        self.enabled -= suspended
        try:
            yield
        finally:
            self.enabled |= suspended

    def allows(self, kernel: Kernel, case: Hashable, check: Callable[[], None]) -> bool:
        """Whether to use the kernel. `check` runs once for each `case`, and the kernel passes if it raises nothing."""
        if kernel not in self.enabled or self.is_traced:
            return kernel in self.enabled
        if (kernel, case) not in self.problems:
            problem = _problem_of(check)
            if problem and not self.problem_with(kernel):
                console.notice(f"{kernel} is not used ({problem}); the work is slower, and its result the same")
            self.problems[kernel, case] = problem
        return self.problems[kernel, case] is None

    def problem_with(self, kernel: Kernel) -> str | None:
        return next((problem for (tried, _), problem in self.problems.items() if tried == kernel and problem), None)

    # The following matmuls take matrices, and work outside autograd.

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`inputs @ weight.T + bias`."""
        if self._uses_onednn(inputs, weight):
            return onednn.linear(inputs, weight, bias)
        if bias is None and _has_few_rows(inputs, weight):
            return (weight @ inputs.T).T.contiguous()
        return F.linear(inputs, weight, bias)

    def linear_into(self, output: Tensor, inputs: Tensor, weight: Tensor, scale: float) -> None:
        """Overwrites `output`, which may be some columns of a wider matrix, with `scale * inputs @ weight.T`."""
        if self._uses_onednn(inputs, weight):
            torch.mul(onednn.linear(inputs, weight), scale, out=output)
        else:
            output.addmm_(inputs, weight.T, beta=0, alpha=scale)

    def add_linear(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        if self._uses_onednn(inputs, weight):
            total.add_(onednn.linear(inputs, weight))
        else:
            total.addmm_(inputs, weight.T)

    def sum_of_linears(
        self, inputs: Tensor, weight: Tensor, low_rank: Tensor, up: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """`inputs @ weight.T + low_rank @ up.T + bias`, with no second tensor of the output's size."""
        if self._uses_onednn(inputs, weight):  # oneDNN's fused addition takes a quarter longer than the matmul alone
            return onednn.linear(inputs, weight, bias).addmm_(low_rank, up.T)
        if _has_few_rows(inputs, weight):
            output = (up @ low_rank.T).addmm_(weight, inputs.T).T.contiguous()
            return output if bias is None else output.add_(bias)
        # The large matmul hides the time of reading the small one's result.
        return F.linear(low_rank, up, bias).addmm_(inputs, weight.T)

    def weight_gradient(self, grad: Tensor, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        """`grad.T @ inputs`, as a contiguous matrix of this dtype."""
        is_widened = dtype == torch.float32 != grad.dtype
        if is_widened and self.allows(Kernel.FP32_PRODUCT, grad.dtype, lambda: fp32_product.check(grad)):
            return fp32_product.product(grad.T, inputs)
        if grad.is_cpu and grad.shape[1] > inputs.shape[1]:  # a CPU is faster with the thin matrix on the left
            return self.linear(inputs.T, grad.T).T.contiguous().to(dtype)
        return self.linear(grad.T, inputs.T).to(dtype)

    def prefers_merged_weight(self, inputs: Tensor, weight: Tensor) -> bool:
        """Whether an adapter is added faster as `weight + up @ down`, which is smaller than the output of many rows.

        This holds only for oneDNN. It cannot hide the addition as other matmuls do, and it runs in fp32, where the
        merged weight loses nothing.
        """
        return self._uses_onednn(inputs, weight) and len(inputs) > inputs.shape[1]

    def _uses_onednn(self, inputs: Tensor, weight: Tensor) -> bool:
        is_wanted = Kernel.ONEDNN in self.enabled and onednn.suits(inputs, weight)
        return is_wanted and self.allows(Kernel.ONEDNN, (), onednn.check)


def _has_few_rows(inputs: Tensor, weight: Tensor) -> bool:
    return inputs.is_cpu and inputs.shape[0] <= _FEW_ROWS and weight.is_contiguous()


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
        return f"{first_line(error):.200}"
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
