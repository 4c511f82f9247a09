"""The base model: where its files are, its config, and a fingerprint that shows whether it has changed."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from llmft.config.model import Model
from llmft.errors import ModelError, RecipeError, did_you_mean
from llmft.io.repository import Repository
from llmft.io.user_code import HOW_TO_TRUST
from llmft.model.loading.architectures import has_two_classes
from llmft.model.loading.quantized_files import MODELOPT_CONFIG, DecodedFiles, Scheme, refuse_modelopt, unsupported
from llmft.model.loading.structure import CLASSIFIER_SUFFIX
from llmft.model.loading.weight_files import TensorFiles
from llmft.objectives.reward import SCORE
from llmft.types.shards import whole

GENERATION_CONFIG = "generation_config.json"
_NOT_ARCHITECTURE = {"transformers_version", "_name_or_path", "torch_dtype", "dtype", "use_cache", "eos_token_id"}
_HASHED_WHOLE = 1 << 18  # the fingerprint reads all of a tensor with at most this many elements


@dataclass(frozen=True)
class Base:
    repository: Repository
    """A Hub repository pinned to one commit, a run pinned to one checkpoint, or a folder with its absolute path."""
    config: PreTrainedConfig
    """The config with the recipe's overrides applied. Copy it before changing it."""
    trust_remote_code: bool
    pretrained: bool
    scheme: Scheme | None = None
    """How the upload is quantised, if it is. `config` and `files` are those of the decoded model."""
    as_wrapper: bool = False
    """Whether to build the multimodal class even though there is one for the language model alone."""
    labels: tuple[str, ...] = ()
    """With any, the model is built as a classifier that has an output for each."""

    @classmethod
    def find(cls, model: Model) -> "Base":
        """Reads the config only. The weights are fetched when `files` is first used."""
        repository = Repository.of_base(model)
        if not repository.is_on_hub and not repository.find("config.json") and repository.find("adapter_config.json"):
            raise ModelError(
                f"{repository.key}: '{repository.name}' is an adapter. Name its base model here, and give the adapter "
                "as model.pretrained_lora_id_or_path."
            )
        repository = repository.pinned("config.json")
        config = _read_config(repository, model.trust_remote_code)
        scheme = _take_scheme(config, repository, model.pretrained)
        _override(config, model.config_overrides, "model.config_overrides")
        forget_named_kernels(config)
        return cls(repository, config, model.trust_remote_code, model.pretrained, scheme)

    @property
    def name(self) -> str:
        return self.repository.name

    @property
    def stored_labels(self) -> tuple[str, ...]:
        """The outputs of the head in the base's files, if the base is a classifier or a reward model itself."""
        if not (self.pretrained and any(name.endswith(CLASSIFIER_SUFFIX) for name in self.config.architectures or ())):
            return ()
        names: Any = self.config.id2label
        return SCORE if len(names) == 1 else tuple(str(names[index]) for index in sorted(names))

    def with_head(self, labels: Sequence[str]) -> "Base":
        """transformers builds a multimodal base's classifier around the wrapper, so it has the wrapper's names."""
        return replace(self, labels=tuple(labels), as_wrapper=True) if labels else self

    @property
    def has_two_classes(self) -> bool:
        return not self.labels and has_two_classes(self.config)

    @cached_property
    def generation_keys(self) -> dict[str, Any]:
        """The content of generation_config.json, or what transformers derives in its place."""
        if path := self.repository.find(GENERATION_CONFIG):
            return dict(json.loads(path.read_text(encoding="utf-8")))
        return dict(GenerationConfig.from_model_config(self.config).to_diff_dict())

    def stop_token_ids(self, overrides: dict[str, Any], other_tokenizer: Any = None) -> list[int]:
        """The ids at which transformers' `generate` ends this model's answers, given `model.config_overrides`.

        In the vocabulary of another tokenizer than the base's they may be ordinary words, and are then left out.
        """
        ids = as_id_list((self.generation_keys | overrides).get("eos_token_id"))
        return ids if other_tokenizer is None else [id_ for id_ in ids if id_ in other_tokenizer.added_tokens_decoder]

    @property
    def decoded_dtype(self) -> torch.dtype:
        """The dtype that a quantised upload's tensors are reported to have once they are decoded."""
        return torch.float16 if self.config.dtype == torch.float16 else torch.bfloat16

    @cached_property
    def files(self) -> TensorFiles:
        files = DecodedFiles(self._as_uploaded, self.scheme, self.decoded_dtype) if self.scheme else self._as_uploaded
        for name, stored in files.tensors.items():
            # An FP8 tensor that is still here has not been decoded, and its values are wrong without their scales.
            if stored.dtype.is_floating_point and stored.dtype.itemsize == 1:
                refuse_modelopt(self.repository.find(MODELOPT_CONFIG), self.repository)
                raise unsupported(self.repository, f"an FP8 format in which {name} has no scales that it declares")
        return files

    @cached_property
    def _as_uploaded(self) -> TensorFiles:
        return TensorFiles(self._weight_paths() if self.pretrained else [])

    @cached_property
    def fingerprint(self) -> str:
        """A digest of config.json, of every small tensor, and of three rows of every large one.

        It notices any retraining or merge without reading 140 GB, and does not depend on how the files are split.
        """
        if self.repository.is_run:  # its export may be made again, on a machine that rounds the merge differently
            return hashlib.sha256(str(self.repository.revision).encode()).hexdigest()
        keys = json.loads(self.repository.require("config.json").read_text())
        architecture = {key: value for key, value in keys.items() if key not in _NOT_ARCHITECTURE}
        digest = hashlib.sha256(json.dumps(architecture, sort_keys=True).encode())
        for name, stored in sorted(self._as_uploaded.tensors.items()):
            digest.update(f"{name}{stored.shape}".encode())
            boxes = [whole(stored.shape)]
            if stored.numel > _HASHED_WHOLE and len(stored.shape) > 1:
                *rows, width = stored.shape
                # Hash the first, the middle and the last row.
                starts = [[int(share * (size - 1)) for size in rows] for share in (0, 0.5, 1)]
                boxes = [(*(slice(i, i + 1) for i in start), slice(0, width)) for start in starts]
            for box in boxes:
                digest.update(self._as_uploaded.read(name, box).to(torch.float32).numpy().tobytes())
        self._as_uploaded.close()
        return digest.hexdigest()

    def _weight_paths(self) -> list[Path]:
        file_names = (
            "model.safetensors",
            "model.safetensors.index.json",
            "pytorch_model.bin",
            "pytorch_model.bin.index.json",
        )
        if path := self.repository.find_first(*file_names):
            if path.suffix != ".json":
                return [path]
            shards = sorted(set(json.loads(path.read_text())["weight_map"].values()))
            return [self.repository.require(shard) for shard in shards]
        raise ModelError(
            f"{self.repository.key}: '{self.name}' has no model.safetensors or pytorch_model.bin. Name a model in "
            "transformers' format, or set model.pretrained: false to start from random weights."
        )


