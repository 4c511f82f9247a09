"""Which kinds of layer have adapters, in words for the run's summary."""

from collections.abc import Sequence
from dataclasses import dataclass

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llmft.model.loading.structure import fused_experts, is_router, is_within


@dataclass(frozen=True)
class Coverage:
    adapted: tuple[str, ...]
    not_adapted: tuple[str, ...]
    """Apart from the towers. A kind that has adapters in only some of its layers is in both."""

    @classmethod
    def of(cls, transformer: PreTrainedModel, towers: Sequence[str]) -> "Coverage":
        """`transformer` has its adapters, and is not quantised yet."""
        modules = {name: module for name, module in transformer.named_modules() if not is_within(name, towers)}
        routers = [name for name, module in modules.items() if is_router(name, module)]
        experts = {name.replace(".base_layer", "").rpartition(".")[0] for name in fused_experts(transformer)}
        kinds: dict[bool, dict[str, None]] = {True: {}, False: {}}
        wrappers: list[str] = []
        for name, module in modules.items():
            if is_within(name, wrappers[-1:]):
                continue
            is_adapted = isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
            if is_adapted:
                wrappers.append(name)
            elif not any(weight.ndim > 1 for weight in module.parameters(recurse=False)):
                continue
            if ".experts." in f"{name}." or name in experts:
                kinds[is_adapted]["experts"] = None
            elif is_within(name, routers):
                kinds[is_adapted]["routers"] = None
            elif is_adapted or isinstance(module, nn.Linear | Conv1D | nn.Embedding):
                kinds[is_adapted][_short_name(name)] = None
        left = [f"some {kind}" if kind in kinds[True] else kind for kind in kinds[False]]
        return cls(tuple(kinds[True]), tuple(left))


def _short_name(name: str) -> str:
    return next(step for step in reversed(name.split(".")) if not step.isdigit())
