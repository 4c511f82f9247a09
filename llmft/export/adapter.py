"""Writes a trained LoRA adapter in PEFT's files, as plain LoRA where it can be."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors.torch import save_file
from torch import Tensor

from llmft.errors import ExportError
from llmft.export.plain_lora import Entry, as_plain_lora, reader_of, with_listed_targets
from llmft.export.trained import TrainedModel, copy_finite
from llmft.model.adapters.lora import ADAPTER, config_as_json
from llmft.model.adapters.wrapper_names import OtherClass

ADAPTER_CONFIG = "adapter_config.json"
_LOW_RANK = re.compile(r"\.lora_(embedding_)?[AB]\b")


class AdapterWeights:
    def __init__(self, trained: TrainedModel, dtype: torch.dtype | None) -> None:
        self._trained = trained
        self._dtype = dtype or torch.float32
        state = trained.meta.model.state_dict(keep_vars=True)
        tensors: dict[str, Tensor] = get_peft_model_state_dict(
            trained.meta.model, state, ADAPTER, save_embedding_layers=False
        )
        # PEFT leaves out the tensors that it assumes are still the base's, but it loads them if the file has them.
        # So add those that were trained or that gained rows.
        included = {id(tensor) for tensor in tensors.values()}
        needed = [*filter(trained.is_saved, state.values()), *self._tables_to_carry()]
        left_out = {id(tensor) for tensor in needed} - included
        tensors |= {name: tensor for name, tensor in state.items() if id(tensor) in left_out}
        model: Any = trained.meta.model
        _refuse_names_that_peft_garbles(model, tensors)
        other_class = OtherClass(trained.base) if trained.base.has_two_classes else None
        config = other_class.config_for_both(model) if other_class else model.peft_config[ADAPTER]
        config = with_listed_targets(config, [trained.plain, *([other_class.other_model] if other_class else [])])
        entries = {name: Entry(tensor) for name, tensor in tensors.items()}
        self._lora, self._entries = as_plain_lora(trained, config, entries) or (config, entries)
        self._from_base = {}
        if other_class:
            # The adapter must load on both the multimodal class and the text-only class. Each loads only the tensors
            # that have its own names, so the tensors are stored under both.
            renamed = {other_class.name_of(name): entry for name, entry in self._entries.items()}
            self._entries = {name: entry for name, entry in renamed.items() if name} | self._entries
            self._from_base = other_class.tower_tensors_to_save(self._lora)
        self.size = sum(convert(source).numel() for source, convert in self._entries.values()) * self._dtype.itemsize

    def write(self, folder: Path) -> None:
        tensors = dict(self._from_base)
        read = reader_of(self._trained)
        for name, entry in self._entries.items():
            value = read(entry)
            dtype = self._dtype if value.is_floating_point() else value.dtype
            tensors[name] = torch.empty(value.shape, dtype=dtype, device="cpu")
            copy_finite(name, tensors[name], value, holds_update=not _LOW_RANK.search(name))
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        (folder / ADAPTER_CONFIG).write_text(json.dumps(self._config(), indent=2, sort_keys=True) + "\n")

    def limits_in_servers(self) -> list[str]:
        """Says which servers cannot take this adapter as it is, and why, in the recipe's words."""
        lora: Any = self._lora
        features = []
        if lora.trainable_token_indices or self._trained.new_rows:
            features.append("added or trained tokens")
        features += [key for key in ("modules_to_save", "use_dora", "lora_bias") if getattr(lora, key)]
        if lora.bias != "none":
            features.append("trained biases")
        limits = []
        if features:
            limits.append(
                f"vLLM refuses an adapter with {' or '.join(features)}, and llama.cpp and SGLang refuse it or leave "
                "that part out"
            )
        if lora.target_parameters:
            limits.append("llama.cpp fails on an adapter of fused experts, and vLLM refuses it by default")
        if isinstance(lora.target_modules, str):
            limits.append("SGLang refuses these targets, which only a regular expression can name")
        if any(".in_proj_" in name for name in self._entries):
            limits.append("SGLang has no adapters for the in_proj layers of DeltaNet")
        return limits

    def _tables_to_carry(self) -> list[Tensor]:
        """Returns the embedding and the head, if they have new rows that `trainable_token_indices` does not cover."""
        tables = []
        for name in self._trained.table_names:
            merge_inputs = self._trained.merge_inputs(name)
            replaced = {
                row for layer in merge_inputs.layers for row in vars(layer).get("token_indices", {}).get(ADAPTER, ())
            }
            if self._trained.new_rows - replaced:
                tables.append(merge_inputs.start)
        return tables

    def _config(self) -> dict[str, Any]:
        base = self._trained.base
        origin = {"base_model_name_or_path": base.name, "revision": base.repository.revision}
        return config_as_json(self._lora) | origin | {"inference_mode": True}


def _refuse_names_that_peft_garbles(model: Any, tensors: dict[str, Tensor]) -> None:
    """As it loads an adapter, PEFT applies transformers' rules for old checkpoints, which may match wrongly."""
    loaded = convert_peft_adapter_state_dict_for_transformers(model, model.peft_config[ADAPTER], dict(tensors), ADAPTER)
    if lost := sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in tensors if name not in loaded}):
        raise ExportError(
            f"--adapter: PEFT would misread the names of this adapter's {', '.join(lost)} layers, and load it "
            "without them. Export it merged, or train with those in model.lora.args.exclude_modules."
        )
