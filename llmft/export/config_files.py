"""Writes the files beside the weights: the config, the generation config, the tokenizer and the model's own code."""

import json
import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from llmft.checkpoint.reader import Checkpoint
from llmft.data.encode.tokenizer import tokenizer_files, tokenizer_from_files
from llmft.data.encode.whole_texts import padding_id
from llmft.data.images.processor import ImageProcessor
from llmft.errors import ExportError
from llmft.export.base_files import LICENCE_FILES, PROCESSOR_FILES, read_those_present
from llmft.export.tokenizer_files import for_padded_batches, portable_tokenizer
from llmft.export.trained import TrainedModel
from llmft.io.repository import Repository
from llmft.model.loading.architectures import with_labels
from llmft.model.loading.base import GENERATION_CONFIG, Base, as_id_list
from llmft.model.loading.meta_model import empty_base

BASE_CONFIG_FOLDER = "base_config"
_CHOOSES_TOKENS = re.compile(
    r"do_sample|temperature|top_\w+|(min|typical)_p|\w+_(penalty|cutoff)|penalty_alpha|num_beams|no_repeat_ngram_size"
)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.([\w.]*)\s+import\s+([\w, ]*)", re.MULTILINE)


def write_tokenizer_and_base_files(trained: TrainedModel, folder: Path, is_adapter: bool) -> None:
    serving = trained.serving
    served = tokenizer_files(serving.tokenizer) if serving.is_changed else trained.checkpoint.tokenizer_files
    files = portable_tokenizer(trained.checkpoint, trained.base, is_adapter, served)
    if trained.base.labels:
        files = for_padded_batches(files, trained.serving.tokenizer)
    names = (*PROCESSOR_FILES, *(LICENCE_FILES if trained.base.pretrained else ()))
    files |= read_those_present(trained.base.repository, names, "licence and processor")
    if kwargs := trained.checkpoint.identity.settings.get("model.processor_kwargs"):
        files |= ImageProcessor(trained.base.repository, trained.serving.tokenizer, kwargs).as_files()
    for name, content in files.items():
        _write(folder / name, content)


def write_merged_config(trained: TrainedModel, folder: Path, dtype: torch.dtype | None, unties: bool) -> None:
    config = _config_of(trained)
    if trained.serving.end_token_id is not None:
        config.get_text_config().eos_token_id = trained.serving.end_token_id
    if trained.is_grown:
        text_config = config.get_text_config()
        grown_config = trained.meta.transformer.config.get_text_config()
        # A per-layer embedding table has a vocabulary size of its own.
        for key in [key for key in vars(text_config) if key.startswith("vocab_size")]:
            setattr(text_config, key, getattr(grown_config, key))
        text_config.vocab_size = trained.vocab_size
    if unties:
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False
    _write_config(trained.base, config, folder, dtype)
    if unties:
        state = empty_base(replace(trained.base, config=config)).state_dict(keep_vars=True)
        # If one tensor of the untied architecture would have to hold two different results, it is still tied.
        tensors = {id(tensor) for tensor in state.values()}
        results = {(id(tensor), trained.merge_inputs(name).identity) for name, tensor in state.items()}
        if len(results) > len(tensors):
            raise ExportError(
                "training moved the embedding and the head apart, and this architecture always ties them. "
                "Export with --adapter."
            )


def _config_of(trained: TrainedModel) -> PreTrainedConfig:
    """Returns a copy of the base's config, which describes the head if the model is a classifier."""
    config = with_labels(trained.base.config, trained.base.labels)
    if trained.base.labels:
        config.architectures = [type(trained.plain).__name__]
        config.problem_type = "single_label_classification" if len(trained.base.labels) > 1 else "regression"
        config.get_text_config().pad_token_id = padding_id(trained.serving.tokenizer)
    return config


def write_overridden_base_config(trained: TrainedModel, folder: Path) -> None:
    """Saves the base's config with the recipe's overrides and a classifier's labels, if it has any.

    It goes in a subfolder, because a config.json beside an adapter would make the folder look like a whole model.
    """
    if trained.checkpoint.identity.base.config_overrides or trained.base.labels:
        _write_config(trained.base, _config_of(trained), folder / BASE_CONFIG_FOLDER, None)


def stop_token_ids_of(checkpoint: Checkpoint, base: Base) -> list[int]:
    """Returns the ids that end the trained model's answers: the base's, and those that ended one in training."""
    other_tokenizer = None
    if (checkpoint.recipe.get("tokenizer") or {}).get("name"):
        other_tokenizer = tokenizer_from_files(checkpoint.tokenizer_files, base.trust_remote_code)
    of_base = base.stop_token_ids(checkpoint.identity.base.config_overrides, other_tokenizer)
    return list(dict.fromkeys([*of_base, *checkpoint.identity.stop_token_ids]))


def write_generation_config(trained: TrainedModel, folder: Path) -> None:
    """Writes the settings with which `llmft eval` answers: greedy, and ending where an answer did in training too."""
    base = trained.base
    checkpoint = trained.checkpoint
    overrides = checkpoint.identity.base.config_overrides
    token_keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    keys = base.generation_keys | {key: overrides[key] for key in token_keys if key in overrides}
    keys = {key: value for key, value in keys.items() if not _CHOOSES_TOKENS.fullmatch(key)}
    stops = stop_token_ids_of(checkpoint, base)
    if stops != as_id_list(keys.get("eos_token_id")):
        keys["eos_token_id"] = stops
        keys.pop("_from_model_config", None)  # With this key, transformers 4 may derive the ids from config.json again.
    _write_json(folder / GENERATION_CONFIG, keys)


