"""Writes a trained LoRA adapter in the files that PEFT itself would write."""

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
        self._tensors: dict[str, Tensor] = get_peft_model_state_dict(
            trained.meta.model, state, ADAPTER, save_embedding_layers=False
        )
        # PEFT leaves out the tensors that it assumes are still the base's, but it loads them if the file has them.
        # So add those that were trained or that gained rows.
        included = {id(tensor) for tensor in self._tensors.values()}
        needed = [*filter(trained.is_saved, state.values()), *self._tables_to_carry()]
        left_out = {id(tensor) for tensor in needed} - included
        self._tensors |= {name: tensor for name, tensor in state.items() if id(tensor) in left_out}
        model: Any = trained.meta.model
        self._lora = model.peft_config[ADAPTER]
        self._from_base = {}
        _refuse_names_that_peft_garbles(model, self._tensors)
        if trained.base.has_two_classes:
            # The adapter must load on both the multimodal class and the text-only class. Each loads only the tensors
            # that have its own names, so the tensors are stored under both.
            other_class = OtherClass(trained.base)
            renamed = {other_class.name_of(name): tensor for name, tensor in self._tensors.items()}
            self._tensors = {name: tensor for name, tensor in renamed.items() if name} | self._tensors
            self._lora = other_class.config_for_both(model)
            self._from_base = other_class.tower_tensors_to_save(self._lora)
        self.size = sum(tensor.numel() for tensor in self._tensors.values()) * self._dtype.itemsize

    def write(self, folder: Path) -> None:
        tensors = dict(self._from_base)
        for name, tensor in self._tensors.items():
            dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
            tensors[name] = torch.empty(tensor.shape, dtype=dtype, device="cpu")
            copy_finite(name, tensors[name], self._trained.value(tensor), holds_update=not _LOW_RANK.search(name))
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        (folder / ADAPTER_CONFIG).write_text(json.dumps(self._config(), indent=2, sort_keys=True) + "\n")

    def beyond_plain_lora(self) -> list[str]:
        """Names what the adapter has besides low-rank matrices, in the recipe's words."""
        lora: Any = self._trained.lora
        features = []
        if lora.trainable_token_indices or self._trained.new_rows:
            features.append("added or trained tokens")
        features += [key for key in ("modules_to_save", "use_dora", "lora_bias") if getattr(lora, key)]
        if lora.bias != "none":
            features.append("trained biases")
        return features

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
