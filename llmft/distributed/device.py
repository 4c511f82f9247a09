"""Everything that differs between a CPU and a GPU, apart from the kernels in `model/kernels/`."""

import ctypes
import gc
import math
import os
import platform
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from llmft.errors import LayoutError
from llmft.io import console

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
AMPERE, HOPPER = 8, 9  # the major parts of their compute capabilities
USABLE_SHARE = 0.85  # of a GPU; the rest is for fragmentation, the CUDA context and NCCL
_AVAILABLE_SHARE = 0.95  # of the GPU memory that other programs have left
_SPARE_CPU_BYTES = 3 << 30

# The parameters of glibc's `mallopt`, as malloc.h numbers them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

# The rates are from NVIDIA's data sheets, for dense 16-bit matmuls that accumulate in fp32. The first pattern that
# matches is used, so a longer name must come before its prefix.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H[12]00": 989,
    "A100": 312,
    "L40S": 362,
    "A40": 150,
    "RTX 4090$": 165,
    "A10": 125,
    "L4": 121,
    "V100-SXM2": 125,
    "V100-PCIE": 112,
    "RTX 3090$": 71,
    "T4": 65,
}


def visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def hide_gpus() -> None:
    """Hides the GPUs from the processes that this process starts."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def claim_device(local_rank: int) -> torch.device:
    """Selects this rank's GPU and configures CUDA for it. Returns the CPU if there is no GPU."""
    if not visible_gpus():
        if torch.backends.mps.is_available():
            console.notice("llmft cannot use a Mac's GPU, so it runs on the CPU")
        return torch.device("cpu")
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > visible_gpus():
        raise LayoutError(f"there are more ranks on this node than its {visible_gpus()} GPUs. Start fewer.")
    # Rows differ in length from step to step. Without this, the memory that one length frees would fit no other length.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    # By default, cuBLAS adds the parts of a long sum, such as an adapter's gradient over all tokens, in 16 bits.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    # cuDNN's attention builds a plan for each new shape, and every padded batch and every decoded token has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device = torch.device("cuda", local_rank)
    make_current(device)
    return device


def make_current(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def backend_for(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def has_bf16(device: torch.device) -> bool:
    """Whether this is a GPU with bf16 in hardware, which the T4 and the V100 lack."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def nvidia_generation(device: torch.device) -> int | None:
    """The major part of an NVIDIA GPU's compute capability. It is None for any other device."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and torch.version.cuda else None


def multiplies_bf16_faster() -> bool:
    """Whether this CPU has instructions for bf16 matmuls, as Xeons have since Sapphire Rapids and EPYCs since Zen 4."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


def compute_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    if precision is None:
        return torch.bfloat16 if has_bf16(device) else torch.float32
    dtype = DTYPES[precision.removeprefix("amp_")]
    if dtype == torch.bfloat16 and device.type == "cuda" and not has_bf16(device):
        raise LayoutError("precision: this GPU has no bf16. Set it to fp16.")
    return dtype


def advise_fp16(precision: str | None, device: torch.device, setting: str) -> None:
    """Suggests fp16. It is never chosen automatically, since it overflows in some models and changes all results."""
    if precision is None and device.type == "cuda" and not has_bf16(device):
        console.notice(f"this GPU has no bf16, so it computes in fp32; {setting} is faster and takes half the memory")


def working_dtype(inputs: torch.Tensor) -> torch.dtype:
    """The dtype in which a matmul with these inputs would run."""
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed, cache_enabled=False)


@contextmanager
def exact_fp32() -> Iterator[None]:
    """Turns TF32 off, to compare with a CPU. Some containers enable it for matmuls, and cuDNN does by default."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.backends.cudnn.flags(enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def seed(device: torch.device, value: int) -> None:
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """The device's peak FLOPs per second, or None if that is not known."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    name = torch.cuda.get_device_name(device)
    for pattern, tflops in _PEAK_TFLOPS.items():
        if re.search(rf"\b{pattern}\b", name):
            return tflops * 1e12
    return None


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def can_pin(device: torch.device) -> bool:
    return device.type == "cuda"


def sent_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor from the host, without waiting for the work that the device has queued."""
    return tensor.pin_memory().to(device, non_blocking=True) if can_pin(device) else tensor


def return_freed_memory(device: torch.device) -> None:
    """Makes glibc allocate large blocks with mmap, so that they return to the system when they are freed.

    FSDP's gather buffers would otherwise fragment the heap to twice its size. Call this before any model is built,
    because a heap that has grown is reused, whatever the threshold.
    """
    if glibc := _allocator_of(device):
        glibc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


@contextmanager
def reusing_freed_memory(device: torch.device) -> Iterator[None]:
    """Makes glibc keep freed memory for reuse, as CUDA's allocator does.

    It would otherwise return a step's activations to the system, and fault their pages in again for the next step.
    """
    if glibc := _allocator_of(device):
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        if glibc:  # these are the values at which glibc's automatic tuning ends
            glibc.mallopt(_M_MMAP_MAX, 65536)
            glibc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            glibc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
            glibc.malloc_trim(0)


def _allocator_of(device: torch.device) -> ctypes.CDLL | None:
    """Returns glibc if it allocates this device's tensors and the user has not tuned it."""
    is_tuned = any(name.startswith("MALLOC_MMAP_") or name == "MALLOC_TRIM_THRESHOLD_" for name in os.environ)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc" and not is_tuned:
        return ctypes.CDLL(None)
    return None


def dedicated_memory(device: torch.device) -> int | None:
    """The bytes that a rank can count on, or None on a CPU, whose memory is shared with everything else."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def available_memory(device: torch.device) -> float:
    """The GPU bytes that this process holds or could still take: the total, less other programs, CUDA and NCCL."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def usable_memory(device: torch.device, total: int) -> float:
    """The bytes that tensors may fill on a GPU with `total` bytes."""
    return min(USABLE_SHARE * total, _AVAILABLE_SHARE * available_memory(device))


def spare_memory(device: torch.device) -> int:
    """The bytes that are left for more tensors. On a CPU it is a constant, so that a resumed run rounds as before."""
    if device.type != "cuda":
        return _SPARE_CPU_BYTES
    total = torch.cuda.get_device_properties(device).total_memory
    return max(int(usable_memory(device, total)) - torch.cuda.memory_allocated(device), 0)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def restart_peak_memory(device: torch.device) -> int:
    """Starts a new measurement of a GPU's peak memory, and returns the bytes that are in use."""
    torch.cuda.reset_peak_memory_stats(device)
    return torch.cuda.memory_allocated(device)


def release_memory() -> None:
    """Frees a model that has been dropped. Its hooks form reference cycles, so this takes a garbage collection."""
    gc.collect()
    torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Also follows the error's causes, because torch's pipeline stages wrap it in another error."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
