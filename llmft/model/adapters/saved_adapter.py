"""Reads the weights of an existing PEFT adapter, under the names that its parameters have in the model."""

import re

import torch
from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from transformers import PreTrainedModel

from llmft.errors import ModelError
from llmft.io.repository import Repository
from llmft.model.adapters.lora import ADAPTER
from llmft.model.adapters.wrapper_names import repeated_for_the_other_class
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import MetaModel
from llmft.model.loading.weight_files import TensorFiles

_WEIGHTS = "adapter_model.safetensors"


class SavedAdapter:
    def __init__(self, repository: Repository, base: Base, meta: MetaModel) -> None:
        files = _weight_files(repository)
        if not files.paths:
            repository.require(_WEIGHTS)
        repeated = repeated_for_the_other_class(base, files.tensors)
        saved = {name: files.read(name) for name in files.tensors if name not in repeated}
        parameters = dict(meta.model.named_parameters())
        model_names = {saved_name(name): name for name in parameters}
        # An adapter from transformers 4 names each expert separately, and has to be converted for fused experts.
        if any(".lora_" in name and saved_name(name) not in model_names for name in saved):
            config = meta.model.peft_config[ADAPTER]  # type: ignore[index]
            saved = convert_peft_adapter_state_dict_for_transformers(meta.model, config, saved, ADAPTER)
        renamed = {saved_name(name): tensor for name, tensor in saved.items()}
        self._tensors = {model_names[name]: tensor for name, tensor in renamed.items() if name in model_names}

        misfit = f"{repository.key}: '{repository.name}' does not fit this base model"
        for name, tensor in self._tensors.items():
            if tensor.shape != parameters[name].shape:
                raise ModelError(f"{misfit}: {name} is {tuple(tensor.shape)}, not {tuple(parameters[name].shape)}.")
        if stray := [name for name in saved if ".lora_" in name and saved_name(name) not in model_names]:
            raise ModelError(f"{misfit}: the model has no place for {stray[0]}.")
        if missing := [name for name in parameters if ".lora_" in name and name not in self._tensors]:
            raise ModelError(f"{misfit}: it has no weights for {missing[0]}.")

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str) -> torch.Tensor:
        return self._tensors[name]


def embedding_rows(repository: Repository, lora: LoraConfig, model: PreTrainedModel) -> int:
    """How many rows the embedding had in the adapter's training, as far as the adapter shows. It may have grown."""
    tables = {model.get_input_embeddings(), model.get_output_embeddings()}
    names = [re.escape(name.rpartition(".")[2]) for name, module in model.named_modules() if module in tables]
    pattern = rf"\.({'|'.join(names)})(\.base_layer|\.token_adapter\.base_layer|\.lora_B)?\.weight$"
    sizes = [stored.shape[0] for name, stored in _weight_files(repository).tensors.items() if re.search(pattern, name)]
    indices = lora.trainable_token_indices or []
    by_table = indices.values() if isinstance(indices, dict) else [indices]
    return max([0, *sizes, *(index + 1 for token_ids in by_table for index in token_ids)])


def saved_tensor_names(repository: Repository) -> list[str]:
    return list(_weight_files(repository).tensors)


def _weight_files(repository: Repository) -> TensorFiles:
    """The adapter's weights. There are none if the adapter is only a config, which is enough for `llmft plan`."""
    path = repository.find_first(_WEIGHTS, "adapter_model.bin")
    return TensorFiles([path] if path else [])


def saved_name(name: str) -> str:
    """A parameter's name in PEFT's file, which leaves out the adapter's name and the names of PEFT's wrappers.

    >>> saved_name("q_proj.lora_A.default.weight"), saved_name("lm_head.modules_to_save.default.weight")
    ('q_proj.lora_A.weight', 'lm_head.weight')
    """
    name = re.sub(rf"\.lora_magnitude_vector(\.{ADAPTER})?\.weight$", ".lora_magnitude_vector", name)
    return re.sub(rf"(\.modules_to_save)?\.{ADAPTER}\b", "", name)