def _write_config(base: Base, wanted: PreTrainedConfig, folder: Path, dtype: torch.dtype | None) -> None:
    """Writes the base's own config.json, changing only the keys that must change for it to load as `wanted`.

    `save_pretrained` would rewrite the file in the newest format of transformers, which older versions silently
    misread.
    """
    keys = json.loads(base.repository.require("config.json").read_text(encoding="utf-8"))
    if os.path.isabs(keys.get("_name_or_path") or ""):
        del keys["_name_or_path"]
    if base.scheme or not base.pretrained:  # The exported weights are not quantised.
        for section in (keys, keys.get("text_config") or {}):
            section.pop("quantization_config", None)
    _copy_remote_code(base, keys, folder)
    target = _as_json(wanted)
    for _ in range(4):  # Changing one key can change others that the config derives from it, so this repeats.
        _write_json(folder / "config.json", keys)
        try:
            found = _as_json(AutoConfig.from_pretrained(folder, trust_remote_code=base.trust_remote_code))
        except Exception as error:
            raise ExportError(f"model.config_overrides give a config that transformers refuses: {error}") from None
        if not _apply_differences(keys, found, target):
            break
    for section, parsed in ((keys, wanted), (keys.get("text_config"), wanted.get_text_config())):
        if isinstance(section, dict):
            _add_legacy_rope_keys(section, parsed)
    if dtype:
        _set_dtype(keys, str(dtype).removeprefix("torch."), is_top=True)
    _write_json(folder / "config.json", keys)


def _as_json(config: PreTrainedConfig) -> dict[str, Any]:
    keys = json.loads(config.to_json_string(use_diff=False))
    for section in (keys, *(value for value in keys.values() if isinstance(value, dict))):
        for name in ("_name_or_path", "transformers_version", "auto_map"):
            section.pop(name, None)
        for name in ("layer_types", "mlp_layer_types"):  # An override may have cut off the last blocks.
            if isinstance(section.get(name), list) and "num_hidden_layers" in section:
                section[name] = section[name][: section["num_hidden_layers"]]
    return dict(keys)


def _apply_differences(keys: dict[str, Any], found: dict[str, Any], target: dict[str, Any]) -> bool:
    """Sets in `keys` each value for which the config as read back, `found`, is not `target`. True if any was set."""
    different = [name for name, value in target.items() if found.get(name) != value]
    for name in different:
        if name.endswith("_config") and all(isinstance(source.get(name), dict) for source in (keys, found, target)):
            _apply_differences(keys[name], found[name], target[name])
            continue
        keys[name] = target[name]
        if name == "rope_parameters":  # The old keys would take precedence over this one.
            for old_name in ("rope_theta", "rope_scaling"):
                keys.pop(old_name, None)
    return bool(different)


def _add_legacy_rope_keys(keys: dict[str, Any], config: PreTrainedConfig) -> None:
    """Repeats `rope_parameters` under its old keys, since transformers 4 would silently use its defaults instead."""
    rope = keys.get("rope_parameters")
    if not isinstance(rope, dict) or "rope_theta" not in rope:
        return
    if rope["rope_theta"] != config.default_theta:
        keys.setdefault("rope_theta", rope["rope_theta"])
    if rope.get("rope_type", "default") != "default" and not keys.get("rope_scaling"):
        keys["rope_theta"] = rope["rope_theta"]
        keys["rope_scaling"] = {name: value for name, value in rope.items() if name != "rope_theta"}


def _set_dtype(keys: dict[str, Any], dtype: str, is_top: bool = False) -> None:
    names = [name for name in ("dtype", "torch_dtype") if name in keys]
    if is_top and not names:
        names = ["dtype"]
    keys |= dict.fromkeys(names, dtype)
    for name, section in keys.items():
        if name.endswith("_config") and isinstance(section, dict):
            _set_dtype(section, dtype)


def _copy_remote_code(base: Base, keys: dict[str, Any], folder: Path) -> None:
    """Copies the modules that `auto_map` names, and points it at the copies."""

    def localised(reference: Any) -> Any:
        if not isinstance(reference, str):
            return reference and [localised(item) for item in reference]
        other_repo, _, local = reference.rpartition("--")
        if other_repo and not base.trust_remote_code:  # That code was never fetched, and is not needed.
            return reference
        repository = replace(base.repository, name=other_repo, revision=None) if other_repo else base.repository
        _copy_module(repository, local.rpartition(".")[0].replace(".", "/"), folder)
        return local

    if keys.get("auto_map"):
        keys["auto_map"] = {name: localised(reference) for name, reference in keys["auto_map"].items()}


def _copy_module(repository: Repository, module: str, folder: Path) -> None:
    """Copies one Python module, and every module that it imports relatively."""
    name = f"{module}.py"
    if not re.fullmatch(r"[\w-]+(/[\w-]+)*", module) or (folder / name).exists():
        return
    if path := repository.find(name):
        _write(folder / name, path.read_bytes())
        for source, names in _RELATIVE_IMPORT.findall(path.read_text(encoding="utf-8")):
            for imported in [source] if source else re.findall(r"\w+", names):
                _copy_module(repository, posixpath.join(posixpath.dirname(module), imported.replace(".", "/")), folder)


def _write_json(path: Path, keys: dict[str, Any]) -> None:
    _write(path, (json.dumps(keys, indent=2) + "\n").encode())


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
