"""Tensor and sequence parallelism, which follow the `tp_plan` that transformers has for the model.

Each rank holds plain slices of the planned weights, so PEFT's layers run unchanged: a column-split layer splits B and
keeps A whole, and a row-split layer splits A and keeps B whole. DTensor moves the activations.

Each rank's loss is its share of the whole, and each collective's backward is its exact adjoint. So one rule covers all
gradients: a split parameter's gradient is complete, and any other parameter's gradient is summed over the ranks.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from llmft.distributed.topology import listed_divisors
from llmft.errors import LayoutError
from llmft.parallel.blocks import map_hidden, wrap_forward

KEY = "tp_config.tensor_parallel_degree"
# These are the styles that a `tp_plan` can give a layer.
_BY_COLUMN = ("colwise", "colwise_gather_output")
_BY_ROW = ("rowwise", "rowwise_split_input")
_LEFT_WHOLE = ("replicated_with_grad_allreduce", "replicate", "mla_kv_a_proj")
_EXPERT_STYLES = ("grouped_gemm", "ep_dispatch_experts", "moe_tp_experts", "packed_colwise", "packed_rowwise")
_SPLITS_SEQUENCES = ContextVar("splits_sequences", default=True)


@dataclass(frozen=True)
class Split:
    """How tensor parallelism splits a parameter.

    Dimension `dim` consists of `groups` equal parts, and each rank holds a slice of every part. A fused gate and up
    projection has two groups, so that a rank gets matching rows of both.
    """

    dim: int
    groups: int = 1


def check_heads(query_heads: set[int], key_value_heads: set[int], degree: int) -> None:
    """The two sets hold the head counts that occur in the model's layers. The degree must divide them all."""
    common = math.gcd(*query_heads, *key_value_heads)
    if common % degree:
        heads = " or ".join(map(str, sorted(query_heads)))
        kv_heads = " or ".join(map(str, sorted(key_value_heads)))
        choices = listed_divisors(common)
        raise LayoutError(
            f"{KEY}: {degree} does not divide the model's {heads} query and {kv_heads} key-value heads. "
            f"Values that work: {choices}."
        )


def check_plan(transformer: Any) -> None:
    styles = set((transformer.tp_plan or {}).values())
    if not styles & set(_BY_ROW):
        raise LayoutError(
            f"{KEY}: transformers has no tensor-parallel plan for {transformer.config.model_type} models, so only 1 "
            "works. Use fsdp_config or pp_config instead."
        )


def split_layers(
    transformer: Any, blocks: list[nn.Module], mixers: Collection[str], mesh: DeviceMesh, splits_sequence: bool
) -> dict[nn.Parameter, Split]:
    """Replaces the parameters that the plan splits with this rank's slices, and adds the collectives around them.

    `mixers` names the classes of layers that need all of a row's tokens, even if the plan does not split their weights.
    """
    plan = {re.escape(pattern).replace(r"\*", r"\d+"): style for pattern, style in transformer.tp_plan.items()}
    names = {module: name for name, module in transformer.named_modules()}
    splits: dict[nn.Parameter, Split] = {}
    for block in blocks:
        for part in block.children():  # attention, MLP or norm
            earlier_splits = len(splits)
            is_partial = False  # whether each rank's output is only one term of a sum over the ranks
            for layer in part.modules():
                style = next((style for pattern, style in plan.items() if re.fullmatch(pattern, names[layer])), None)
                if names[layer].endswith(".experts"):
                    splits |= _split_experts(layer, mesh)
                    is_partial = True
                elif style in _BY_COLUMN + _BY_ROW:
                    splits |= _split_linear(layer, style, mesh)
                    is_partial |= style in _BY_ROW
                elif style is not None and style not in _LEFT_WHOLE + _EXPERT_STYLES:
                    raise LayoutError(f"{KEY}: the model's plan splits {names[layer]} as '{style}', so only 1 works.")
            if is_partial and splits_sequence:
                map_hidden(part, partial(_join_sequence, mesh), partial(_sum_and_split_sequence, mesh))
            elif is_partial:
                map_hidden(part, None, partial(_all_reduce, mesh))
            elif splits_sequence and (len(splits) > earlier_splits or type(part).__name__ in mixers):
                # This part needs all tokens, but its output is already complete on every rank.
                map_hidden(part, partial(_join_sequence, mesh), partial(_split_sequence, mesh))
    return splits


def split_sequence_through(blocks: list[nn.Module], mesh: DeviceMesh) -> None:
    """Each rank takes its share of the tokens before the first of these blocks, and gets them all after the last."""
    map_hidden(blocks[0], partial(_split_sequence, mesh), None)
    map_hidden(blocks[-1], None, partial(_join_sequence, mesh))


@contextmanager
def whole_sequences() -> Iterator[None]:
    """Suspends sequence parallelism, since a decoding pass has one token in each row, which cannot be split."""
    token = _SPLITS_SEQUENCES.set(False)
    try:
        yield
    finally:
        _SPLITS_SEQUENCES.reset(token)


