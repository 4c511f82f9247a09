"""Turns the recipe into a PEFT config, and puts the adapters on a meta model."""

import copy
import json
import re
import warnings
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Embedding as EmbeddingAdapter
from peft.utils import AuxiliaryTrainingWrapper
from pydantic import ValidationError
from torch import nn
from transformers import PreTrainedModel

from llmft.config.dialect import REFUSED_KEYS
from llmft.config.model import LoraArgs, Model
from llmft.errors import ModelError, RecipeError, did_you_mean
from llmft.io import console
from llmft.io.repository import Repository
from llmft.model.adapters.fused_lora import FusedLora
from llmft.model.adapters.targets import ALL_LINEAR, acts_as_a_linear_layer, spelled_out
from llmft.model.loading.structure import beside_the_language_model, is_within, token_tables

ADAPTER = "default"


def adapter_commit(model: Model) -> str | None:
    """The revision of the adapter that training continues from. None for a plain folder, or if there is no adapter."""
    repository = Repository.of_adapter(model)
    return repository.pinned("adapter_config.json").revision if repository else None


def lora_config(model: Model, is_classifier: bool) -> LoraConfig | None:
    repository = Repository.of_adapter(model)
    arguments = _saved_arguments(repository) if repository else model.lora.args if model.lora else None
    if arguments is None:
        return None
    if arguments.task_type == "SEQ_CLS" and not is_classifier:
        subject = f"{repository.key}: this adapter" if repository else "model.lora.args.task_type: SEQ_CLS"
        raise RecipeError(f"{subject} is for a classifier. Set objective.name: classify or reward, or remove the key.")
    task_type = "SEQ_CLS" if is_classifier else "CAUSAL_LM"  # for a classifier, PEFT trains the head in full
    try:
        return LoraConfig(**arguments.model_dump(mode="json", exclude={"peft_type"}) | {"task_type": task_type})
    except (ValueError, TypeError) as error:
        raise RecipeError(f"model.lora.args: {error}") from None


def require_no_code(keys: dict[str, Any], source: str) -> None:
    """Refuses a checkpoint's or an export's adapter config that would import code. llmft never writes such a config."""
    if keys.get("megatron_config"):
        raise ModelError(
            f"{source} has a megatron_config, for which PEFT would import the module that it names. llmft does not "
            "run Megatron adapters."
        )


def config_as_json(config: LoraConfig) -> dict[str, Any]:
    """The contents of `adapter_config.json`."""
    return json.loads(json.dumps(config.to_dict(), default=sorted))


def adapter_config(model: Any) -> dict[str, Any] | None:
    """The adapter's config as PEFT has resolved it for this model, or None for a model without adapters."""
    return config_as_json(model.peft_config[ADAPTER]) if isinstance(model, PeftModel) else None


def train_new_tokens(config: LoraConfig, model: PreTrainedModel, token_ids: list[int]) -> None:
    """Makes the new tokens' rows trainable in the embedding, an untied head and a per-layer table."""
    names = {module: name for name, module in model.named_modules()}
    # Tied tables share a weight, which takes the name of the first of them.
    by_weight = {table.weight: names[table] for table in reversed(token_tables(model))}
    tables = [by_weight[weight] for weight in dict.fromkeys(table.weight for table in token_tables(model))]
    configured = config.trainable_token_indices or []
    ids_by_table = dict(configured) if isinstance(configured, dict) else {tables[0]: configured}
    for table in tables:
        if not any(table.endswith(saved) for saved in config.modules_to_save or ()):
            key = next((key for key in ids_by_table if table.endswith(key)), table)
            ids_by_table[key] = sorted({*ids_by_table.get(key, ()), *token_ids})
    config.trainable_token_indices = {key: ids for key, ids in ids_by_table.items() if ids} or None


def keep_trained_tokens(config: LoraConfig, saved: dict[str, Any]) -> None:
    """Takes the trainable token rows from a checkpoint's `saved` config, if they include all that `config` names.

    A checkpoint's adapter may train more rows than its recipe names, such as those of tokens that its data used.
    """

    def ids_in(indices: Any) -> set[int]:
        return set().union(*indices.values()) if isinstance(indices, dict) else set(indices or ())

    if ids_in(config.trainable_token_indices) <= ids_in(saved.get("trainable_token_indices")):
        config.trainable_token_indices = saved.get("trainable_token_indices")


