"""Chooses the layers that get adapters, and describes them for the run's summary.

The targets are those that PEFT derives from the recipe, less the towers and the layers that cannot be adapted.
"""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import (
    BaseTunerLayer,
    _check_lora_target_modules_mamba,
    _maybe_include_all_linear_layers,
    check_target_module_exists,
)
from peft.utils import AuxiliaryTrainingWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llmft.errors import RecipeError
from llmft.model.loading.structure import block_list, fused_experts, is_router, is_within

ALL_LINEAR = "all-linear"


def choose_targets(
    config: LoraConfig,
    model: PreTrainedModel,
    towers: Iterable[str],
    experts: bool | None = None,
    also: Iterable[str] = (),
) -> LoraConfig:
    """Returns a config with which PEFT adapts exactly the chosen layers.

    If nothing has to change, the config keeps the targets as the recipe wrote them. `also` names further layers.
    """
    config = copy.deepcopy(config)
    is_all_linear = str(config.target_modules).lower() == ALL_LINEAR

    spelled = spelled_out(config, model)
    matched = matching_layers(spelled, model)
    wanted = {name for name in matched if not is_within(name, towers)}
    if is_all_linear:
        wanted = {name for name in wanted if _can_be_adapted(name, model, config)}
    wanted.update(also)
    parameters = set(spelled.target_parameters or ())
    if experts is not None:
        wanted, parameters = _with_experts(model, wanted, parameters, experts)
    if wanted == matched and parameters == set(spelled.target_parameters or ()):
        return config
    if not wanted and not parameters:
        raise RecipeError(
            f"model.lora.args.target_modules: nothing is left to adapt. It matches only layers such as "
            f"{min(matched or spelled.target_parameters or ())}, and text never reaches a tower. Name layers of the "
            "language model, or all-linear."
        )

    spelled.target_parameters = sorted(parameters) or None
    if experts is False:  # PEFT's conversion has added a LoRA rank and an alpha for the experts
        spelled.rank_pattern = config.rank_pattern
        spelled.alpha_pattern = config.alpha_pattern
    # Prefer short names, if they match the same layers. They may match more: a tower's layers have the same short
    # names, and PEFT takes `down_proj` to mean the experts as well.
    for name_parts in (1, 2):
        spelled.target_modules = {".".join(name.split(".")[-name_parts:]) for name in wanted} or None
        applied = spelled_out(spelled, model)
        if matching_layers(applied, model) == wanted and set(applied.target_parameters or ()) == parameters:
            return spelled
    spelled.target_modules = wanted
    spelled.exclude_modules = spelled.layers_to_transform = spelled.layers_pattern = None
    return spelled


def adapt_vision(config: LoraConfig, model: nn.Module, trained: Sequence[str], projectors: Iterable[str]) -> set[str]:
    """Returns the linear layers of these modules, for `choose_targets`. A projector is small, and trains in full."""
    if not trained:
        return set()
    projectors = list(projectors)
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *projectors]))
    layers = (name for name, module in model.named_modules() if type(module) is nn.Linear)
    return {name for name in layers if is_within(name, trained) and not is_within(name, projectors)}


def spelled_out(config: LoraConfig, model: PreTrainedModel) -> LoraConfig:
    """Copies the config, with `all-linear` expanded and the experts' on-disk names mapped to their fused parameters."""
    spelled = copy.deepcopy(config)
    try:
        convert_peft_config_for_transformers(spelled, model, None)
    except ValueError as error:
        raise RecipeError(f"model.lora.args.target_modules: {error}") from None
    return _maybe_include_all_linear_layers(spelled, model)


def matching_layers(spelled: LoraConfig, model: nn.Module) -> set[str]:
    if not spelled.target_modules:
        return set()
    return {name for name, _ in model.named_modules() if name and check_target_module_exists(spelled, name)}


def acts_as_a_linear_layer(layer: nn.Module) -> bool:
    """A subclass of `nn.Linear` may not: a router also returns its choices, and a grouped layer takes another shape."""
    if not isinstance(layer, nn.Linear) or type(layer).forward is nn.Linear.forward:
        return True
    with suppress(Exception), torch.no_grad():
        return bool(layer(layer.weight.new_zeros(3, layer.in_features)).shape == (3, layer.out_features))
    return False


def _can_be_adapted(name: str, model: PreTrainedModel, config: LoraConfig) -> bool:
    with suppress(ValueError):  # PEFT refuses the layers whose weights Mamba's fused kernels read
        _check_lora_target_modules_mamba(config, model, name.rpartition(".")[2])
        return acts_as_a_linear_layer(model.get_submodule(name))
    return False


def _with_experts(
    model: PreTrainedModel, layers: set[str], parameters: set[str], adapts: bool
) -> tuple[set[str], set[str]]:
    """Adds an MoE model's routed experts to the targets or, if `adapts` is false, removes them and the routers."""
    in_blocks = set(block_list(model).modules())
    modules = {name: module for name, module in model.named_modules() if module in in_blocks}
    fused = [name for name in fused_experts(model) if name.rpartition(".")[0] in modules]
    unfused = {name for name, module in modules.items() if ".experts." in name and type(module) is nn.Linear}
    if not fused and not unfused:
        raise RecipeError(f"model.lora.experts: a {model.config.model_type} model has no experts. Remove the key.")
    if adapts:
        missing = [name for name in fused if not any(f".{name}".endswith(f".{ending}") for ending in parameters)]
        return layers | unfused, parameters | {".".join(name.split(".")[-2:]) for name in missing}
    routers = [name for name, module in modules.items() if is_router(name, module)]
    left_out = [*fused, *(f"{router}.weight" for router in routers)]
    return (
        {name for name in layers - unfused if not is_within(name, routers)},
        {ending for ending in parameters if not any(f".{name}".endswith(f".{ending}") for name in left_out)},
    )


@dataclass(frozen=True)
class Coverage:
    """Which kinds of layer have adapters, in words for the run's summary."""

    adapted: tuple[str, ...]
    not_adapted: tuple[str, ...]
    """The towers are not listed. A kind that has adapters in only some of its layers is in both tuples."""

    @classmethod
    def of(cls, transformer: PreTrainedModel, towers: Sequence[str]) -> "Coverage":
        """`transformer` must already have its adapters, and must not be quantised yet."""
        modules = {name: module for name, module in transformer.named_modules() if not is_within(name, towers)}
        routers = [name for name, module in modules.items() if is_router(name, module)]
        experts = {name.replace(".base_layer", "").rpartition(".")[0] for name in fused_experts(transformer)}
        adapted: list[str] = []
        not_adapted: list[str] = []
        wrappers: list[str] = []
        for name, module in modules.items():
            if is_within(name, wrappers[-1:]):
                continue
            is_adapted = isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
            if is_adapted:
                wrappers.append(name)
            elif not any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                continue
            kinds = adapted if is_adapted else not_adapted
            if ".experts." in f"{name}." or name in experts:
                kinds.append("experts")
            elif is_within(name, routers):
                kinds.append("routers")
            elif is_adapted or isinstance(module, nn.Linear | Conv1D | nn.Embedding):
                kinds.append(_short_name(name))
        left_out = [f"some {kind}" if kind in adapted else kind for kind in dict.fromkeys(not_adapted)]
        return cls(tuple(dict.fromkeys(adapted)), tuple(left_out))


def _short_name(name: str) -> str:
    return next(step for step in reversed(name.split(".")) if not step.isdigit())