def divide_rows(mesh: DeviceMesh, score: Callable[[Tensor, Tensor], Tensor], rows: Tensor, labels: Tensor) -> Tensor:
    """Each rank runs the output head on its share of the predictions."""
    share = -(-len(rows) // mesh.size())  # rounded up
    # The all-gather needs equal shares, so the last row is repeated as padding, which is cut off again.
    indices = (torch.arange(share, device=rows.device) + mesh.get_local_rank() * share).clamp(max=len(rows) - 1)
    return _all_gather(mesh, 0, score(rows[indices], labels[indices]))[: len(rows)]


def _split_linear(layer: Any, style: str, mesh: DeviceMesh) -> dict[nn.Parameter, Split]:
    by_column = style in _BY_COLUMN
    if getattr(layer, "lora_variant", None) or any(getattr(layer, "lora_bias", {}).values()):
        raise LayoutError(f"{KEY}: use_dora and lora_bias do not work with tensor parallelism. Use fsdp_config alone.")
    if any(getattr(module, "rows_joined", 1) > 1 for module in layer.modules()):
        raise LayoutError(f"{KEY}: model.quantization needs layer widths that 64 divides to be split, so only 1 works.")
    replicated_factor = "lora_A." if by_column else "lora_B."
    splits: dict[nn.Parameter, Split] = {}
    for name, parameter in list(layer.named_parameters()):
        if replicated_factor not in name and (by_column or parameter.ndim > 1):
            splits |= _split_parameter(layer, name, Split(0 if by_column else 1), mesh)
    if style == "colwise_gather_output":
        map_hidden(layer, None, partial(_all_gather, mesh, -1))
    if style == "rowwise_split_input":
        map_hidden(layer, partial(_local_slice, mesh, -1), None)
    if not by_column and getattr(layer, "bias", None) is not None:
        # Every rank adds the bias and their outputs are summed, so each must keep only its share of it.
        excess = 1 - 1 / mesh.size()

        def with_share_of_bias(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            output = forward(x)
            return output - (layer.bias * excess).to(output.dtype)

        wrap_forward(layer, with_share_of_bias)
    return splits


def _split_experts(wrapped: Any, mesh: DeviceMesh) -> dict[nn.Parameter, Split]:
    """Splits every expert like an MLP, so that the ranks have equal work whichever experts the router chooses."""
    experts = wrapped.get_base_layer() if hasattr(wrapped, "get_base_layer") else wrapped
    is_plain = getattr(experts, "is_concatenated", False) and not (experts.has_bias or experts.is_transposed)
    # A quantised matrix is two parameters, its codes and its scales. Both keep the matrix's dimensions.
    matrices = {name: re.sub("_(codes|scales)$", "", name) for name, _ in experts.named_parameters()}
    if not is_plain or set(matrices.values()) != {"gate_up_proj", "down_proj"}:
        raise LayoutError(f"{KEY}: this model's experts cannot be split, so only 1 works. Use fsdp_config instead.")
    splits: dict[nn.Parameter, Split] = {}
    for name, matrix in matrices.items():
        splits |= _split_parameter(experts, name, Split(2) if matrix == "down_proj" else Split(1, groups=2), mesh)
    # PEFT wraps the experts once for each matrix that has LoRA. Only such a wrapper has `r`, keyed by adapter name.
    for layer in wrapped.modules():
        for adapter in vars(layer).get("r", ()):
            if layer.parameter_name == "gate_up_proj":
                splits |= _split_parameter(layer, f"lora_B.{adapter}.weight", Split(0, groups=2), mesh)
            elif layer.parameter_name == "down_proj":
                splits |= _split_parameter(layer, f"lora_A.{adapter}.weight", Split(1), mesh)
    return splits


def _split_parameter(module: nn.Module, name: str, split: Split, mesh: DeviceMesh) -> dict[nn.Parameter, Split]:
    parameter = module.get_parameter(name)
    size = parameter.shape[split.dim] // split.groups
    if size % mesh.size():
        choices = ", ".join(str(n) for n in range(1, mesh.size()) if size % n == 0)
        raise LayoutError(f"{KEY}: {mesh.size()} does not divide {name}, of size {size}. Values that do: {choices}.")
    groups = parameter.detach().unflatten(split.dim, (split.groups, size))
    local_part = _local_slice(mesh, split.dim + 1, groups).flatten(split.dim, split.dim + 1)
    local_parameter = nn.Parameter(local_part.clone(memory_format=torch.contiguous_format), parameter.requires_grad)
    parent_name, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(parent_name), attribute, local_parameter)
    return {local_parameter: split}


def _local_slice(mesh: DeviceMesh, dim: int, x: Tensor) -> Tensor:
    return x.chunk(mesh.size(), dim)[mesh.get_local_rank()].contiguous()


@torch.compiler.disable
def _all_reduce(mesh: DeviceMesh, x: Tensor) -> Tensor:
    total = DTensor.from_local(x, mesh, [Partial()]).redistribute(mesh, [Replicate()])
    return total.to_local(grad_placements=[Partial()])


@torch.compiler.disable
def _all_gather(mesh: DeviceMesh, dim: int, x: Tensor) -> Tensor:
    joined = DTensor.from_local(x, mesh, [Shard(dim % x.ndim)]).redistribute(mesh, [Replicate()])
    return joined.to_local(grad_placements=[Partial()])


@torch.compiler.disable
def _split_sequence(mesh: DeviceMesh, x: Tensor) -> Tensor:
    return _local_slice(mesh, 1, x) if _SPLITS_SEQUENCES.get() else x


@torch.compiler.disable
def _join_sequence(mesh: DeviceMesh, x: Tensor) -> Tensor:
    return _all_gather(mesh, 1, x) if _SPLITS_SEQUENCES.get() else x


@torch.compiler.disable
def _sum_and_split_sequence(mesh: DeviceMesh, x: Tensor) -> Tensor:
    if not _SPLITS_SEQUENCES.get():
        return _all_reduce(mesh, x)
    return DTensor.from_local(x, mesh, [Partial()]).redistribute(mesh, [Shard(1)]).to_local()
