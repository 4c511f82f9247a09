"""Writes the merged weights under the base's own tensor names, holding one output file in memory at a time."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig

from llmft.errors import ExportError
from llmft.export.trained import TrainedModel, copy_finite, has_lora_bias, is_finite
from llmft.model.loading.meta_model import empty_transformer
from llmft.model.loading.weights import BaseWeights, as_stored

SHARD_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Output:
    stored: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    parameters: tuple[str, ...]
    """The tensors in memory that it comes from; none when it is the base's as it is."""
    base_file: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class MergedWeights:
    """Making one plans the files, and refuses what cannot be merged. No weights are read until `write`."""

    def __init__(self, trained: TrainedModel, dtype: torch.dtype | None) -> None:
        _require_mergeable(trained)
        self._trained, self._weights, self._dtype = trained, trained.meta.weights, dtype
        aliases = defaultdict(list)
        for name, tensor in trained.plain.state_dict(keep_vars=True).items():
            aliases[id(tensor)].append(name)
        self._aliases = list(aliases.values())
        self.unties = any(len({trained.merge_inputs(name).identity for name in names}) > 1 for names in self._aliases)
        """The base ties tensors that training moved apart."""
        self._outputs = self._in_base() + self._not_in_base()
        self.size = sum(output.size for output in self._outputs)

    def write(self, folder: Path) -> None:
        shards = self._shards()
        names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
        for name, shard in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
            save_file(self._tensors(shard), folder / name, metadata={"format": "pt"})
        if len(shards) > 1:
            files = {output.stored: name for name, shard in zip(names, shards, strict=True) for output in shard}
            index = {"metadata": {"total_size": self.size}, "weight_map": dict(sorted(files.items()))}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        self._trained.base.files.close()

    def _in_base(self) -> list[Output]:
        if self._weights is None:
            return []
        trained, sources = self._trained, self._weights.parameters_by_stored()
        cut_off = self._cut_off_by_overrides(sources)
        outputs = []
        for stored, tensor in trained.base.files.tensors.items():
            if stored in cut_off:
                continue
            parameters, shape = sources.get(stored, ()), tensor.shape
            if trained.is_grown and any(name in trained.table_names for name in parameters):
                shape = tuple(self._as_stored(self._on_meta(parameters))[stored].shape)
            dtype = self._dtype_of(parameters, tensor.dtype)
            is_changed = any(map(trained.is_changed, parameters))
            outputs.append(Output(stored, shape, dtype, parameters if is_changed else (), tensor.path.name))
        return sorted(outputs, key=lambda output: (output.base_file, output.parameters, output.stored))

    def _not_in_base(self) -> list[Output]:
        """A head that was tied, or all of a model that started from random weights."""
        trained, weights = self._trained, self._weights
        outputs = []
        for names in self._aliases:
            stored = [name for name in names if weights and name in weights]
            if weights and not stored and not trained.is_changed(names[0]):
                continue
            wanted = [name for name in names if name not in stored] if self.unties else [] if stored else names[:1]
            for name in wanted:
                dtype = trained.base.config.dtype or torch.float32
                if weights and stored and stored[0] in weights.parts:
                    dtype = weights.files.tensors[weights.parts[stored[0]][0].stored].dtype
                for key, tensor in self._as_stored(self._on_meta((name,))).items():
                    own = self._dtype_of((name,), dtype if tensor.is_floating_point() else tensor.dtype)
                    last_file = max(path.name for path in weights.files.paths) if weights else ""
                    outputs.append(Output(key, tuple(tensor.shape), own, (name,), last_file))
        return outputs

    def _cut_off_by_overrides(self, sources: dict[str, tuple[str, ...]]) -> set[str]:
        """Such as the last blocks. Other tensors that the model does not load, such as a vision tower, are kept."""
        base = self._trained.base
        if not self._trained.checkpoint.identity.base.config_overrides:
            return set()
        config = AutoConfig.from_pretrained(
            base.name,
            revision=base.repository.revision,
            token=base.repository.token or None,
            trust_remote_code=base.trust_remote_code,
        )
        whole = BaseWeights(base.files, empty_transformer(config, base.trust_remote_code))
        return set(whole.parameters_by_stored()) - set(sources)

    def _dtype_of(self, parameters: tuple[str, ...], stored: torch.dtype) -> torch.dtype:
        fragile = getattr(self._trained.plain, "_keep_in_fp32_modules_strict", None) or ()
        is_fragile = any(re.search(pattern.replace("*", ".*"), name) for pattern in fragile for name in parameters)
        is_kept = not stored.is_floating_point or (is_fragile and stored == torch.float32)
        return stored if is_kept else self._dtype or stored

    def _on_meta(self, parameters: tuple[str, ...]) -> dict[str, Tensor]:
        return {name: self._trained.merge_inputs(name).start.detach().to("meta") for name in parameters}

    def _as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._weights and all(name in self._weights for name in tensors):
            return self._weights.as_stored(tensors)
        return as_stored(self._trained.plain, tensors)

    def _shards(self) -> list[list[Output]]:
        """Split where the base is split, and wherever else a file would get too large."""
        shards: list[list[Output]] = []
        filled = 0
        for output in self._outputs:
            if not shards or output.base_file != shards[-1][-1].base_file or filled + output.size > SHARD_BYTES:
                shards.append([])
                filled = 0
            shards[-1].append(output)
            filled += output.size
        return shards

    def _tensors(self, shard: list[Output]) -> dict[str, Tensor]:
        # All at once: allocated between the merge's temporaries, they would fragment the heap.
        tensors = {output.stored: torch.empty(output.shape, dtype=output.dtype, device="cpu") for output in shard}
        by_source = defaultdict(list)
        for output in shard:
            by_source[output.parameters].append(output.stored)
        for stored in by_source.pop((), []):
            self._copy(stored, tensors[stored])
        for parameters, names in by_source.items():
            self._merge(parameters, {stored: tensors[stored] for stored in names})
        return tensors

    def _copy(self, stored: str, target: Tensor) -> None:
        value = self._trained.base.files.read(stored)
        if value.dtype == target.dtype or not is_finite(value):  # a stored mask may be infinite on purpose
            target.copy_(value)
        else:
            copy_finite(stored, target, value)

    def _merge(self, parameters: tuple[str, ...], targets: dict[str, Tensor]) -> None:
        merged = self._as_stored({name: self._trained.merged(name) for name in parameters})
        for stored, target in targets.items():
            if stored not in merged or merged[stored].shape != target.shape:
                raise ExportError(
                    f"transformers cannot turn {parameters[0]} back into the base's {stored}. "
                    + ("Export with --adapter." if self._trained.lora else "Try a newer transformers.")
                )
            copy_finite(stored, target, merged[stored])


def _require_mergeable(trained: TrainedModel) -> None:
    if trained.lora and trained.lora.layer_replication:
        raise ExportError(
            "model.lora.args.layer_replication makes a deeper model than the base's files describe, so it cannot be "
            "merged into them. Export with --adapter."
        )
    for name, layer in trained.meta.transformer.named_modules():
        if (
            "lora_bias" in vars(layer)
            and has_lora_bias(layer)
            and getattr(layer.get_base_layer(), "bias", None) is None
        ):
            raise ExportError(
                f"model.lora.args.lora_bias cannot be merged, because {name} has no bias in this architecture. "
                "Export with --adapter."
            )
