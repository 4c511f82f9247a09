"""Rewrites an adapter as plain LoRA, which is all that many servers read. Its effect stays the same.

llama.cpp and SGLang scale every layer by `lora_alpha / r`, whatever else the config says. So the export has one rank
and one scale: a layer of lower rank is padded with zeros, and another scale is multiplied into its B. They also want
the targets as a list, and a pair of matrices for each expert under the base's own names, where PEFT has one for all.
"""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft import LoraConfig
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import Tensor
from transformers import PreTrainedModel

from llmft.errors import RecipeError
from llmft.export.trained import TrainedModel
from llmft.model.adapters.lora import ADAPTER
from llmft.model.adapters.saved_adapter import saved_name
from llmft.model.adapters.targets import matching_layers, spelled_out
from llmft.model.loading.meta_model import build_meta_model
from llmft.model.loading.weights import StoredPart

_PREFIX = "base_model.model."


class Entry(NamedTuple):
    """A tensor of the exported file: what `convert` makes of a tensor of the model. It also works on the meta one."""

    source: Tensor
    convert: Callable[[Tensor], Tensor] = torch.Tensor.detach


Entries = dict[str, Entry]


def as_plain_lora(trained: TrainedModel, config: LoraConfig, entries: Entries) -> tuple[LoraConfig, Entries] | None:
    """Returns None if the adapter has fused experts, and PEFT could not load them again one by one."""
    modules = trained.meta.model.named_modules()
    layers: dict[str, Any] = {
        name: layer for name, layer in modules if isinstance(layer, LoraLayer) and ADAPTER in layer.r
    }
    rank = max((layer.r[ADAPTER] for layer in layers.values()), default=config.r)
    scale = config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)
    plain = copy.deepcopy(config)
    if config.use_rslora or rank != config.r:
        plain.lora_alpha = int(alpha) if (alpha := scale * rank).is_integer() else alpha
    plain.r = rank
    plain.use_rslora = False
    plain.rank_pattern = {}
    plain.alpha_pattern = {}

    converted = dict(entries)
    expert_targets = set()
    for name, layer in layers.items():
        to_rank = {
            "A": partial(_padded, dim=0, size=rank),
            "B": partial(_padded, dim=1, size=rank, factor=layer.scaling[ADAPTER] / scale),
        }
        if not isinstance(layer, ParamWrapper):
            for side, convert in to_rank.items():
                for key in {
                    f"{name}.lora_{side}.weight",
                    f"{name}.lora_embedding_{side}",
                    f"{name}.lora_{side}.bias",
                } & entries.keys():
                    converted[key] = Entry(entries[key].source, convert)
            continue
        parameter = f"{name.removeprefix(_PREFIX).replace('.base_layer', '')}.{layer.parameter_name}"
        parts = trained.meta.weights.parts.get(parameter, []) if trained.meta.weights else []
        if not parts or (layer.num_experts > 1 and any(part.stacked_dim != 0 for part in parts)):
            return None
        for side, convert in to_rank.items():
            source = converted.pop(f"{name}.lora_{side}.weight").source
            for part in parts:
                module = part.stored.removesuffix(".weight")
                expert_targets.add(module.rpartition(".")[2])
                of_expert = partial(_of_one_expert, side, part, layer.num_experts, convert)
                converted[f"{_PREFIX}{module}.lora_{side}.weight"] = Entry(source, of_expert)
    if expert_targets:
        names = {name.rpartition(".")[2] for name, layer in layers.items() if not isinstance(layer, ParamWrapper)}
        plain.target_modules, plain.target_parameters = names | expert_targets, None
        if not _loads_again(trained, plain, converted):
            return None
    return plain, converted


def _padded(matrix: Tensor, dim: int, size: int, factor: float = 1.0) -> Tensor:
    if matrix.ndim == 1:  # B's bias
        return matrix * factor
    return F.pad(matrix * factor, (0, 0) * (matrix.ndim - 1 - dim) + (0, size - matrix.shape[dim]))


def _of_one_expert(
    side: str, part: StoredPart, experts: int, then: Callable[[Tensor], Tensor], fused: Tensor
) -> Tensor:
    """PEFT stacks the experts' A by rows, and interleaves the columns of their B. A gate and its up share their A."""
    if experts == 1:  # a router
        return then(fused)
    expert, rows, _ = part.box
    if side == "A":
        return then(fused.unflatten(0, (experts, -1))[expert.start])
    return then(fused.unflatten(1, (-1, experts))[rows, :, expert.start])


def _loads_again(trained: TrainedModel, config: LoraConfig, entries: Entries) -> bool:
    """Whether PEFT, which fuses the experts as it loads them, finds a place for every matrix and lacks none."""
    with suppress(RecipeError, ValueError, RuntimeError, KeyError):
        model: Any = build_meta_model(trained.base, config, vocab_size=trained.vocab_size, with_weights=False).model
        on_meta = {name: entry.convert(entry.source.detach()) for name, entry in entries.items()}
        loaded = convert_peft_adapter_state_dict_for_transformers(model, model.peft_config[ADAPTER], on_meta, ADAPTER)
        found, wanted = (
            {saved_name(name): tensor.shape for name, tensor in tensors if ".lora_" in name}
            for tensors in (loaded.items(), model.named_parameters())
        )
        return found == wanted
    return False


def with_listed_targets(config: LoraConfig, models: list[PreTrainedModel]) -> LoraConfig:
    """Replaces a regular expression with the shortest names that match the same layers in each model, if any do."""
    if not isinstance(config.target_modules, str):
        return config

    def targets_of(candidate: LoraConfig) -> list[tuple[set[str], set[str]]]:
        spelled = [spelled_out(candidate, model) for model in models]
        return [
            (matching_layers(for_model, model), set(for_model.target_parameters or ()))
            for for_model, model in zip(spelled, models, strict=True)
        ]

    wanted = targets_of(config)
    listed = copy.deepcopy(config)
    for start in (-1, -2, 0):
        listed.target_modules = {".".join(name.split(".")[start:]) for layers, _ in wanted for name in layers}
        with suppress(RecipeError):
            if targets_of(listed) == wanted:
                return listed
    return config


def reader_of(trained: TrainedModel) -> Callable[[Entry], Tensor]:
    """Returns a function that gives an entry's value. All experts of a layer come from one tensor, which it keeps."""
    value_of = lru_cache(maxsize=1)(trained.value)
    return lambda entry: entry.convert(value_of(entry.source))
