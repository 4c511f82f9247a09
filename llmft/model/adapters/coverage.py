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
    """A kind that has adapters in only some of its layers is in both."""

    @classmethod
    def of(cls, transformer: PreTrainedModel, towers: Sequence[str]) -> "Coverage":
        """`transformer` has its adapters, and is not quantised yet."""
        modules = {name: module for name, module in transformer.named_modules() if not is_within(name, towers)}
        routers = [name for name, module in modules.items() if is_router(name, module)]
        experts = {name.rpartition(".")[0] for name in fused_experts(transformer)}
        kinds: dict[bool, dict[str, None]] = {True: {}, False: {}}
        wrapper = ""
        for name, module in modules.items():
            if wrapper and name.startswith(f"{wrapper}."):
                continue
            is_adapted = isinstance(module, BaseTunerLayer)
            if is_adapted or isinstance(module, AuxiliaryTrainingWrapper):
                wrapper = name
            if ".experts." in f"{name}." or any(is_within(owner, [name]) for owner in experts if is_adapted):
                kind = "experts" if is_adapted or name in experts or isinstance(module, nn.Linear) else None
            elif name in experts:
                kind = "experts"
            elif is_within(name, routers):
                kind = "routers" if is_adapted or any(p.ndim > 1 for p in module.parameters(recurse=False)) else None
            else:
                is_layer = is_adapted or isinstance(module, nn.Linear | Conv1D | nn.Embedding)
                kind = _short_name(name) if is_layer else None
            if kind:
                kinds[is_adapted][kind] = None
        left = [f"some {kind}" if kind in kinds[True] else kind for kind in kinds[False]]
        if towers:
            left.append(f"towers ({', '.join(map(_short_name, towers))})")
        return cls(tuple(kinds[True]), tuple(left))


def _short_name(name: str) -> str:
    return next(step for step in reversed(name.split(".")) if not step.isdigit())
