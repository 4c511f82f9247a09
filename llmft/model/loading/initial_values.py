"""Gives each parameter its starting value: from saved weights, from the base, or from a seeded initialisation.

A random value depends on the seed and on the parameter's name, never on the layout.
"""

import copy
import hashlib
import math
import re
from functools import lru_cache
from itertools import count
from typing import Any, Protocol

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from llmft.errors import ModelError
from llmft.model.adapters.lora import ADAPTER
from llmft.model.loading import nf4
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import MetaModel, empty_base
from llmft.model.loading.nf4 import Nf4Experts
from llmft.model.loading.structure import SCORE_LAYER, block_list, token_tables
from llmft.types.shards import Box, Shard, overlap, shape_of, whole, within

_ROWS_AT_ONCE = 4096
_ELEMENTS_AT_ONCE = 1 << 26


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


class SavedWeights(Protocol):
    """Whole tensors from a PEFT adapter or a checkpoint, by the names of the model's parameters."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> Tensor: ...


class InitialValues:
    """Fills parameters from the base, saved weights or a seeded initialisation.

    Create this before the model is sharded, because it records the whole shapes.
    """

    def __init__(
        self,
        base: Base,
        meta: MetaModel,
        seed: int,
        lora: LoraConfig | None,
        saved: SavedWeights | None,
        new_token_ids: list[int],
    ) -> None:
        self._meta = meta
        self._seed = seed
        self._lora = lora
        self._shapes = {name: tuple(p.shape) for name, p in meta.model.named_parameters(remove_duplicate=False)}
        self._modules: dict[str, Any] = dict(meta.model.named_modules(remove_duplicate=False))
        self._saved = saved
        self._stored: Any = meta.weights or _RandomWeights(base, seed)
        self._new_token_ids = new_token_ids
        in_tables = {parameter for table in token_tables(meta.transformer) for parameter in table.parameters()}
        self._tables = {
            origin
            for name, parameter in meta.model.named_parameters()
            if parameter in in_tables
            for origin in meta.origins.get(name, ())
        }
        self._mean_rows: dict[str, Tensor] = {}

    @torch.no_grad()
    def fill(self, shards: dict[str, Shard], device: torch.device) -> None:
        """Reads or computes this rank's pieces of every parameter, and loads the buffers that the base saved."""
        for name, shard in shards.items():
            layer = self._modules[name.rpartition(".")[0]]
            # A quantised weight is two parameters, codes and scales. Both are filled when the codes come up.
            if isinstance(layer, nf4.Nf4Linear) and not name.endswith(".bias"):
                if name.endswith(".codes"):
                    self._fill_quantized(layer, shard, shards[name.removesuffix("codes") + "scales"], device)
                continue
            stem, _, part = name.rpartition(".")[2].rpartition("_")
            if part in ("codes", "scales") and (experts := vars(layer).get("nf4", {}).get(stem)):
                if part == "codes":
                    self._fill_experts(experts, shard, shards[name.removesuffix("codes") + "scales"], device)
                continue
            for piece in shard.pieces:
                piece.data.copy_(self._value(name, piece.box))
        for name, buffer in self._meta.model.named_buffers():
            stored = next((origin for origin in self._meta.origins.get(name, ()) if origin in self._stored), None)
            if stored and buffer.numel():  # an empty buffer is a placeholder for another pipeline stage's embedding
                buffer.copy_(self._stored.read(stored))
        self._stored.close()

    def replaced_base_weights(self) -> set[str]:
        """The frozen parameters for which the saved adapter has other values than the base.

        PEFT saves a frozen embedding along with an adapter that resized or targeted it.
        """
        frozen = [name for name, parameter in self._meta.model.named_parameters() if not parameter.requires_grad]
        replaced = set()
        for name in frozen:
            if self._saved and name in self._saved and name in self._meta.origins:
                saved = self._saved.read(name)
                in_base = self._from_base(self._meta.origins[name], whole(saved.shape), saved.shape)
                if not torch.equal(saved, in_base.to(saved.dtype)):
                    replaced.add(name)
        return replaced

    def _value(self, name: str, box: Box) -> Tensor:
        if self._saved and name in self._saved:
            return self._saved.read(name)[box]
        if name in self._meta.origins:
            return self._from_base(self._meta.origins[name], box, self._shapes[name])
        return self._adapter_value(name)[box]

    def _from_base(self, origin: tuple[str, ...], box: Box, shape: tuple[int, ...]) -> Tensor:
        """Reads a box of a base weight. In the embedding and the head, each new token's row is the mean row."""
        if origin == (f"{SCORE_LAYER}.weight",) and origin[0] not in self._stored:
            return torch.zeros(shape_of(box))  # so that a new head's noise does not reach the pretrained layers
        name = next(name for name in origin if name in self._stored)
        if name not in self._tables or not self._new_token_ids:
            return self._stored.read(name, box)
        value = torch.empty(shape_of(box))
        if stored_box := overlap(whole(self._stored.shapes[name]), box):
            value[within(box, stored_box)] = self._stored.read(name, stored_box)
        new_rows = sorted({*self._new_token_ids, *range(self._stored.shapes[name][0], shape[0])})
        local_rows = [row - box[0].start for row in new_rows if box[0].start <= row < box[0].stop]
        if local_rows:
            value[local_rows] = self._mean_row(name)[box[1:]]
        return value

    def _mean_row(self, name: str) -> Tensor:
        """A new token starts as the mean of the old ones, so that it takes almost no probability from them."""
        if name not in self._mean_rows:
            rows, *rest = self._stored.shapes[name]
            old_rows = min(rows, *self._new_token_ids)
            sums = []
            for start in range(0, old_rows, _ROWS_AT_ONCE):
                box = (slice(start, min(start + _ROWS_AT_ONCE, old_rows)), *whole(tuple(rest)))
                sums.append(self._stored.read(name, box).double().sum(0))
            self._mean_rows[name] = torch.stack(sums).sum(0) / old_rows
        return self._mean_rows[name].float()

    def _base_weight(self, layer_name: str) -> Tensor:
        """The whole base weight under an adapter, as training sees it: after quantisation, if there is any."""
        layer = self._modules[f"{layer_name}.base_layer"]
        if not isinstance(layer, nf4.Nf4Linear):
            name = f"{layer_name}.base_layer.weight"
            return self._value(name, whole(self._shapes[name])).float()
        rows, code_columns = self._shapes[f"{layer_name}.base_layer.codes"]
        weight = nf4.decode(*nf4.encode(self._rows_of(layer, whole((rows, code_columns)))), layer.dtype)
        weight = weight.view(rows * layer.rows_joined, -1).float()
        return weight.T if layer.is_transposed else weight

    def _adapter_value(self, name: str) -> Tensor:
        """Initialises a whole adapter parameter by PEFT's rules, from a generator that is seeded with its name."""
        match = re.fullmatch(rf"(.+)\.(\w+)\.{ADAPTER}(\.weight|\.bias)?", name)
        if not match or not self._lora:
            raise ModelError(f"{name} is neither in the base model's files nor part of an adapter.")
        layer_name, part, suffix = match.groups()
        layer = self._modules[layer_name]
        shape = self._shapes[name]
        method = self._lora.init_lora_weights
        generator = torch.Generator().manual_seed(seed_of(self._seed, name))
        if part == "trainable_tokens_delta":
            table = f"{layer_name}.base_layer.weight"
            rows = [(slice(i, i + 1), slice(0, shape[1])) for i in layer.token_indices[ADAPTER]]
            return torch.cat([self._value(table, row) for row in rows])
        if part == "lora_magnitude_vector":
            return self._magnitude(layer_name, layer).view(shape)
        if part.startswith("lora_embedding"):
            return torch.zeros(shape) if part.endswith("A") and method else torch.randn(shape, generator=generator)
        if method == "orthogonal" and suffix == ".weight":
            return self._orthogonal(layer_name, part, shape, generator)
        if part == "lora_B" and method:
            return torch.zeros(shape)
        if method == "gaussian":
            return torch.randn(shape, generator=generator) / layer.r[ADAPTER]
        bound = math.prod(shape[1:] or (layer.r[ADAPTER],)) ** -0.5  # nn.Linear's default, as in PEFT
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    def _orthogonal(self, layer_name: str, part: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """A and B span the two halves of one orthogonal basis, so that both are random and their product is zero."""
        lora_rank = shape[0] if part == "lora_A" else shape[1]
        layer_generator = torch.Generator().manual_seed(seed_of(self._seed, layer_name))
        basis = torch.linalg.qr(torch.randn(lora_rank, lora_rank, generator=layer_generator)).Q
        if part == "lora_A":
            return basis[0::2].T @ torch.randn(lora_rank // 2, shape[1], generator=generator) / 10
        return torch.randn(shape[0], lora_rank // 2, generator=generator) @ basis[1::2] / 10

    def _magnitude(self, layer_name: str, layer: LoraLayer) -> Tensor:
        """DoRA's magnitude vector starts as the norm of each output's adapted weight."""
        is_embedding = ADAPTER in layer.lora_embedding_A
        if is_embedding:
            names = [f"{layer_name}.lora_embedding_{side}.{ADAPTER}" for side in "AB"]
        else:
            names = [f"{layer_name}.lora_{side}.{ADAPTER}.weight" for side in "AB"]
        down, up = map(self._adapter_value, names)
        weight = self._base_weight(layer_name)
        weight = weight.T if is_embedding or layer.fan_in_fan_out else weight
        return (weight.flatten(1) + layer.scaling[ADAPTER] * up.flatten(1) @ down.flatten(1)).norm(dim=1)

    def _rows_of(self, layer: nf4.Nf4Linear, box: Box) -> Tensor:
        """The unquantised weights for a box of a layer's codes. Each byte of the codes holds two weights."""
        joined = layer.rows_joined
        rows = slice(box[0].start * joined, box[0].stop * joined)
        columns = slice(box[1].start * 2 // joined, box[1].stop * 2 // joined)
        part = self._stored.read(layer.origin[0], (columns, rows) if layer.is_transposed else (rows, columns))
        return (part.T if layer.is_transposed else part).to(layer.dtype).reshape(shape_of(box)[0], -1)

    def _fill_quantized(self, layer: nf4.Nf4Linear, codes: Shard, scales: Shard, device: torch.device) -> None:
        for code_piece, scale_piece in zip(codes.pieces, scales.pieces, strict=True):
            new_codes, new_scales = nf4.encode(self._rows_of(layer, code_piece.box).to(device))
            code_piece.data.copy_(new_codes)
            scale_piece.data.copy_(new_scales)

    def _fill_experts(self, weight: Nf4Experts, codes: Shard, scales: Shard, device: torch.device) -> None:
        """Quantises a few experts at a time, since all of a layer's experts may not fit in memory in 16 bits."""
        for code_piece, scale_piece in zip(codes.pieces, scales.pieces, strict=True):
            experts, rows, code_columns = code_piece.box
            at_once = max(_ELEMENTS_AT_ONCE // (2 * code_piece.data.shape[1:].numel()), 1)
            chunks = zip(code_piece.data.split(at_once), scale_piece.data.split(at_once), strict=True)
            for first, (chunk_codes, chunk_scales) in zip(count(experts.start, at_once), chunks):
                box = (
                    slice(first, first + len(chunk_codes)),
                    rows,
                    slice(2 * code_columns.start, 2 * code_columns.stop),
                )
                values = self._stored.read(weight.origin[0], box).to(device, weight.dtype)
                new_codes, new_scales = nf4.encode(values.flatten(0, 1))
                chunk_codes.copy_(new_codes.view(chunk_codes.shape))
                chunk_scales.copy_(new_scales.view(chunk_scales.shape))


class _RandomWeights:
    """Takes the place of `BaseWeights`, with the architecture's own random initialisation, one block at a time."""

    def __init__(self, base: Base, seed: int) -> None:
        self._model = empty_base(base)
        self._seed = seed
        self.shapes = {name: tuple(p.shape) for name, p in self._model.named_parameters()}
        blocks = set(block_list(self._model))
        self._blocks = [name for name, module in self._model.named_modules() if module in blocks]
        self._initialised = lru_cache(maxsize=1)(self._initialise)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def read(self, name: str, box: Box) -> Tensor:
        module_name = next((block for block in self._blocks if name.startswith(f"{block}.")), name.rpartition(".")[0])
        return self._initialised(module_name).get_parameter(name.removeprefix(f"{module_name}.")).detach()[box]

    def close(self) -> None:
        self._initialised.cache_clear()

    def _initialise(self, module_name: str) -> nn.Module:
        module = copy.deepcopy(self._model.get_submodule(module_name)).to_empty(device="cpu")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_of(self._seed, module_name))
            for part in module.modules():  # the model's rules leave some layers at torch's defaults
                getattr(part, "reset_parameters", lambda: None)()
            return module.apply(self._model._init_weights)
