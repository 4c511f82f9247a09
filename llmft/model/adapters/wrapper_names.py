"""Adapters for a base that transformers has two classes for, which name the same layer differently:

    the wrapper, which the base names       model.language_model.layers.0.mlp.up_proj
    AutoModelForCausalLM's class            model.layers.0.mlp.up_proj

PEFT loads an adapter by name, and only warns if no name fits. So an export has every tensor under both.
"""

import copy
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers import PreTrainedModel

from llmft.model.adapters.lora import ADAPTER
from llmft.model.adapters.targets import matching_layers, spelled_out
from llmft.model.loading.architectures import has_two_classes
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import empty_base
from llmft.model.loading.structure import beside_the_language_model, block_list, is_within
from llmft.model.loading.weights import BaseWeights

_PEFT_PREFIX = "base_model.model."


def class_that_fits(base: Base, saved_names: Collection[str], lora: LoraConfig | None = None) -> Base:
    """The language model's own class, unless saved weights or the adapter's targets have only the wrapper's names."""
    if not has_two_classes(base.config) or not (saved_names or lora):
        return base
    wrapper = OtherClass(replace(base, as_wrapper=False))
    if saved_names:
        in_towers = any(is_within(name, wrapper.towers) for name in saved_names)
        has_own_names = any(wrapper.name_of(name) not in (name, None) for name in saved_names)
        return replace(base, as_wrapper=in_towers or not has_own_names)
    assert lora is not None
    own, other = (matching_layers(spelled_out(lora, model), model) for model in (wrapper.own, wrapper.other))
    return replace(base, as_wrapper=bool(other and not own))


def repeated_for_the_other_class(base: Base, saved_names: Collection[str]) -> set[str]:
    """The names under which an adapter's file repeats tensors that it also has under those of the base's class."""
    if not has_two_classes(base.config):
        return set()
    other = OtherClass(base)
    return {second for name in saved_names if (second := other.name_of(name)) and second != name} & set(saved_names)


class OtherClass:
    """The class that `base` is not built as."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self.own, self.other = empty_base(base), empty_base(replace(base, as_wrapper=not base.as_wrapper))
        self.towers = beside_the_language_model(self.own if base.as_wrapper else self.other)
        own_parts, other_parts = _parts(self.own), _parts(self.other)
        self._renamed = {own_parts[key]: other_parts[key] for key in own_parts.keys() & other_parts.keys()}

    def name_of(self, name: str) -> str | None:
        """Its name for a layer or a tensor, which may have PEFT's prefix. None if it has no such part."""
        plain = name.removeprefix(_PEFT_PREFIX)
        part = next((part for part in self._renamed if is_within(plain, [part])), None)
        return part and name.removesuffix(plain) + self._renamed[part] + plain.removeprefix(part)

    def config_for_both(self, adapted: Any) -> LoraConfig:
        """The config of a PEFT model, rewritten so that it adapts the same layers in either class."""
        config = copy.deepcopy(adapted.peft_config[ADAPTER])
        layers = [name for name, layer in adapted.get_base_model().named_modules() if isinstance(layer, BaseTunerLayer)]
        for pattern in (config.rank_pattern, config.alpha_pattern):
            for name in layers:
                key, second = get_pattern_key(pattern, name), self.name_of(name)
                if key in pattern and second and get_pattern_key(pattern, second) != key:
                    pattern[re.escape(second)] = pattern[key]
        if isinstance(config.trainable_token_indices, dict):
            rows = config.trainable_token_indices.items()
            config.trainable_token_indices = {self._common_ending(name): ids for name, ids in rows}
        for key in ("modules_to_save", "target_parameters"):
            if names := getattr(config, key):
                setattr(config, key, [self._common_ending(name) for name in names])

        own = matching_layers(config, self.own)
        wanted = set(filter(None, map(self.name_of, own)))
        if matching_layers(config, self.other) != wanted:
            # PEFT takes a listed name as an ending, which a tower's layer may have too. A pattern is over whole names.
            config.target_modules = _pattern_of(own | wanted)
            config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        return config

    def tower_tensors_to_save(self, config: LoraConfig) -> dict[str, Tensor]:
        """The base's values for whatever `modules_to_save` also matches in the wrapper's towers. PEFT demands them."""
        endings = () if self._base.as_wrapper else tuple(config.modules_to_save or ())
        saved = [
            name for name, _ in self.other.named_modules() if is_within(name, self.towers) and name.endswith(endings)
        ]
        if not saved:
            return {}
        weights = BaseWeights(self._base.files, self.other)
        return {_PEFT_PREFIX + name: weights.read(name) for name in weights.shapes if is_within(name, saved)}

    def _common_ending(self, name: str) -> str:
        steps = zip(reversed(name.split(".")), reversed((self.name_of(name) or name).split(".")), strict=False)
        return ".".join(reversed([own for own, _ in takewhile(lambda pair: pair[0] == pair[1], steps)]))


def _parts(model: PreTrainedModel) -> dict[str, str]:
    """The full names of the head, and of all that the decoder holds, by names that both classes share."""
    names = {module: name for name, module in model.named_modules()}
    decoder = names[block_list(model)].rpartition(".")[0]
    parts = {own: f"{decoder}.{own}" for own, _ in model.get_submodule(decoder).named_children()}
    return parts | {"head": names[model.get_output_embeddings()]}


def _pattern_of(layers: set[str]) -> str:
    """A regular expression for exactly these layers, in which those that differ only in their block share a branch."""
    blocks: dict[tuple[str, ...], list[str]] = {}
    for name in sorted(layers):
        before, *rest = re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1)
        blocks.setdefault((before, *rest[1:]), []).extend(rest[:1])
    return "|".join(f"(?:{'|'.join(numbers)})".join(map(re.escape, around)) for around, numbers in blocks.items())
