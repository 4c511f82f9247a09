"""llmft's LoRA layer, which runs together with the layers that read the same input.

A model calls its query, key and value projections one after the other. The first call computes all three with
`low_rank.py`, and the other two only collect their outputs. So the model's code and its parameters stay as they are.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from llmft.model.adapters.low_rank import AdapterRows, Pair, Stack, run_layers, stacks_of
from llmft.model.kernels import Kernels

_MOST_PLANS = 64  # a job's microbatches may hold ever new sets of adapters


class FusedLora(lora.Linear):
    def __init__(self, layer: nn.Module, name: str, config: LoraConfig, **kwargs: Any) -> None:
        # The config has one `fan_in_fan_out` flag for all layers, and GPT-2's Conv1D layers set it.
        layer_config = copy.copy(config)
        layer_config.fan_in_fan_out = False
        super().__init__(layer, name, config=layer_config, **kwargs)
        self.siblings: Siblings | None = None
        """`fuse_lora` sets this, unless the layer needs PEFT's own forward."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.siblings is None or args or kwargs or torch.compiler.is_compiling():
            return super().forward(x, *args, **kwargs)
        names = self.active_adapters
        if len(names) != 1 or names[0] not in self.r or self.merged or self.disable_adapters:
            return super().forward(x)
        return self.siblings.output_of(self, x, AdapterRows({names[0]: slice(None)}))

    @property
    def is_plain_lora_on_a_frozen_layer(self) -> bool:
        base = self.base_layer
        is_linear = type(base) is nn.Linear or getattr(base, "is_plain_linear", False)
        is_frozen = not any(parameter.requires_grad for parameter in base.parameters())
        return is_linear and is_frozen and not self.lora_variant and not any(self.lora_bias.values())

    def pair(self, place: int, adapter: str) -> Pair:
        dropout = getattr(self.lora_dropout[adapter], "p", 0.0) if self.training else 0.0
        down = self.lora_A[adapter]
        up = self.lora_B[adapter]
        return Pair(place, adapter, down, up, self.r[adapter], self.scaling[adapter], dropout)


def fuse_lora(transformer: nn.Module, kernels: Kernels, shared_inputs: Iterable[tuple[str, ...]] = ()) -> None:
    """Call this once the base is quantised and frozen. `shared_inputs` names the layers that read the same tensor."""
    layers = {
        name: module
        for name, module in transformer.named_modules()
        if isinstance(module, FusedLora) and module.is_plain_lora_on_a_frozen_layer
    }
    groups = [[layers.pop(name) for name in names if name in layers] for names in shared_inputs]
    for group in (*groups, *([layer] for layer in layers.values())):
        siblings = Siblings(group, kernels)
        for layer in group:
            layer.siblings = siblings


class Siblings:
    """Adapted layers that read the same input, in the order in which the model calls them."""

    def __init__(self, layers: list[FusedLora], kernels: Kernels) -> None:
        self._layers = layers
        self._kernels = kernels
        self._plans: dict[tuple[FusedLora, bool, tuple[str, ...]], tuple[list[FusedLora], list[Stack]]] = {}
        self._waiting: dict[FusedLora, tuple[Tensor, int, Tensor]] = {}
        """For each layer that has run ahead of its call: the input, that tensor's version, and the output."""

    def output_of(self, layer: FusedLora, x: Tensor, rows: AdapterRows) -> Tensor:
        """The layer must have at least one of the adapters in `rows`."""
        if waiting := self._waiting.pop(layer, None):
            expected_input, version, output = waiting
            if x is expected_input and x._version == version:
                return output
        layers, stacks = self._plan(layer, tuple(rows.slices))
        first_output, *others = run_layers(x, [other.base_layer for other in layers], stacks, rows, self._kernels)
        self._waiting = {other: (x, x._version, output) for other, output in zip(layers[1:], others, strict=True)}
        return first_output

    def _plan(self, first: FusedLora, adapters: tuple[str, ...]) -> tuple[list[FusedLora], list[Stack]]:
        """The layers from `first` on that have any of these adapters, and the stacks of their factors."""
        key = (first, first.training, adapters)
        if key not in self._plans:
            if len(self._plans) == _MOST_PLANS:
                self._plans.clear()
            following = self._layers[self._layers.index(first) :]
            layers = [layer for layer in following if not layer.r.keys().isdisjoint(adapters)]
            pairs = [
                layer.pair(place, adapter)
                for place, layer in enumerate(layers)
                for adapter in adapters
                if adapter in layer.r
            ]
            self._plans[key] = layers, stacks_of(pairs, self._kernels.stacks_adapters)
        return self._plans[key]
