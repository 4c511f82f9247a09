"""Puts several adapters on one base, and finds each one's parameters under the names that its solo run gives them."""

import copy
import re
import warnings
from collections.abc import Sequence
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel

from llmft.errors import RecipeError
from llmft.model.adapters.lora import ADAPTER

_ADAPTER_IN_A_NAME = re.compile(r"\.llmft_adapter_(\d+)\b")


def peft_name(adapter: int) -> str:
    return f"llmft_adapter_{adapter}"


def adapter_in(name: str) -> int | None:
    """Whose parameter or module this is. None for the base's."""
    match = _ADAPTER_IN_A_NAME.search(name)
    return int(match[1]) if match else None


def add_all(transformer: PreTrainedModel, configs: Sequence[LoraConfig]) -> PeftModel:
    """`configs` are as PEFT has resolved them for each adapter alone."""
    model: Any = None
    try:
        with warnings.catch_warnings(action="ignore"):
            for adapter, config in enumerate(map(copy.deepcopy, configs)):
                if model is None:
                    model = get_peft_model(transformer, config, peft_name(adapter))
                else:
                    model.add_adapter(peft_name(adapter), config)
    except (ValueError, TypeError) as error:
        problem = str(error).splitlines()[0]
        raise RecipeError(f"model.lora.args: these adapters need separate jobs. {problem:.300}") from None
    for name, layer in model.named_modules():
        if isinstance(layer, AuxiliaryTrainingWrapper | LoraLayer) and _mixes_kinds(layer):
            raise RecipeError(
                f"model.lora.args.modules_to_save: one adapter trains {name.removeprefix('base_model.model.')} in "
                "full, and LoRA reaches into it too. Use one of the two ways for that layer, or separate jobs."
            )
        getattr(layer, "trainable_tokens_original", {}).clear()  # a snapshot of rows that only PEFT's unmerge reads
    return model


def _mixes_kinds(layer: Any) -> bool:
    other = LoraLayer if isinstance(layer, AuxiliaryTrainingWrapper) else AuxiliaryTrainingWrapper
    return any(isinstance(inner, other) for inner in layer.modules())


def adopt_solo_parameters(joint: nn.Module, adapter: int, solo: nn.Module) -> dict[str, str]:
    """Gives an adapter's parameters the types and the freezing of its solo model, and returns their names there."""
    in_solo, own = _by_role(solo, ADAPTER), _by_role(joint, peft_name(adapter))
    shapes, solo_shapes = ({role: p.shape for role, (_, p) in found.items()} for found in (own, in_solo))
    if differing := sorted(role for role in shapes | solo_shapes if shapes.get(role) != solo_shapes.get(role)):
        raise RecipeError(
            f"model.lora.args: beside the other adapters, PEFT builds {differing[0][0]} differently than it does "
            "alone. Give this adapter a job of its own."
        )
    for role, (_, parameter) in own.items():
        parameter.data = parameter.data.to(in_solo[role][1].dtype)
        parameter.requires_grad_(in_solo[role][1].requires_grad)
    return {name: in_solo[role][0] for role, (name, _) in own.items()}


def _by_role(model: nn.Module, adapter_name: str) -> dict[tuple[str, str], tuple[str, nn.Parameter]]:
    """One adapter's parameters with their names, by what they adapt. That does not depend on the other wrappers."""
    adapted = {name: layer.parameter_name for name, layer in model.named_modules() if isinstance(layer, ParamWrapper)}
    found = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if adapter_name in (parts := name.split(".")):
            place = ".".join(part for part in parts if part not in (adapter_name, "base_layer"))
            found[place, adapted.get(name.partition(".lora_")[0], "")] = name, parameter
    return found
