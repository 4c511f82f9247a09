"""Reads the trained model one parameter at a time: the checkpoint's values over the base's, with adapters merged in.

The model stays on the meta device. To merge a parameter, its PEFT layer is copied, given real values, and asked to
merge itself.
"""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from llmft.checkpoint.reader import Checkpoint
from llmft.errors import ExportError
from llmft.export.rounding import round_into
from llmft.export.serving import Serving
from llmft.model.adapters.lora import ADAPTER, require_no_code
from llmft.model.adapters.wrapper_names import class_that_fits
from llmft.model.loading.base import Base
from llmft.model.loading.initial_values import InitialValues
from llmft.model.loading.meta_model import build_meta_model, empty_base
from llmft.model.loading.structure import beside_the_language_model, is_within, token_tables
from llmft.types.shards import Shard


@dataclass(frozen=True)
class MergeInputs:
    """The base tensor and the adapters that merge into one tensor of the plain model, which has no adapters."""

    start: Tensor
    """The meta tensor under the adapters."""
    leaf: str
    """Its attribute name in its module, such as `weight`."""
    layers: tuple[nn.Module, ...]
    """PEFT's layers that change it, innermost first."""

    @property
    def identity(self) -> frozenset[int]:
        """A key that is equal for two tensors if they were one and the same throughout training."""
        adapters = (parameter for layer in self.layers for parameter in _adapter_parameters(layer).values())
        return frozenset(map(id, (self.start, *adapters)))


