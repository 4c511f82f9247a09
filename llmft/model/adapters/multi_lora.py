"""Puts several LoRA adapters on one base, and sends each token of a microbatch through its own adapter.

The first part of this file builds the joint model, and maps each adapter's parameters to the names that they have when
the adapter trains alone, in its solo run. The second part, `AdapterSwitch`, routes the tokens. A microbatch keeps each
adapter's tokens together in one span, so an adapted layer only has to know where the spans end:

    tokens      a a a a a b b b c c c c      the frozen weight multiplies all of them at once
    adapter     0 0 0 0 0 1 1 1 3 3 3 3      each adapter multiplies its own

For this, every adapted layer must see the microbatch's tokens in order, which `layout/joint_model.py` checks on a tiny
model. A microbatch with only one adapter's tokens does not need that: its adapter is simply made PEFT's active one.
"""

import copy
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners import lora
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from llmft.errors import LayoutError, RecipeError, first_line
from llmft.model.adapters.fused_lora import FusedLora
from llmft.model.adapters.lora import ADAPTER
from llmft.model.adapters.low_rank import AdapterRows
from llmft.model.forward.experts import GroupedExperts
from llmft.model.forward.token_spans import current_excerpt
from llmft.types.microbatch import AdapterSpan, Microbatch

_ADAPTER_IN_A_NAME = re.compile(r"\.llmft_adapter_(\d+)\b")
_PEFT_LAYERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)


def peft_name(adapter: int) -> str:
    return f"llmft_adapter_{adapter}"


def adapter_in(name: str) -> int | None:
    """The index of the adapter that the named parameter or module belongs to, or None if it belongs to the base."""
    match = _ADAPTER_IN_A_NAME.search(name)
    return int(match[1]) if match else None


def add_all(transformer: PreTrainedModel, configs: Sequence[LoraConfig]) -> PeftModel:
    """Adds one adapter for each config. Each config must be as PEFT has resolved it for that adapter alone."""
    model: Any = None
    try:
        with warnings.catch_warnings(action="ignore"):
            for adapter, config in enumerate(map(copy.deepcopy, configs)):
                if model is None:
                    model = get_peft_model(transformer, config, peft_name(adapter))
                else:
                    model.add_adapter(peft_name(adapter), config)
    except (ValueError, TypeError) as error:
        problem = first_line(error)
        raise RecipeError(f"model.lora.args: these adapters need separate jobs. {problem:.300}") from None
    for name, layer in model.named_modules():
        if isinstance(layer, AuxiliaryTrainingWrapper | LoraLayer) and _mixes_kinds(layer):
            raise RecipeError(
                f"model.lora.args.modules_to_save: one adapter trains {name.removeprefix('base_model.model.')} in "
                "full, and LoRA reaches into it too. Use one of the two ways for that layer, or separate jobs."
            )
        # This is a snapshot of the original rows, which only PEFT's unmerge reads.
        getattr(layer, "trainable_tokens_original", {}).clear()
    return model


def _mixes_kinds(layer: Any) -> bool:
    """Whether a LoRA layer holds a fully trained one, or the other way round."""
    other = LoraLayer if isinstance(layer, AuxiliaryTrainingWrapper) else AuxiliaryTrainingWrapper
    return any(isinstance(inner, other) for inner in layer.modules())


def adopt_solo_parameters(joint: nn.Module, adapter: int, solo: nn.Module) -> dict[str, str]:
    """Gives an adapter's parameters the dtype and `requires_grad` that they have in its solo model.

    Returns a map from their names in the joint model to their names in the solo model.
    """
    in_solo = _by_role(solo, ADAPTER)
    in_joint = _by_role(joint, peft_name(adapter))
    shapes = {role: parameter.shape for role, (_, parameter) in in_joint.items()}
    solo_shapes = {role: parameter.shape for role, (_, parameter) in in_solo.items()}
    if differing := sorted(role for role in shapes | solo_shapes if shapes.get(role) != solo_shapes.get(role)):
        raise RecipeError(
            f"model.lora.args: beside the other adapters, PEFT builds {differing[0][0]} differently than it does "
            "alone. Give this adapter a job of its own."
        )
    for role, (_, parameter) in in_joint.items():
        _, solo_parameter = in_solo[role]
        parameter.data = parameter.data.to(solo_parameter.dtype)
        parameter.requires_grad_(solo_parameter.requires_grad)
    return {name: in_solo[role][0] for role, (name, _) in in_joint.items()}


def _by_role(model: nn.Module, adapter_name: str) -> dict[tuple[str, str], tuple[str, nn.Parameter]]:
    """One adapter's names and parameters, keyed by what they adapt. Other adapters' wrappers do not change the key."""
    adapted = {name: layer.parameter_name for name, layer in model.named_modules() if isinstance(layer, ParamWrapper)}
    found = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if adapter_name in (parts := name.split(".")):
            place = ".".join(part for part in parts if part not in (adapter_name, "base_layer"))
            found[place, adapted.get(name.partition(".lora_")[0], "")] = name, parameter
    return found


