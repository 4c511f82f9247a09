"""All that differs between a CPU and a GPU, apart from the kernels in `model/kernels/`."""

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
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4

# From NVIDIA's data sheets: dense 16-bit matmuls that add up in fp32. A longer name comes before its start.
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
    """For the processes that this one starts."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def claim_device(local_rank: int) -> torch.device:
    if not visible_gpus():
        return torch.device("cpu")
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > visible_gpus():
        raise LayoutError(f"there are more ranks on this node than its {visible_gpus()} GPUs. Start fewer.")
    # Rows differ in length from step to step. Without this, the blocks that one length frees suit no other.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    # cuBLAS would add up the parts of a long sum, such as an adapter's gradient over all tokens, in 16 bits.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    # cuDNN's attention builds a plan for each new shape, and every padded batch and every decoded token has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    make_current(device := torch.device("cuda", local_rank))
    return device


def make_current(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def backend_for(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def has_bf16(device: torch.device) -> bool:
    """In hardware, on a GPU. T4 and V100 have none."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def compute_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    if precision is None:
        return torch.bfloat16 if has_bf16(device) else torch.float32
    dtype = DTYPES[precision.removeprefix("amp_")]
    if dtype == torch.bfloat16 and device.type == "cuda" and not has_bf16(device):
        raise LayoutError("precision: this GPU has no bf16. Set it to fp16.")
    return dtype


def advise_fp16(precision: str | None, device: torch.device, setting: str) -> None:
    """fp16 overflows in some models and changes the results of all, so it is never chosen unasked."""
    if precision is None and device.type == "cuda" and not has_bf16(device):
        console.notice(f"this GPU has no bf16, so it computes in fp32; {setting} is faster and takes half the memory")


def working_dtype(inputs: torch.Tensor) -> torch.dtype:
    """The type in which a matmul with these inputs would run."""
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed, cache_enabled=False)


@contextmanager
def exact_fp32() -> Iterator[None]:
    """For comparisons with a CPU. Some containers turn TF32 on for products, and cuDNN has it on by default."""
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
    """Per second, where it is known."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    name = torch.cuda.get_device_name(device)
    return next((rate * 1e12 for model, rate in _PEAK_TFLOPS.items() if re.search(rf"\b{model}\b", name)), None)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def can_pin(device: torch.device) -> bool:
    return device.type == "cuda"


def return_freed_memory(device: torch.device) -> None:
    """FSDP's gather buffers fragment glibc's heap, to twice the size; mapping large blocks hands them back.

    Call this before any model is built: a heap that has once grown is reused, whatever the threshold.
    """
    if glibc := _allocator_of(device):
        glibc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


@contextmanager
def reusing_freed_memory(device: torch.device) -> Iterator[None]:
    """As CUDA's allocator does. glibc would hand a step's activations back, and fault them in again for the next."""
    if glibc := _allocator_of(device):
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        if glibc:  # the values at which its own tuning ends
            glibc.mallopt(_M_MMAP_MAX, 65536)
            glibc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            glibc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
            glibc.malloc_trim(0)


def _allocator_of(device: torch.device) -> ctypes.CDLL | None:
    """glibc, if it holds this device's tensors and the user has not tuned it."""
    is_tuned = any(name.startswith("MALLOC_MMAP_") or name == "MALLOC_TRIM_THRESHOLD_" for name in os.environ)
    return ctypes.CDLL(None) if device.type == "cpu" and platform.libc_ver()[0] == "glibc" and not is_tuned else None


def dedicated_memory(device: torch.device) -> int | None:
    """The bytes that a rank can count on, or None on a CPU, whose memory is shared with everything else."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def available_memory(device: torch.device) -> float:
    """What this process holds of a GPU and what is still free: the total, less other programs, CUDA and NCCL."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def restart_peak_memory(device: torch.device) -> int:
    """Start a new measurement on a GPU, and return the bytes in use."""
    torch.cuda.reset_peak_memory_stats(device)
    return torch.cuda.memory_allocated(device)


def release_memory() -> None:
    """After a model is dropped. Its hooks form cycles."""
    gc.collect()
    torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """torch's pipeline stages wrap the error in one of their own."""
    is_own = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    return is_own or (error.__cause__ is not None and is_out_of_memory(error.__cause__))
