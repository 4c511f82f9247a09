"""Counts the operations of a pass on a GPU, without one: llmft's own forward and backward, on tensors with no data.

Each operation is priced at its FLOPs or at the bytes that it reads and writes, whichever takes longer at an H100's
rates. A fused kernel reads each input and writes each output once. The figures are ceilings, and not measured.
"""

import math
import tempfile
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from benchmarks.random_llama import LLAMA_3_8B, QWEN_2_5_1_5B, ROW_TOKENS, TINY_LLAMA, TINY_ROW_TOKENS
from llmft.cli.recipes import shipped_recipes
from llmft.config.loader import recipe_from_keys
from llmft.config.yaml_parsing import read_yaml
from llmft.distributed import device as devices
from llmft.engine.packing import pack
from llmft.model.kernels import Kernel
from llmft.parallel.blocks import Recomputation
from llmft.plan.estimate import open_planner
from llmft.plan.hardware import GIB, Hardware
from llmft.plan.trace import Meter, without_data
from llmft.plan.workload import Inputs
from llmft.types.examples import Tokens
from llmft.types.microbatch import PackingRules

MATMUL_FLOPS, FP32_MATMUL_FLOPS, FLASH_FLOPS, MASKED_ATTENTION_FLOPS = 700e12, 50e12, 300e12, 150e12
CUDNN_FLOPS = 550e12
MEMORY_BYTES_PER_SECOND = 3e12
SHORTEST_KERNEL_SECONDS = 2e-6
H100 = Hardware(memory=80 * GIB)

QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151936,
}
LLAMA_3_2_1B = LLAMA_3_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
_LORA = {"model": {"lora": {"args": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}}}}
_KEEP_ALL = "activation_checkpointing=false"

_MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm")
_LOOK_UPS = ("embedding", "index_select", "gather", "index")  # they read no more than they write
_FILLS = ("zero_", "fill_", "bernoulli_")


@dataclass(frozen=True)
class Case:
    title: str
    family: str
    shape: dict
    keys: dict
    overrides: tuple[str, ...] = ()


def make_cases(tiny: bool) -> list[Case]:
    llama, name = (TINY_LLAMA, "A tiny Llama") if tiny else (LLAMA_3_8B, "Llama 3 8B")
    cases = [
        Case(f"{name}, LoRA", "llama", llama, _LORA, (_KEEP_ALL,)),
        Case("with the keys of lora-qwen3-8b.yaml", "llama", llama, read_yaml(shipped_recipes()["lora-qwen3-8b"])),
        Case("with every block recomputed", "llama", llama, _LORA, ("activation_checkpointing=true",)),
    ]
    if not tiny:
        cases += [
            Case("Qwen3-30B-A3B, LoRA on all experts", "qwen3_moe", QWEN3_30B_A3B, _LORA, (_KEEP_ALL,)),
            Case("Qwen2.5-1.5B, LoRA", "qwen2", QWEN_2_5_1_5B, _LORA, (_KEEP_ALL,)),
            Case("Llama 3.2 1B, all weights", "llama", LLAMA_3_2_1B, {}, (_KEEP_ALL,)),
        ]
    return cases


def print_counts(tiny: bool, overrides: list[str]) -> None:
    tokens = TINY_ROW_TOKENS if tiny else ROW_TOKENS
    print(f"\n### Counted, not measured: {tokens:,} tokens, forward and backward in bf16, at H100 rates\n")
    print(
        "| | Counted tokens/s | Counted ms | Launches | GiB kept for backward | Blocks recomputed | Where the ms go |"
    )
    print("|---|--:|--:|--:|--:|--:|---|")
    for case in make_cases(tiny):
        costs, launches, kept_bytes, recomputed = count(case, tokens, overrides)
        seconds = sum(costs.values())
        by_time = sorted(costs.items(), key=lambda item: -item[1])
        parts = ", ".join(f"{kind} {cost * 1e3:.0f}" for kind, cost in by_time)
        figures = (
            f"{tokens / seconds:,.0f} | {seconds * 1e3:.0f} | {launches:,} | {kept_bytes / GIB:.1f} | {recomputed}"
        )
        print(f"| {case.title} | {figures} | {parts} |", flush=True)