class AdapterSwitch:
    """Replaces the forward of every PEFT layer with one that sends each token through its own adapter."""

    def __init__(self, transformer: nn.Module, mixes: bool, base_has_dropout: bool = False) -> None:
        """Call this after the layers' forwards have been replaced, and before the layers are split or wrapped."""
        self.mixes = mixes
        """Whether several adapters' tokens may share a microbatch."""
        self.base_has_dropout = base_has_dropout
        self.in_use: tuple[int, ...] = (0,)
        """The adapters for which any rank has examples in the current passes."""
        self.sequence_part = (0, 1)
        """Under sequence parallelism, which part of the tokens this rank has between blocks, and of how many parts."""
        self._layers = {layer: _AdaptedLayer(layer) for layer in _outermost_peft_layers(transformer)}
        self.adapters = sorted(_adapters_of(transformer))
        self._spans: tuple[AdapterSpan, ...] = ()
        self._shape = (0, 0)
        self._owners = np.zeros(0, np.int64)
        """The adapter of each position of the flattened rows."""
        self._rows: dict[tuple[tuple[int, int], ...], AdapterRows] = {}
        """The microbatch's rows as its layers have seen them, by each adapter's count of tokens."""
        for module, layer in self._layers.items():
            module.forward = partial(self._forward, layer)

    def select(self, microbatch: Microbatch) -> None:
        """Call this before a microbatch's forward, and again before its backward, which may recompute the forward."""
        rows, width = microbatch.input_ids.shape[:2]
        self._shape = (rows, width)
        # Under context parallelism, an adapter's tokens may all be on other ranks.
        spans = tuple(span for span in microbatch.spans if span.positions)
        self._spans = spans or (AdapterSpan(self.in_use[0], rows * width, len(microbatch.labels), 0),)
        self._rows = {}
        self._owners = np.repeat([span.adapter for span in self._spans], [span.positions for span in self._spans])
        for layer in self._layers.values():
            layer.activate(self._spans[0].adapter)

    def select_one(self) -> None:
        """Prepares for a pass of any shape in which every token belongs to the adapter that is in use."""
        self._spans = (AdapterSpan(self.in_use[0], 0, 0, 0),)
        for layer in self._layers.values():
            layer.activate(self.in_use[0])

    def over_head(self, score: Callable[..., Tensor], head: Any, rows: Tensor, labels: Tensor) -> Tensor:
        """Computes `score(head, rows, labels)`, with each row going through its own adapter's head."""
        if (layer := self._layers.get(head)) is None:
            return score(head, rows, labels)
        spans = [span for span in self._spans if span.predictions]
        counts = [span.predictions for span in spans]
        parts = zip(spans, rows.split(counts), labels.split(counts), strict=True)
        return self._in_the_graph(
            layer, torch.cat([score(layer.seen_by(span.adapter), *inputs) for span, *inputs in parts])
        )

    @torch.compiler.disable  # the spans differ from one microbatch to the next
    def _forward(self, layer: "_AdaptedLayer", *args: Any, **kwargs: Any) -> Any:
        shape = self._shape
        counts = {span.adapter: span.positions for span in self._spans}
        if len(counts) > 1 and (excerpt := current_excerpt()):
            shape = excerpt.shape
            counts = _counted(self._owners[excerpt.places])
        if len(counts) == 1 or layer.adapters.isdisjoint(counts):
            return self._in_the_graph(layer, layer.run_as(next(iter(counts)), *args, **kwargs))
        x = args[0] if args else next(iter(kwargs.values()))
        leading, counts = self._tokens_of(x, shape, counts, layer)
        if len(args) == 1 and not kwargs and layer.is_plain_lora and len(leading) == x.ndim - 1:
            return self._in_the_graph(layer, layer.run_by_rows(x, self._rows_for(counts)))
        if isinstance(layer.original_forward, GroupedExperts):
            tokens_of = {name: rows for name, rows in self._rows_for(counts).slices.items() if name in layer.names}
            return self._in_the_graph(layer, layer.original_forward(*args, **kwargs, tokens_of=tokens_of))
        return self._in_the_graph(layer, layer.run_in_turn(leading, counts, args, kwargs))

    def _rows_for(self, counts: dict[int, int]) -> AdapterRows:
        key = tuple(counts.items())
        if key not in self._rows:
            slices = starmap(slice, pairwise(accumulate(counts.values(), initial=0)))
            self._rows[key] = AdapterRows(dict(zip(map(peft_name, counts), slices, strict=True)))
        return self._rows[key]

    def _tokens_of(
        self, x: Tensor, shape: tuple[int, int], counts: dict[int, int], layer: "_AdaptedLayer"
    ) -> tuple[tuple[int, ...], dict[int, int]]:
        """The leading dimensions of a layer's input that run over tokens, and how many tokens each adapter has."""
        rows, width = shape
        part, parts = self.sequence_part
        for leading in ((rows, width), (rows * width,)):
            if x.shape[: len(leading)] == leading:
                return leading, counts
        for leading in ((rows, width // parts), (rows * width // parts,)):
            if x.shape[: len(leading)] == leading:
                return leading, _counted(self._owners.reshape(rows, parts, -1)[:, part])
        raise LayoutError(
            f"an adapted {type(layer.module).__name__} gets a tensor of shape {tuple(x.shape)}, in which the adapters' "
            "tokens cannot be told apart. Leave that layer out of model.lora.args, or use separate jobs."
        )

    def _in_the_graph(self, layer: "_AdaptedLayer", output: Any) -> Any:
        """Keeps the layer in the autograd graph, even on a rank that has no example for its adapters.

        Backward must reach the same layers on every rank, or the ranks would differ in their collectives.
        """
        if isinstance(output, tuple):
            return tuple(self._in_the_graph(layer, item) for item in output)
        is_left_out = isinstance(output, Tensor) and output.is_floating_point() and not output.requires_grad
        if is_left_out and torch.is_grad_enabled() and not layer.adapters.isdisjoint(self.in_use):
            # The product saves a tensor for backward, so the block is recomputed too.
            return output * output.new_ones((), requires_grad=True)
        return output


class _AdaptedLayer:
    """One of PEFT's layers, together with any PEFT layers nested inside it."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.original_forward = module.forward
        self._adapters_by_part = {
            part: _adapters_of(part) for part in module.modules() if isinstance(part, _PEFT_LAYERS)
        }
        self.adapters = self._adapters_by_part[module]
        self.names = set(map(peft_name, self.adapters))
        self._active: int | None = None
        self.is_plain_lora = isinstance(module, lora.Linear) and not module.lora_variant

    def activate(self, adapter: int) -> None:
        """Sets the active adapter directly, because PEFT's `set_adapter` would also freeze the other adapters."""
        if adapter != self._active:
            self._active = adapter
            for part, adapters in self._adapters_by_part.items():
                part._active_adapter = [peft_name(adapter)] if adapter in adapters else []

    def run_as(self, adapter: int, /, *args: Any, **kwargs: Any) -> Any:
        self.activate(adapter)
        return self.original_forward(*args, **kwargs)

    def seen_by(self, adapter: int) -> Any:
        """This layer as one adapter sees it. That is a plain module where possible, since a plain head is faster."""
        if isinstance(self.module, ModulesToSaveWrapper):
            has_copy = adapter in self.adapters
            return self.module.modules_to_save[peft_name(adapter)] if has_copy else self.module.original_module
        if isinstance(self.module, lora.Linear) and adapter not in self.adapters:
            return self.module.base_layer
        return partial(self.run_as, adapter)

    def run_by_rows(self, x: Tensor, rows: AdapterRows) -> Tensor:
        """Runs the frozen layer once on all rows, and each adapter on its own rows."""
        layer = self.module
        if isinstance(layer, FusedLora) and layer.siblings and not self.names.isdisjoint(rows.slices):
            return layer.siblings.output_of(layer, x, rows)
        output = layer.base_layer(x)
        sizes = [span.stop - span.start for span in rows.slices.values()]
        pieces = []
        inputs = x.flatten(0, -2).split(sizes)
        outputs = output.flatten(0, -2).split(sizes)
        for name, span_input, span_output in zip(rows.slices, inputs, outputs, strict=True):
            if name in self.names:
                down, up = layer.lora_A[name], layer.lora_B[name]
                change = up(down(layer.lora_dropout[name](span_input.to(down.weight.dtype)))) * layer.scaling[name]
                span_output = (span_output + change).to(span_output.dtype)
            pieces.append(span_output)
        return torch.cat(pieces).view(output.shape)

    def run_in_turn(
        self, leading: tuple[int, ...], counts: dict[int, int], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs PEFT's forward once for each adapter. DoRA, embeddings, routers and fully trained copies need this."""
        dim = len(leading) - 1
        sizes = list(counts.values())

        def cut(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.shape[: len(leading)] == leading):
                return [value] * len(sizes)
            return (value.flatten(0, 1)[None] if dim else value).split(sizes, dim)

        def join(pieces: Any) -> Any:
            if isinstance(pieces[0], tuple):
                return tuple(map(join, zip(*pieces, strict=True)))
            if pieces[0].shape[: dim + 1] != (*[1] * dim, sizes[0]):  # a router flattens its tokens
                return torch.cat(pieces)
            return torch.cat(pieces, dim).reshape(*leading, *pieces[0].shape[dim + 1 :])

        cut_args = list(map(cut, args))
        cut_kwargs = {name: cut(value) for name, value in kwargs.items()}
        outputs = [
            self.run_as(
                adapter, *(arg[i] for arg in cut_args), **{name: values[i] for name, values in cut_kwargs.items()}
            )
            for i, adapter in enumerate(counts)
        ]
        return join(outputs)


def _counted(owners: NDArray[np.int64]) -> dict[int, int]:
    """Counts the tokens of each adapter that has any."""
    return {adapter: count for adapter, count in enumerate(np.bincount(owners.ravel()).tolist()) if count}


def _outermost_peft_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(child, _PEFT_LAYERS) else _outermost_peft_layers(child)


def _adapters_of(layer: nn.Module) -> set[int]:
    names = (name for name, _ in layer.named_parameters(remove_duplicate=False))
    return {adapter for name in names if (adapter := adapter_in(name)) is not None}
