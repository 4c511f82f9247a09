"""Writes the merged weights under the base's own tensor names, holding one output file in memory at a time."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig

from llmft.errors import ExportError
from llmft.export.rounding import KeptUpdate
from llmft.export.trained import TrainedModel, copy_finite, has_lora_bias, is_finite
from llmft.model.loading.meta_model import empty_base
from llmft.model.loading.structure import SCORE_LAYER
from llmft.model.loading.weights import BaseWeights, as_stored

SHARD_BYTES = 2 * 10**9


@dataclass(frozen=True)
class OutputTensor:
    """The plan for one tensor of the exported files."""

    stored: str
    """Its name in the files."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    parameters: tuple[str, ...]
    """The model's parameters that it is computed from. This is empty if it is copied from the base unchanged."""
    base_file: str = ""
    """The base's file that holds it, so that the export can be split into files in the same way."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class MergedWeights:
    """The constructor plans the files, and refuses what cannot be merged. No weights are read until `write`."""

    def __init__(self, trained: TrainedModel, dtype: torch.dtype | None) -> None:
        _require_mergeable(trained)
        self._trained = trained
        self._weights = trained.meta.weights
        self._dtype = dtype
        aliases = defaultdict(list)
        for name, tensor in trained.plain.state_dict(keep_vars=True).items():
            aliases[id(tensor)].append(name)
        self._aliases = list(aliases.values())
        self.unties = any(len({trained.merge_inputs(name).identity for name in names}) > 1 for names in self._aliases)
        """Whether tensors that the base ties, such as the embedding and the head, became different in training."""
        self._outputs = self._outputs_in_base() + self._outputs_not_in_base()
        self.size = sum(output.size for output in self._outputs)
        self.kept_update = KeptUpdate()
        """How much of the update the 16-bit tensors keep. `write` measures this."""

    def write(self, folder: Path) -> None:
        shards = self._shards()
        names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
        if len(shards) <= 1:
            names = ["model.safetensors"]
        for name, shard in zip(names, shards, strict=True):
            save_file(self._tensors(shard), folder / name, metadata={"format": "pt"})
        if len(shards) > 1:
            files = {output.stored: name for name, shard in zip(names, shards, strict=True) for output in shard}
            index = {"metadata": {"total_size": self.size}, "weight_map": dict(sorted(files.items()))}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        self._trained.base.files.close()

    def _outputs_in_base(self) -> list[OutputTensor]:
        if self._weights is None:
            return []
        trained = self._trained
        sources = self._weights.parameters_by_stored()
        cut_off = self._cut_off_by_overrides(sources) | self._of_another_head(sources)
        outputs = []
        for stored, tensor in trained.base.files.tensors.items():
            if stored in cut_off:
                continue
            parameters = sources.get(stored, ())
            shape = tensor.shape
            if trained.is_grown and any(name in trained.table_names for name in parameters):
                shape = tuple(self._as_stored(self._on_meta(parameters))[stored].shape)
            dtype = self._dtype_of(parameters, tensor.dtype)
            is_changed = any(map(trained.is_changed, parameters))
            outputs.append(OutputTensor(stored, shape, dtype, parameters if is_changed else (), tensor.path.name))
        return sorted(outputs, key=lambda output: (output.base_file, output.parameters, output.stored))

    def _outputs_not_in_base(self) -> list[OutputTensor]:
        """Plans the tensors that the base's files lack: a head that was tied, or all of a model with random weights."""
        trained = self._trained
        weights = self._weights
        outputs = []
        for names in self._aliases:
            stored = [name for name in names if weights and name in weights]
            if weights and not stored and not trained.is_changed(names[0]):
                continue
            if self.unties:
                wanted = [name for name in names if name not in stored]
            elif stored:
                continue
            else:  # Tied tensors are stored once.
                wanted = names[:1]
            for name in wanted:
                dtype = trained.base.config.dtype or torch.float32
                if weights and stored and stored[0] in weights.parts:
                    dtype = weights.files.tensors[weights.parts[stored[0]][0].stored].dtype
                for key, tensor in self._as_stored(self._on_meta((name,))).items():
                    output_dtype = self._dtype_of((name,), dtype if tensor.is_floating_point() else tensor.dtype)
                    last_file = max(path.name for path in weights.files.paths) if weights else ""
                    outputs.append(OutputTensor(key, tuple(tensor.shape), output_dtype, (name,), last_file))
        return outputs

    def _cut_off_by_overrides(self, sources: dict[str, tuple[str, ...]]) -> set[str]:
        """Returns the stored tensors that `config_overrides` removed from the model, such as its last blocks.

        Other tensors that the model does not load, such as a vision tower's, stay in the export.
        """
        base = self._trained.base
        if not self._trained.checkpoint.identity.base.config_overrides:
            return set()
        config = AutoConfig.from_pretrained(
            base.repository.location,
            revision=base.repository.revision,
            token=base.repository.token or None,
            trust_remote_code=base.trust_remote_code,
        )
        whole = BaseWeights(base.files, empty_base(replace(base, config=config)))
        return set(whole.parameters_by_stored()) - set(sources)

    def _of_another_head(self, sources: dict[str, tuple[str, ...]]) -> set[str]:
        """Returns the stored tensors of the head that a classifier's has replaced."""
        base = self._trained.base
        if not base.labels:
            return set()
        as_language_model = BaseWeights(base.files, empty_base(replace(base, labels=())))
        return {*as_language_model.parameters_by_stored(), f"{SCORE_LAYER}.weight"} - set(sources)

    def _dtype_of(self, parameters: tuple[str, ...], stored: torch.dtype) -> torch.dtype:
        fp32_patterns = getattr(self._trained.plain, "_keep_in_fp32_modules_strict", None) or ()
        regexes = [pattern.replace("*", ".*") for pattern in fp32_patterns]
        needs_fp32 = any(re.search(regex, name) for regex in regexes for name in parameters)
        is_kept = not stored.is_floating_point or (needs_fp32 and stored == torch.float32)
        return stored if is_kept else self._dtype or stored

    def _on_meta(self, parameters: tuple[str, ...]) -> dict[str, Tensor]:
        return {name: self._trained.merge_inputs(name).start.detach().to("meta") for name in parameters}

    def _as_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._weights and all(name in self._weights for name in tensors):
            return self._weights.as_stored(tensors)
        return as_stored(self._trained.plain, tensors)

    def _shards(self) -> list[list[OutputTensor]]:
        """Groups the tensors into files, split where the base is split and wherever a file would get too large."""
        shards: list[list[OutputTensor]] = []
        filled = 0
        for output in self._outputs:
            if not shards or output.base_file != shards[-1][-1].base_file or filled + output.size > SHARD_BYTES:
                shards.append([])
                filled = 0
            shards[-1].append(output)
            filled += output.size
        return shards

    def _tensors(self, shard: list[OutputTensor]) -> dict[str, Tensor]:
        # Allocate all outputs first: between the merge's temporaries, they would fragment the heap.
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
        if value.dtype == target.dtype or not is_finite(value):  # A stored mask may be infinite on purpose.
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
            copy_finite(stored, target, merged[stored], holds_update=True)
            in_base = self._weights and self._weights.files.tensors.get(stored)
            if in_base and target.dtype.itemsize < 4 and in_base.shape == target.shape:
                self.kept_update.add(self._trained.base.files.read(stored), merged[stored], target)


def _require_mergeable(trained: TrainedModel) -> None:
    if trained.lora and trained.lora.layer_replication:
        raise ExportError(
            "model.lora.args.layer_replication makes a deeper model than the base's files describe, so it cannot be "
            "merged into them. Export with --adapter."
        )
    for name, layer in trained.meta.transformer.named_modules():
        has_adapter_bias = "lora_bias" in vars(layer) and has_lora_bias(layer)
        if has_adapter_bias and getattr(layer.get_base_layer(), "bias", None) is None:
            raise ExportError(
                f"model.lora.args.lora_bias cannot be merged, because {name} has no bias in this architecture. "
                "Export with --adapter."
            )
