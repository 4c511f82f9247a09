"""Maps the tensors on disk to the model's parameters, and back.

They differ for many models: Mixtral stores each expert separately and fuses them in memory, and GPT-2 drops a prefix.
Only this file uses transformers' internal conversion tables, and `tests/model/loading/test_weights.py` pins what it
needs from them.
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
from llmft.types.shards import Box, box_at, overlap, shape_of, whole, within


@dataclass(frozen=True)
class StoredPart:
    """Where one stored tensor lies in a parameter: it is `parameter[box]`.

    If the parameter stacks several stored tensors, the box has size 1 along `stacked_dim`, and the stored tensor lacks
    that dimension.
    """

    stored: str
    """The tensor's name in the files."""
    box: Box
    stacked_dim: int | None = None


@dataclass(frozen=True)
class Conversion:
    """A group of stored tensors, and the transformers converter that turns them into one or more parameters."""

    converter: WeightConverter
    first_parameter: str
    stored: dict[str, list[str]]
    """The stored names, by the converter's source pattern."""


def as_stored(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Converts parameters of the plain model to the tensors that `save_pretrained` would store."""
    return dict(revert_weight_conversion(model, tensors)) if tensors else {}


class BaseWeights:
    """Reads any part of any parameter or saved buffer of the plain model, by its name in memory."""

    def __init__(self, files: TensorFiles, model: PreTrainedModel) -> None:
        """`model` is the plain meta model, before adapters are added."""
        self.files = files
        self.parts: dict[str, list[StoredPart]] = {}
        """The parameters that are stored tensors placed side by side. A rank reads only the box that it needs."""
        self.conversions: dict[str, Conversion] = {}
        """The other parameters, which are converted whole before a box is cut from them."""
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._model = model
        self._converted: dict[str, torch.Tensor] = {}

        state = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        sources_by_parameter: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for stored in sorted(files.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
            if name not in state and stored in state:
                name = stored
                pattern = None
            if name in state and pattern is not None:
                sources_by_parameter[name][pattern].append(stored)
            elif name in state:
                self.shapes[name] = files.tensors[stored].shape
                self.parts[name] = [StoredPart(stored, whole(self.shapes[name]))]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name, sources in sources_by_parameter.items():
            self._add(Conversion(by_pattern[next(iter(sources))], name, sources))

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def leave_out(self, name: str) -> None:
        self.shapes.pop(name, None)
        self.parts.pop(name, None)

    def read(self, name: str, box: Box | None = None) -> torch.Tensor:
        box = whole(self.shapes[name]) if box is None else box
        if name in self.conversions:
            if name not in self._converted:
                self._converted = self._convert(self.conversions[name], on_meta=False)
            return self._converted[name][box]
        first, *others = self.parts[name]
        if not others and first.stacked_dim is None:
            return self.files.read(first.stored, box)
        tensor = torch.empty(shape_of(box), dtype=self.files.read_dtype(first.stored))
        for part in (first, *others):
            if shared_box := overlap(part.box, box):
                in_part = within(part.box, shared_box)
                in_stored = tuple(side for dim, side in enumerate(in_part) if dim != part.stacked_dim)
                tensor[within(box, shared_box)] = self.files.read(part.stored, in_stored).view(shape_of(shared_box))
        return tensor

    def parameters_by_stored(self) -> dict[str, tuple[str, ...]]:
        """For each stored tensor that the model loads, the parameters that it becomes."""
        parameters: dict[str, list[str]] = defaultdict(list)
        for name, parts in self.parts.items():
            for part in parts:
                parameters[part.stored].append(name)
        for name, conversion in self.conversions.items():
            for stored_names in conversion.stored.values():
                for stored in stored_names:
                    parameters[stored].append(name)
        return {stored: tuple(names) for stored, names in parameters.items()}

    def as_stored(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The reverse of `read`: turns whole parameters into these files' tensors. An embedding may have grown."""
        stored = as_stored(self._model, {name: tensor for name, tensor in tensors.items() if name in self.conversions})
        for name, tensor in tensors.items():
            parts = self.parts.get(name, [])
            for part in parts:
                value = tensor[part.box] if len(parts) > 1 else tensor
                stored[part.stored] = value if part.stacked_dim is None else value.squeeze(part.stacked_dim)
        return stored

    def close(self) -> None:
        self._converted = {}
        self.files.close()

    def _add(self, conversion: Conversion) -> None:
        shapes = {name: tuple(tensor.shape) for name, tensor in self._convert(conversion, on_meta=True).items()}
        self.shapes |= shapes
        if parts := self._stored_parts(conversion):
            self.parts[conversion.first_parameter] = parts
        else:
            self.conversions |= dict.fromkeys(shapes, conversion)

    def _stored_parts(self, conversion: Conversion) -> list[StoredPart]:
        """Where each stored tensor lies in the parameter. Empty if the conversion does more than stack and concatenate.

        Mixtral's `gate_up_proj` stacks the experts along dimension 0, and concatenates `w1` and `w3` along dimension 1.
        With two experts whose matrices are 8 x 4, the parameter is 2 x 16 x 4:

            experts.0.w1 is [0:1, 0:8, 0:4]     experts.0.w3 is [0:1, 8:16, 0:4]
            experts.1.w1 is [1:2, 0:8, 0:4]     experts.1.w3 is [1:2, 8:16, 0:4]
        """
        operations = {type(operation): operation for operation in conversion.converter.operations}
        kinds = [type(operation) for operation in conversion.converter.operations]
        if kinds not in ([MergeModulelist], [Concatenate], [MergeModulelist, Concatenate]):
            return []
        ndim = len(self.shapes[conversion.first_parameter])
        dims = {kind: operation.dim % ndim for kind, operation in operations.items()}
        stack_dim = dims.get(MergeModulelist)
        concat_dim = dims.get(Concatenate)
        if stack_dim == concat_dim:
            return []
        parts = []
        concat_offset = 0
        for pattern in conversion.converter.source_patterns:
            names = conversion.stored.get(pattern, [])
            for index, stored in enumerate(names):
                shape = list(self.files.tensors[stored].shape)
                offset = [0] * ndim
                if stack_dim is not None:
                    shape.insert(stack_dim, 1)
                    offset[stack_dim] = index
                if concat_dim is not None:
                    offset[concat_dim] = concat_offset
                    # The tensors of one stack share an offset, so it advances only after the last of them.
                    if stack_dim is None or index == len(names) - 1:
                        concat_offset += shape[concat_dim]
                parts.append(StoredPart(stored, box_at(tuple(offset), tuple(shape)), stack_dim))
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