class TrainedModel:
    def __init__(self, checkpoint: Checkpoint, base: Base) -> None:
        identity = checkpoint.identity
        base = class_that_fits(base, checkpoint.weight_shapes)
        self.checkpoint = checkpoint
        self.base = base
        self.serving = Serving.of(checkpoint, base)
        require_no_code(identity.lora or {}, checkpoint.path)
        known = {field.name for field in dataclasses.fields(LoraConfig)}
        self.lora = identity.lora and LoraConfig(**{key: value for key, value in identity.lora.items() if key in known})
        self.meta = build_meta_model(base, self.lora, vocab_size=identity.vocab_size)
        self.plain = empty_base(base)
        """The base as transformers builds it, without adapters. It shows the tensors' names and which ones are tied."""
        # This is asked only for the rows of new tokens, which are not random, so any seed will do.
        self._initial = InitialValues(base, self.meta, 0, self.lora, None, identity.new_token_ids)

        state = self.meta.model.state_dict(keep_vars=True)
        self._names = {id(tensor): name for name, tensor in reversed(state.items())}
        saved = checkpoint.weight_shapes
        self._saved = {id(state[name]): name for name in saved if name in state}
        misfits = [name for name, shape in saved.items() if name not in state or state[name].shape != shape]
        unsaved = [name for name, tensor in state.items() if tensor.requires_grad and not self.is_saved(tensor)]
        # A trainable tensor may be absent from the checkpoint if it is the base's and was frozen: in a part outside
        # the language model, or anywhere in a pretrained base.
        towers = beside_the_language_model(self.plain)
        unsaved = [name for name in unsaved if not (name in self.meta.origins and is_within(name, towers))]
        misfits += [name for name in unsaved if not (base.pretrained and name in self.meta.origins)]
        if misfits:
            raise ExportError(
                f"{checkpoint.path} does not fit the model that its settings build here: {misfits[0]} is missing, "
                "unknown or of another shape. Export with the versions of transformers and peft that trained it."
            )

        self.vocab_size: int = self.meta.transformer.get_input_embeddings().weight.shape[0]
        old_size = self.plain.get_input_embeddings().weight.shape[0]
        self.is_grown = self.vocab_size > old_size
        self.new_rows = {*identity.new_token_ids, *range(old_size, self.vocab_size)}
        """The rows of the embedding and the head that did not start as the base's."""
        in_tables = {id(parameter) for table in token_tables(self.plain) for parameter in table.parameters()}
        self.table_names = [
            name for name, tensor in self.plain.state_dict(keep_vars=True).items() if id(tensor) in in_tables
        ]

    def is_saved(self, tensor: Tensor) -> bool:
        return id(tensor) in self._saved

    def value(self, tensor: Tensor) -> Tensor:
        """Returns the value that a meta tensor of the model had at the checkpoint, in fp32."""
        name = self._names[id(tensor)]
        weights = self.meta.weights
        origins = self.meta.origins.get(name, ())
        stored = next((origin for origin in origins if weights and origin in weights), None)
        if self.is_saved(tensor):
            value = self.checkpoint.read_weight(self._saved[id(tensor)])
        elif stored and not self._has_new_rows(stored):
            assert weights
            value = weights.read(stored)
        elif not tensor.is_meta:  # This is a buffer that the model computes.
            value = tensor.detach().clone()
        else:
            value = torch.empty(tensor.shape, dtype=torch.float32)
            self._initial.fill({name: Shard.of_whole(value)}, value.device)
        return value.float() if value.is_floating_point() else value

    def merge_inputs(self, plain_name: str) -> MergeInputs:
        """Follows a name of the plain model through PEFT's wrappers, collecting the adapter layers around it."""
        *path, leaf = plain_name.split(".")
        module: nn.Module = self.meta.transformer
        layers: list[nn.Module] = []
        for step in path:
            module = module.get_submodule(step)
            layers = []
            while True:
                if isinstance(module, ModulesToSaveWrapper):
                    module = module.modules_to_save[ADAPTER]
                elif isinstance(module, TrainableTokensWrapper):
                    module = module.token_adapter
                elif isinstance(module, BaseTunerLayer):
                    layers.insert(0, module)
                    module = module.get_submodule("base_layer")
                else:
                    break
        return MergeInputs(getattr(module, leaf), leaf, tuple(layer for layer in layers if _changes(layer, leaf)))

    def is_changed(self, plain_name: str) -> bool:
        merge_inputs = self.merge_inputs(plain_name)
        return bool(merge_inputs.layers) or self.is_saved(merge_inputs.start) or self._has_new_rows(plain_name)

    @torch.no_grad()
    def merged(self, plain_name: str) -> Tensor:
        """Returns the plain model's tensor of this `state_dict` key, with its adapters merged in, in fp32."""
        inputs = self.merge_inputs(plain_name)
        value = self.value(inputs.start)
        for layer in inputs.layers:
            values = {name: self.value(parameter) for name, parameter in _adapter_parameters(layer).items()}
            layer_copy: Any = copy.deepcopy(layer)
            layer_copy.load_state_dict(values, strict=False, assign=True)
            inner = layer_copy.get_base_layer()
            if isinstance(inner, nn.Linear):  # The config has one flag for all layers, but GPT-2 has Conv1D and Linear.
                layer_copy.fan_in_fan_out = False
            if has_lora_bias(layer):  # PEFT merges the weight and the bias together, so it needs both.
                for leaf in {"weight", "bias"} - {inputs.leaf}:
                    setattr(inner, leaf, nn.Parameter(torch.zeros(getattr(inner, leaf).shape)))
            setattr(inner, inputs.leaf, nn.Parameter(value))
            layer_copy.merge()
            value = getattr(inner, inputs.leaf).data
            setattr(inner, inputs.leaf, None)  # The copy has reference cycles, which would keep the tensor alive.
        return value

    def _has_new_rows(self, plain_name: str) -> bool:
        return bool(self.new_rows) and plain_name in self.table_names


def has_lora_bias(layer: nn.Module) -> bool:
    return bool(getattr(layer, "lora_bias", {}).get(ADAPTER))


def copy_finite(name: str, target: Tensor, value: Tensor, holds_update: bool = False) -> None:
    """Copies `value` into `target`. Refuses NaN and infinity, also where the cast to the target's dtype overflows.

    `holds_update` asks for stochastic rounding, for a base weight that training has moved, perhaps only a little.
    """
    copied = round_into(target, value) if holds_update else target.copy_(value)
    if not is_finite(copied):
        if not is_finite(value):
            raise ExportError(f"{name} holds values that are not finite. Export an earlier checkpoint.")
        raise ExportError(f"{name} has values that are too large for {target.dtype}. Use --dtype bfloat16 or float32.")


def is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(extreme.isfinite() for extreme in tensor.aminmax())


def _changes(layer: nn.Module, leaf: str) -> bool:
    """Returns whether merging this adapter layer changes the base layer's attribute `leaf`."""
    return leaf == getattr(layer, "parameter_name", "weight") or (leaf == "bias" and has_lora_bias(layer))


def _adapter_parameters(layer: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in layer.named_parameters() if not name.startswith("base_layer.")}