def forget_named_kernels(config: PreTrainedConfig) -> None:
    """Clears the config's choice of attention. It may name a Hub repository, whose code transformers would run."""
    config._attn_implementation = None  # the setter also clears it in the nested configs


def _read_config(repository: Repository, trust_remote_code: bool) -> PreTrainedConfig:
    try:
        config = AutoConfig.from_pretrained(
            repository.location,
            revision=repository.revision,
            token=repository.token or None,
            trust_remote_code=trust_remote_code,
        )
        config.get_text_config()  # this raises if there are several text configs, as in a model that makes music
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ModelError(f"'{repository.name}' has its own Python code. {HOW_TO_TRUST}") from None
        raise ModelError(f"{repository.key}: cannot use the config of '{repository.name}': {error}") from None
    return config


def _take_scheme(config: PreTrainedConfig, repository: Repository, is_pretrained: bool) -> Scheme | None:
    """Removes `quantization_config` from the config, and refuses a scheme that cannot be decoded."""
    declared = [vars(section).pop("quantization_config", None) for section in (config, config.get_text_config())]
    if not is_pretrained:
        return None
    if keys := next(filter(None, declared), None):
        return Scheme.of(keys, repository)
    if not repository.is_on_hub:  # the Hub is asked only if the weights turn out to be FP8
        refuse_modelopt(repository.find(MODELOPT_CONFIG), repository)
    return None


def _override(config: Any, overrides: dict[str, Any], path: str) -> None:
    """Applies `config_overrides` in place, also to nested configs. `path` is the recipe key, for messages."""
    for key, value in overrides.items():
        rope = getattr(config, "rope_parameters", None)
        # transformers 4 had `rope_theta` and `rope_scaling` at the top level. Both are now in `rope_parameters`.
        if key == "rope_theta" and isinstance(rope, dict) and key in rope:
            rope[key] = value
            continue
        if key == "rope_scaling" and isinstance(rope, dict) and isinstance(value, dict):
            rope.update({"rope_type" if name == "type" else name: item for name, item in value.items()})
            continue
        if not hasattr(config, key):
            raise RecipeError(f"{path}.{key}: this model's config has no such key.{did_you_mean(key, vars(config))}")
        current = getattr(config, key)
        if isinstance(current, PreTrainedConfig) and isinstance(value, dict):
            _override(current, value, f"{path}.{key}")
            continue
        try:
            setattr(config, key, {**current, **value} if isinstance(current, dict) and value else value)
        except Exception as error:
            raise RecipeError(f"{path}.{key}: {' '.join(str(error).split())}") from None


def as_id_list(ids: int | list[int] | None) -> list[int]:
    """A config's `eos_token_id` may be one id, several or none."""
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]
