"""The checks that each rank runs for `llmft doctor`: devices, collectives, kernels, and training in 16 bits.

Each line is printed as soon as it is known, so that a crash or a hang shows where it happened.
"""

import io
import os
from collections import Counter
from contextlib import ExitStack, redirect_stderr, redirect_stdout

import psutil
import torch
import torch.distributed as dist
from transformers import LlamaConfig
from transformers.utils import logging

from llmft.builder.job import train
from llmft.config.loader import recipe_from_keys
from llmft.config.recipe import Recipe
from llmft.distributed import device as devices
from llmft.distributed.topology import Topology
from llmft.io import console
from llmft.model.kernels import MIXERS, Kernel, Kernels
from llmft.model.kernels.self_test import try_every_kernel
from llmft.model.probing.tiny_model import quietly
from llmft.verify import tiny_run, verdict

_TOLERANCE = 0.03  # This is relative, for each loss and gradient norm. Rounding to bf16 gives a few thousandths.
_TIMEOUT_SECONDS = 120
_FOR_NEWER_GPUS = (Kernel.CUDNN, Kernel.FLASH, Kernel.SLOT_FLASH, Kernel.GROUPED_MATMUL)


def trial_recipe(folder: str) -> Recipe:
    """Returns a LoRA recipe for a Llama that has only a config, from which `tiny_run` makes a tiny random model."""
    LlamaConfig(num_key_value_heads=8).save_pretrained(folder)
    model = {"pretrained_model_name_or_path": folder, "lora": {"args": {"target_modules": "all-linear"}}}
    keys = {"model": model, "train_loader": {"dataset": {"path": "unread"}}, "dist_timeout": _TIMEOUT_SECONDS}
    return recipe_from_keys(keys)


def examine(recipe: Recipe, topology: Topology) -> bool:
    logging.disable_progress_bar()
    device = topology.device
    precision = "fp16" if device.type == "cuda" and not devices.has_bf16(device) else "bf16"
    device_counts = Counter(topology.channel.gather(_describe_device(device)))
    _show("Devices", [f"{count} x {name}" for name, count in device_counts.items()])
    if not _all_reduce_works(topology):
        return False
    _report_kernels(topology, devices.DTYPES[precision] if device.type == "cuda" else torch.float32)
    if device.type == "cpu":
        _show("Precision", [_advice_on_bf16()])
    return _training_tracks_fp32(recipe, topology, precision)


def _advice_on_bf16() -> str:
    if devices.multiplies_bf16_faster():
        return "this processor multiplies in bf16, so precision: bf16 should be faster than the default, fp32"
    return "keep the default, fp32: this processor has no instructions for bf16, which would be slower"


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        software = f"CUDA {torch.version.cuda}" if torch.version.cuda else f"ROCm {torch.version.hip}"
        return f"{gpu.name}, {console.format_bytes(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}, {software}"
    machine = f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    why = "no GPU is visible" if torch.version.cuda or torch.version.hip else "this build of torch has no GPU support"
    return f"CPU rank ({machine}, {console.format_bytes(psutil.virtual_memory().total)}; {why})"


def _all_reduce_works(topology: Topology) -> bool:
    ranks = topology.world_size
    if ranks == 1:
        _show("Ranks", ["one, so there is no other to talk to"])
        return True
    summed = topology.sum(torch.full((1 << 20,), topology.rank + 1.0))
    is_right = all(topology.channel.gather(bool((summed == ranks * (ranks + 1) / 2).all())))
    _show("Ranks", [f"{ranks} over {dist.get_backend()}: {'ok' if is_right else 'FAILED, their sum is wrong'}"])
    return is_right


def _report_kernels(topology: Topology, dtype: torch.dtype) -> None:
    """Prints each kernel's self-test. A kernel that fails only costs speed, so it does not make the machine unfit."""
    kernels = Kernels.for_device(topology.device)
    offered = set(kernels.enabled)
    with quietly(), redirect_stderr(io.StringIO()):  # The notices would repeat the report.
        try_every_kernel(kernels, topology.device, dtype)
    tried = {kernel for kernel, _ in kernels.problems}
    lines = []
    for kernel in Kernel:
        if problem := next(filter(None, topology.channel.gather(kernels.problem_with(kernel))), None):
            outcome = f"failed, so it is not used: {problem}"
        elif kernel in tried:
            outcome = "passed"
        elif kernel in MIXERS & offered:
            outcome = "installed; it is checked on a model's own layers, in the first step"
        elif kernel in offered and kernel != Kernel.GROUPED_MATMUL:
            outcome = "not used: a faster one passed"
        else:
            outcome = f"not used: {_why_unavailable(kernel, topology.device)}"
        lines.append([kernel, outcome])
    _show("Kernels", console.table(lines, "ll").splitlines())


def _why_unavailable(kernel: Kernel, device: torch.device) -> str:
    if kernel == Kernel.ONEDNN:
        return "it pays only on AMD processors with AVX-512"
    if device.type != "cuda":
        return "it needs a GPU"
    if kernel == Kernel.CPU_ATTENTION:
        return "it is for CPUs"
    return "it needs a newer GPU" if kernel in _FOR_NEWER_GPUS else "it is not installed"


def _training_tracks_fp32(recipe: Recipe, topology: Topology, precision: str) -> bool:
    with ExitStack() as cleanup, quietly():
        folder = verdict.prepare_files(recipe, topology, cleanup)
        is_fit = True
        expected = verdict.plain_trajectory(recipe, topology.degrees, folder, nudges=False)
        keys = tiny_run.tiny_recipe(recipe, topology.degrees, folder).written
        # One rank has nothing to shard over, but offloading takes it through FSDP all the same.
        for title, fsdp in (("DDP", None), ("FSDP", {"cpu_offload": topology.world_size == 1})):
            changes = {"fsdp_config": fsdp, "precision": precision, "save_folder": str(folder / title)}
            tiny = recipe_from_keys(keys | changes | {"dist_timeout": _TIMEOUT_SECONDS})
            with redirect_stdout(io.StringIO()):
                train(tiny, Topology.join(tiny.layout))
            gaps = verdict.differences(verdict.trained_trajectory(folder / title), expected)
            tracks = gaps["loss"] <= _TOLERANCE and gaps["gradient norm"] <= _TOLERANCE
            figures = f"the loss is {gaps['loss']:.2%} and the gradient norm {gaps['gradient norm']:.2%} off"
            steps = f"over {tiny_run.STEPS} steps in {precision}"
            _show(title, [f"{'ok' if tracks else 'FAILED'}: {steps}, {figures} a plain fp32 loop"])
            is_fit &= tracks
        topology.channel.barrier()  # The first rank must keep its folder until the others have read from it.
    return is_fit


def _show(title: str, lines: list[str]) -> None:
    console.say(console.labelled(title, *lines))
