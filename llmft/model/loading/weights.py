"""The map between the tensors on disk and the model's parameters.

They differ for many models: Mixtral stores each expert apart and fuses them in memory, GPT-2 drops a prefix. This file
alone uses transformers' internal conversion tables, and `tests/model/test_weights.py` pins what it needs from them.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from llmft.model.loading.weight_files import TensorFiles
from llmft.shards import Box, box_at, overlap, shape_of, whole, within


@dataclass(frozen=True)
class StoredPart:
    """A stored tensor is `parameter[box]`, less the dimension `stacked_dim` (of size 1) if that is set."""

    stored: str
    box: Box
    stacked_dim: int | None = None


@dataclass(frozen=True)
class Conversion:
    """Stored tensors that become parameters through operations that must see them whole."""

    converter: WeightConverter
    first_parameter: str
    stored: dict[str, list[str]]
    """The stored names, by the converter's source pattern."""


def as_stored(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Parameters of the plain model as `save_pretrained` would store them."""
    return dict(revert_weight_conversion(model, tensors)) if tensors else {}


class BaseWeights:
    """Reads any part of any parameter or saved buffer of the plain model, by its name in memory."""

    def __init__(self, files: TensorFiles, model: PreTrainedModel) -> None:
        """`model` is the plain meta model, before adapters are added."""
        self.files = files
        self.parts: dict[str, list[StoredPart]] = {}
        self.conversions: dict[str, Conversion] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._model = model
        self._converted: dict[str, torch.Tensor] = {}

        state = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        converted: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for stored in sorted(files.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
            if name not in state and stored in state:
                name, pattern = stored, None
            if name in state and pattern is not None:
                converted[name][pattern].append(stored)
            elif name in state:
                self.shapes[name] = files.tensors[stored].shape
                self.parts[name] = [StoredPart(stored, whole(self.shapes[name]))]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name, sources in converted.items():
            self._add(Conversion(by_pattern[next(iter(sources))], name, sources))

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def read(self, name: str, box: Box | None = None) -> torch.Tensor:
        box = whole(self.shapes[name]) if box is None else box
        if name in self.conversions:
            if name not in self._converted:
                self._converted = self._convert(self.conversions[name], on_meta=False)
            return self._converted[name][box]
        first, *others = self.parts[name]
        if not others and first.stacked_dim is None:
            return self.files.read(first.stored, box)
        tensor = torch.empty(shape_of(box), dtype=self.files.tensors[first.stored].dtype)
        for stored_part in (first, *others):
            if common := overlap(stored_part.box, box):
                part = tuple(
                    s for dim, s in enumerate(within(stored_part.box, common)) if dim != stored_part.stacked_dim
                )
                tensor[within(box, common)] = self.files.read(stored_part.stored, part).view(shape_of(common))
        return tensor

    def parameters_by_stored(self) -> dict[str, tuple[str, ...]]:
        """For each stored tensor that the model loads, the parameters that it becomes."""
        parameters: dict[str, list[str]] = defaultdict(list)
        for name, parts in self.parts.items():
            for stored_part in parts:
                parameters[stored_part.stored].append(name)
        for name, conversion in self.conversions.items():
            for stored in (stored for names in conversion.stored.values() for stored in names):
                parameters[stored].append(name)
        return {stored: tuple(names) for stored, names in parameters.items()}

    def as_stored(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The reverse of `read`: whole parameters as the tensors of these files. An embedding may have grown."""
        stored = as_stored(self._model, {name: tensor for name, tensor in tensors.items() if name in self.conversions})
        for name, tensor in tensors.items():
            parts = self.parts.get(name, [])
            for stored_part in parts:
                part = tensor[stored_part.box] if len(parts) > 1 else tensor
                stored[stored_part.stored] = (
                    part if stored_part.stacked_dim is None else part.squeeze(stored_part.stacked_dim)
                )
        return stored

    def close(self) -> None:
        self._converted = {}
        self.files.close()

    def _add(self, conversion: Conversion) -> None:
        shapes = {name: tuple(tensor.shape) for name, tensor in self._convert(conversion, on_meta=True).items()}
        self.shapes |= shapes
        if parts := self._place(conversion):
            self.parts[conversion.first_parameter] = parts
        else:
            self.conversions |= dict.fromkeys(shapes, conversion)

    def _place(self, conversion: Conversion) -> list[StoredPart]:
        """Stacking and concatenating only move tensors into place, so those parameters can be read in parts."""
        operations = {type(operation): operation for operation in conversion.converter.operations}
        kinds = [type(operation) for operation in conversion.converter.operations]
        if kinds not in ([MergeModulelist], [Concatenate], [MergeModulelist, Concatenate]):
            return []
        rank = len(self.shapes[conversion.first_parameter])
        stack, join = (operations[k].dim % rank if k in operations else None for k in (MergeModulelist, Concatenate))
        if stack == join:
            return []
        parts, joined = [], 0
        for pattern in conversion.converter.source_patterns:
            names = conversion.stored.get(pattern, [])
            for index, stored in enumerate(names):
                shape, offset = list(self.files.tensors[stored].shape), [0] * rank
                if stack is not None:
                    shape.insert(stack, 1)
                    offset[stack] = index
                if join is not None:
                    offset[join] = joined
                    joined += shape[join] if stack is None or index == len(names) - 1 else 0
                parts.append(StoredPart(stored, box_at(tuple(offset), tuple(shape)), stack))
        return parts

    def _convert(self, conversion: Conversion, on_meta: bool) -> dict[str, torch.Tensor]:
        def load(stored: str) -> torch.Tensor:
            return torch.empty(self.files.tensors[stored].shape, device="meta") if on_meta else self.files.read(stored)

        converter = copy.deepcopy(conversion.converter)
        for pattern, names in conversion.stored.items():
            for stored in names:
                converter.add_tensor(conversion.first_parameter, stored, pattern, partial(load, stored))
        tensors = converter.convert(conversion.first_parameter, model=self._model, config=self._model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in tensors.items()}