def add_adapters(model: PreTrainedModel, config: LoraConfig) -> PeftModel:
    config = copy.deepcopy(config)
    config._register_custom_module({nn.Linear: FusedLora})
    layer_names = _layer_names(model)
    try:
        with torch.device("meta"), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            adapted = get_peft_model(model, config)
    except (ValueError, TypeError, IndexError) as error:
        problem = str(error).replace("`peft_config`", "the recipe").splitlines()[0]
        raise RecipeError(
            f"model.lora.args: {problem:.300} The model's layers are: {', '.join(layer_names)}."
        ) from None
    for warning in caught:
        if "lora_bias" in str(warning.message) or "pattern" in str(warning.message):
            console.warn(f"model.lora.args: {warning.message}")
            break
    if config.ensure_weight_tying and any(isinstance(module, EmbeddingAdapter) for module in adapted.modules()):
        raise RecipeError(
            "model.lora.args.ensure_weight_tying: an adapter that the embedding and the head share cannot be sharded. "
            "Remove this key to adapt them apart, or move the embedding to modules_to_save."
        )
    for name, layer in model.named_modules():
        if isinstance(layer, FusedLora) and not acts_as_a_linear_layer(layer.base_layer):
            raise RecipeError(
                f"model.lora.args.target_modules: PEFT cannot adapt {name}, which takes or returns something else "
                f"than a linear layer does. Add exclude_modules: [{name.rpartition('.')[2]}]."
            )
    for wrapper in adapted.modules():
        if isinstance(wrapper, AuxiliaryTrainingWrapper):
            for layer in wrapper.modules():
                # This is a snapshot of the original rows, which only PEFT's unmerge reads.
                getattr(layer, "trainable_tokens_original", {}).clear()
    return adapted


def check_each_name_matches(model: PreTrainedModel, config: LoraConfig) -> None:
    """Refuses a name that matches nothing. PEFT needs only one to match, so a typo would silently train less."""
    converted = spelled_out(config, model)
    layer_names = _layer_names(model)
    is_all_linear = str(config.target_modules).lower() == ALL_LINEAR
    modules = [name for name, _ in model.named_modules()]
    parameters = [name for name, _ in model.named_parameters()]
    for key, candidates in (
        ("target_modules", modules),
        ("exclude_modules", modules),
        ("modules_to_save", modules),
        ("target_parameters", parameters),
    ):
        # With all-linear, the converted config also names PEFT's guesses at routers, which the user never wrote.
        wanted = getattr(config if is_all_linear else converted, key) or ()
        if isinstance(wanted, str):
            is_found = wanted.lower() == ALL_LINEAR or any(re.fullmatch(wanted, name) for name in candidates)
            unmatched = [] if is_found else [wanted]
        else:
            dot = "" if key == "modules_to_save" else "."
            endings = set(wanted) - set(candidates)
            unmatched = sorted(
                ending for ending in endings if not any(f".{name}".endswith(dot + ending) for name in candidates)
            )
        if unmatched:
            hint = did_you_mean(unmatched[0], layer_names)
            if isinstance(wanted, str):
                hint = f" A single string is a regular expression over whole names; a list, [{wanted}], takes endings."
            raise RecipeError(
                f"model.lora.args.{key}: {', '.join(map(repr, unmatched))} matches nothing in this model.{hint} "
                f"Its layers are: {', '.join(layer_names)}."
            )


def _saved_arguments(repository: Repository) -> LoraArgs:
    keys = json.loads(repository.require("adapter_config.json").read_text())
    if refused := [key for key in REFUSED_KEYS["model.lora.args"] if keys.get(key)]:
        raise ModelError(f"{repository.key}: this adapter uses {refused[0]}, which is not supported.")
    known = {key: value for key, value in keys.items() if key in LoraArgs.model_fields and value is not None}
    if known.get("init_lora_weights") == "eva":  # EVA leaves the base unchanged, and the adapter's weights are saved
        known["init_lora_weights"] = True
    try:
        return LoraArgs.model_validate({"r": 8, "lora_alpha": 8} | known)  # PEFT would load it with these defaults
    except ValidationError as error:
        first = error.errors()[0]
        raise ModelError(f"{repository.key}: adapter_config.json: {first['loc'][0]}: {first['msg']}") from None


def _layer_names(model: PreTrainedModel) -> list[str]:
    """The short names of the model's weight matrices, such as `q_proj`, to suggest in messages."""
    names = []
    non_text_parts = beside_the_language_model(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.ndim > 1 and not is_within(name, non_text_parts):
            names.append(".".join(name.split(".")[-2:]).removesuffix(".weight"))
    return list(dict.fromkeys(names))
