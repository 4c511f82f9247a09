"""Translates an adapter's names between the two classes that transformers has for some multimodal bases.

The two classes name the same layer differently:

    the wrapper, which the base names       model.language_model.layers.0.mlp.up_proj
    AutoModelForCausalLM's class            model.layers.0.mlp.up_proj

PEFT loads an adapter by name, and only warns if no name fits. So an export stores every tensor under both names.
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
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import empty_base
from llmft.model.loading.structure import beside_the_language_model, block_list, is_within
from llmft.model.loading.weights import BaseWeights

_PEFT_PREFIX = "base_model.model."


def class_that_fits(base: Base, saved_names: Collection[str], lora: LoraConfig | None = None) -> Base:
    """Chooses the language model's class, unless the saved weights or the adapter's targets fit only the wrapper."""
    if not base.has_two_classes or not (saved_names or lora):
        return base
    wrapper = OtherClass(replace(base, as_wrapper=False))
    if saved_names:
        in_towers = any(is_within(name, wrapper.towers) for name in saved_names)
        has_text_names = any(wrapper.name_of(name) not in (name, None) for name in saved_names)
        return replace(base, as_wrapper=in_towers or not has_text_names)
    assert lora is not None
    in_text_model = matching_layers(spelled_out(lora, wrapper.model), wrapper.model)
    in_wrapper = matching_layers(spelled_out(lora, wrapper.other_model), wrapper.other_model)
    return replace(base, as_wrapper=bool(in_wrapper and not in_text_model))


def repeated_for_the_other_class(base: Base, saved_names: Collection[str]) -> set[str]:
    """The saved names that belong to the other class, and only repeat a tensor that is saved for the base's class."""
    if not base.has_two_classes:
        return set()
    other = OtherClass(base)
    return {renamed for name in saved_names if (renamed := other.name_of(name)) and renamed != name} & set(saved_names)


class OtherClass:
    """Translates names from the class that `base` is built as to the class that it is not built as."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self.model = empty_base(base)
        self.other_model = empty_base(replace(base, as_wrapper=not base.as_wrapper))
        self.towers = beside_the_language_model(self.model if base.as_wrapper else self.other_model)
        parts = _parts(self.model)
        other_parts = _parts(self.other_model)
        self._renamed = {parts[key]: other_parts[key] for key in parts.keys() & other_parts.keys()}

    def name_of(self, name: str) -> str | None:
        """The other class's name for a layer or tensor, or None if it has no such part. PEFT's prefix is kept."""
        plain = name.removeprefix(_PEFT_PREFIX)
        part = next((part for part in self._renamed if is_within(plain, [part])), None)
        return part and name.removesuffix(plain) + self._renamed[part] + plain.removeprefix(part)

    def config_for_both(self, adapted: Any) -> LoraConfig:
        """The config of a PEFT model, rewritten so that it adapts the same layers in either class."""
        config = copy.deepcopy(adapted.peft_config[ADAPTER])
        layers = [name for name, layer in adapted.get_base_model().named_modules() if isinstance(layer, BaseTunerLayer)]
        for pattern in (config.rank_pattern, config.alpha_pattern):
            for name in layers:
                key = get_pattern_key(pattern, name)
                other_name = self.name_of(name)
                if key in pattern and other_name and get_pattern_key(pattern, other_name) != key:
                    pattern[re.escape(other_name)] = pattern[key]
        if isinstance(config.trainable_token_indices, dict):
            rows = config.trainable_token_indices.items()
            config.trainable_token_indices = {self._common_ending(name): ids for name, ids in rows}
        for key in ("modules_to_save", "target_parameters"):
            if names := getattr(config, key):
                setattr(config, key, [self._common_ending(name) for name in names])

        targets = matching_layers(config, self.model)
        other_targets = set(filter(None, map(self.name_of, targets)))
        if matching_layers(config, self.other_model) != other_targets:
            # PEFT matches a listed name as a suffix, which a tower's layer may share. A regex must match a whole name.
            config.target_modules = _pattern_of(targets | other_targets)
            config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        return config

    def tower_tensors_to_save(self, config: LoraConfig) -> dict[str, Tensor]:
        """The base's values for whatever `modules_to_save` also matches in the wrapper's towers. PEFT requires them."""
        endings = () if self._base.as_wrapper else tuple(config.modules_to_save or ())
        saved = [
            name
            for name, _ in self.other_model.named_modules()
            if is_within(name, self.towers) and name.endswith(endings)
        ]
        if not saved:
            return {}
        weights = BaseWeights(self._base.files, self.other_model)
        return {_PEFT_PREFIX + name: weights.read(name) for name in weights.shapes if is_within(name, saved)}

    def _common_ending(self, name: str) -> str:
        """The longest dotted suffix that this name has in both classes."""
        steps = zip(reversed(name.split(".")), reversed((self.name_of(name) or name).split(".")), strict=False)
        return ".".join(reversed([step for step, _ in takewhile(lambda pair: pair[0] == pair[1], steps)]))


def _parts(model: PreTrainedModel) -> dict[str, str]:
    """The full names of the head and of the decoder's children, keyed by short names that both classes share."""
    names = {module: name for name, module in model.named_modules()}
    decoder = names[block_list(model)].rpartition(".")[0]
    parts = {child: f"{decoder}.{child}" for child, _ in model.get_submodule(decoder).named_children()}
    return parts | {"head": names[model.get_output_embeddings()]}


def _pattern_of(layers: set[str]) -> str:
    """A regular expression for exactly these layers, in which those that differ only in their block share a branch."""
    block_numbers: dict[tuple[str, ...], list[str]] = {}
    for name in sorted(layers):
        before, *rest = re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1)
        block_numbers.setdefault((before, *rest[1:]), []).extend(rest[:1])
    return "|".join(
        f"(?:{'|'.join(numbers)})".join(map(re.escape, around)) for around, numbers in block_numbers.items()
    )