def count(case: Case, tokens: int, overrides: list[str]) -> tuple[dict[str, float], int, int, int]:
    """The seconds of each kind of operation, the launches, the bytes kept for backward, and the recomputed blocks.

    An operator counts as one launch, although a few of them, such as attention's backward, run several kernels.
    """
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(case.family, **case.shape).save_pretrained(folder)
        fixed = [f"model.pretrained_model_name_or_path={folder}", f"max_seq_len={tokens}"]
        fixed += ["train_loader.dataset.path=unread", "device_train_microbatch_size=1"]
        recipe = recipe_from_keys(case.keys, [*fixed, *case.overrides, *overrides])
        with open_planner(recipe, Inputs(), H100.world_size) as planner:
            estimate = planner.estimate(recipe, H100)
    scorer, blocks = estimate.model.scorer, estimate.model.blocks
    scorer.kernels.enabled.add(Kernel.CUDNN)  # as on an H100
    Recomputation(blocks, estimate.placement.recomputed_count)
    row = Tokens(np.zeros(tokens + 1, np.int32), np.arange(tokens + 1) > 0)
    microbatch = pack([(row,)], [0], PackingRules())
    with without_data():
        _give_empty_weights(scorer)
        weights = [tensor for weight in scorer.parameters() for tensor in (weight, weight.grad) if tensor is not None]
        with _Pricing(weights) as pricing:
            with devices.autocast(torch.device("cpu"), torch.bfloat16):
                loss = scorer(microbatch)["log_probs"].sum()
            kept_bytes = pricing.live
            loss.backward()
    return pricing.costs, pricing.launches, kept_bytes, estimate.placement.recomputed_count


def _give_empty_weights(model: nn.Module) -> None:
    """With gradients to add to, as in every microbatch but a step's first."""
    made = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in made:
                made[weight] = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
                made[weight].grad = torch.empty(weight.shape) if weight.requires_grad else None
            setattr(module, name, made[weight])


class _Pricing(Meter):
    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__(weights, ranks=1)
        self.costs: dict[str, float] = defaultdict(float)
        self.launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        name = func.overloadpacket.__name__
        options = {key: value for key, value in (kwargs or {}).items() if key != "out"}
        inputs, outputs = (
            [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
            for values in ((args, options), result)
        )
        if result is None:  # a kernel that overwrites its first argument
            outputs = inputs[:1]
        moves_nothing = func.is_view or "empty" in name or name in ("_unsafe_view", "lift_fresh_copy")
        if moves_nothing or not any(output.numel() for output in outputs):
            return result
        moved = sum(map(_bytes_of, inputs + outputs))
        if name == "_foreach_copy_":
            moved = sum(map(_bytes_of, inputs))
        elif name == "addmm_" and options.get("beta") == 0:  # it does not read what it overwrites
            moved -= _bytes_of(inputs[0])
        elif name in _LOOK_UPS:
            moved = 2 * _bytes_of(outputs[0])
        elif name in _FILLS or name.endswith("_like") or name.startswith("new_"):
            moved = _bytes_of(outputs[0])
        kind, computing = "fused kernels" if func.namespace == "llmft" else "other", 0.0
        if name in _MATMULS:
            kind, computing = _matmul(*(args[1:3] if "add" in name else args[:2]))
        elif "attention" in name:
            kind, computing = "attention", _attention_seconds(name, args, options)
        self.launches += 1
        self.costs[kind] += max(computing, moved / MEMORY_BYTES_PER_SECOND, SHORTEST_KERNEL_SECONDS)
        return result


def _bytes_of(tensor: torch.Tensor) -> int:
    """A dimension that is only broadcast is read once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size]
    return math.prod(sizes) * tensor.element_size()


def _matmul(left: torch.Tensor, right: torch.Tensor) -> tuple[str, float]:
    rate = FP32_MATMUL_FLOPS if left.dtype == torch.float32 else MATMUL_FLOPS
    is_low_rank = min(*left.shape[-2:], right.shape[-1]) <= 48  # three layers' factors of rank 16
    return "low-rank matmuls" if is_low_rank else "matmuls", 2 * left.numel() * right.shape[-1] / rate


def _attention_seconds(name: str, args: tuple, options: dict) -> float:
    """Forward is two matmuls over the pairs of a query and a key, and backward five. No case here has a window."""
    is_backward = "backward" in name
    query, key = args[1:3] if is_backward else args[:2]
    keys = len(key) if query.ndim == 3 else key.shape[2]
    flops = (10 if is_backward else 4) * query.numel() * keys
    if options.get("attn_mask") is not None:
        return flops / MASKED_ATTENTION_FLOPS
    return flops / 2 / (CUDNN_FLOPS if "cudnn" in name else FLASH_FLOPS)
