"""Finds the trained model that a command names: a checkpoint on top of its base, or an exported folder."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.utils import logging

from llmft.checkpoint.manifest import read_manifest
from llmft.checkpoint.reader import WEIGHTS, Checkpoint
from llmft.config import yaml_parsing
from llmft.config.loader import model_from_keys, recipe_from_keys
from llmft.config.model import Model
from llmft.config.recipe import Recipe
from llmft.data.encode.tokenizer import tokenizer_from_files
from llmft.data.images.processor import ImageProcessor
from llmft.data.prompt_format import PromptFormat
from llmft.distributed.topology import Degrees
from llmft.errors import ModelError
from llmft.export.config_files import stop_token_ids_of
from llmft.export.rounding import round_into
from llmft.export.source import base_of, checkpoint_of, recipe_at
from llmft.export.usage import labels_in, objective_for, read_usage
from llmft.inference.options import EvalOptions, Options
from llmft.io import storage
from llmft.io.repository import Repository
from llmft.io.user_code import HOW_TO_TRUST, trust_every_name, trust_names_in
from llmft.layout.blueprint import Blueprint
from llmft.layout.model_spec import ModelSpec, specify_model
from llmft.model.adapters.lora import require_no_code
from llmft.model.adapters.saved_adapter import saved_tensor_names
from llmft.model.adapters.wrapper_names import class_that_fits
from llmft.model.loading.base import Base, as_id_list
from llmft.model.loading.meta_model import MetaModel, empty_base


@dataclass
class ModelSource:
    tokenizer: Any
    prompt_format: PromptFormat
    vocab_size: int
    recipe_keys: dict[str, Any]
    """As much of the run's recipe as is known."""
    base: Base | None
    checkpoint: Checkpoint | None = None
    folder: Path | None = None
    trust_remote_code: bool = False
    is_recipe_trusted: bool = False
    """Whether `recipe_keys` come from the user's own recipe file, or the user has said to trust them."""
    gets_images: bool = False
    """Whether the model must be loaded with its tower. The command sets this once it has read its inputs."""

    @classmethod
    def of(cls, options: Options) -> "ModelSource":
        overrides = options.overrides if isinstance(options, EvalOptions) else []
        written = recipe_from_keys(options.recipe_keys) if options.recipe_keys else None
        return cls.at(options.source, overrides, options.best, options.trust_remote_code, written)

    @classmethod
    def at(
        cls,
        source: str,
        overrides: Sequence[str] = (),
        best: bool = False,
        is_trusted: bool = False,
        written: Recipe | None = None,
    ) -> "ModelSource":
        """Code may run only if the user vouches for it: by `is_trusted`, in an override, or in a recipe.

        That recipe is `source`, or else `written`, whose `save_folder` is `source`.
        """
        trust_names_in(overrides)
        given = yaml_parsing.apply_overrides({}, _model_overrides(overrides))
        is_trusted = is_trusted or yaml_parsing.select(given, "model.trust_remote_code") is True
        if is_trusted:
            trust_every_name()
        logging.disable_progress_bar()
        folder = Path(source).expanduser()
        if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
            if best:
                raise ModelError(
                    f"--best: {source} is an export, which holds one model. Name its run, or leave --best out."
                )
            return cls._exported(folder, overrides, is_trusted)
        written = written or recipe_at(source)
        recipe = recipe_from_keys(written.as_given, overrides) if written and overrides else written
        checkpoint = checkpoint_of(recipe.save_folder if recipe and overrides else source, best)
        identity = checkpoint.identity
        base = base_of(checkpoint, recipe, is_trusted)
        require_no_code(identity.lora or {}, checkpoint.path)
        stops = stop_token_ids_of(checkpoint, base)
        return cls(
            tokenizer=tokenizer_from_files(checkpoint.tokenizer_files, base.trust_remote_code),
            prompt_format=PromptFormat.from_json(identity.prompt_format, stops).with_environment(),
            vocab_size=identity.vocab_size,
            recipe_keys=written.as_given if written else checkpoint.recipe,
            base=class_that_fits(base, checkpoint.weight_shapes),
            checkpoint=checkpoint,
            trust_remote_code=base.trust_remote_code,
            is_recipe_trusted=is_trusted or written is not None,
        )

    @classmethod
    def _exported(cls, folder: Path, overrides: Sequence[str], trust: bool) -> "ModelSource":
        usage = read_usage(folder)
        keys = yaml_parsing.literal(usage.get("recipe", {}))
        model = yaml_parsing.apply_overrides(keys, _model_overrides(overrides)).get("model") or {}
        adapter = folder / "adapter_config.json"
        name = model.get("pretrained_model_name_or_path")
        if adapter.is_file():
            adapter_config = json.loads(adapter.read_text())
            if not name:
                name = yaml_parsing.literal(adapter_config.get("base_model_name_or_path"))
                model.setdefault("revision", yaml_parsing.literal(adapter_config.get("revision")))
            if not name:
                raise ModelError(
                    f"{adapter} names no base model. Write its id or folder there as base_model_name_or_path."
                )
            require_no_code(adapter_config, str(adapter))
        model |= {"trust_remote_code": trust}
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise ModelError(f"{folder} has its own Python code. {HOW_TO_TRUST}") from None
            raise ModelError(f"{folder} has no tokenizer that loads: {str(error).splitlines()[0]}") from None
        generation = folder / "generation_config.json"
        stops = json.loads(generation.read_text()).get("eos_token_id") if generation.is_file() else None
        prompt_format = usage.get("prompt_format") or {"kind": "chat" if tokenizer.chat_template else "plain"}
        # A merged model needs its base only in order to be compared with it.
        needs_base = adapter.is_file() or bool(name and overrides)
        base = Base.find(model_from_keys(model | {"pretrained_model_name_or_path": name})) if needs_base else None
        if base and adapter.is_file():
            base = class_that_fits(
                base.with_head(labels_in(usage)), saved_tensor_names(Repository(str(folder), "SOURCE"))
            )
        source = cls(
            tokenizer=tokenizer,
            prompt_format=PromptFormat.from_json(prompt_format, as_id_list(stops)).with_environment(),
            vocab_size=usage.get("vocab_size", 0),
            recipe_keys=keys,
            base=base,
            folder=folder,
            trust_remote_code=trust,
            is_recipe_trusted=trust,
        )
        if not usage and (labels := source.labels):  # another program has trained this classifier
            keys["objective"] = yaml_parsing.literal(objective_for(labels))
            rows, kind = ("RANKED", prompt_format["kind"]) if len(labels) == 1 else ("CLASS", "text")
            source.prompt_format = PromptFormat.from_json({"kind": kind, "rows": rows})
        return source

    @property
    def labels(self) -> tuple[str, ...]:
        """The outputs of a classifier or a reward model. A language model has none."""
        return self.underlying_base.labels

    @property
    def description(self) -> str:
        """A name that differs between any two sets of weights, and is the same for a copy."""
        if checkpoint := self.checkpoint:  # a run that was rolled back has other weights at the same step
            name = f"step {checkpoint.progress.step} of the run {checkpoint.identity.run_id}"
            digests = read_manifest(checkpoint.path).weight_digests
        else:
            assert self.folder is not None
            name = "an export"
            paths = [*self.folder.glob("*.safetensors"), *self.folder.glob("*.bin")]
            digests = sorted(storage.sha256(str(path)) for path in paths)
        return f"{name} (weights {hashlib.sha256(str(digests).encode()).hexdigest()[:8]})"

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        return self.prompt_format.stops(self.tokenizer)

    @property
    def quantization(self) -> Any:
        return self.checkpoint.identity.base.quantization if self.checkpoint else None

    @cached_property
    def underlying_base(self) -> Base:
        """The base model under the trained weights. A merged export is its own base."""
        if self.checkpoint or self._adapter:
            assert self.base is not None
            return self.base
        try:
            base = Base.find(
                Model(pretrained_model_name_or_path=str(self.folder), trust_remote_code=self.trust_remote_code)
            )
            return base.with_head(base.stored_labels)
        except ModelError as error:
            if HOW_TO_TRUST in str(error):
                raise
            reason = str(error).removeprefix("model.pretrained_model_name_or_path: ").splitlines()[0]
            raise ModelError(f"{self.folder} has no model that loads: {reason}") from None

    @cached_property
    def processor(self) -> ImageProcessor:
        kwargs = (self.recipe_keys.get("model") or {}).get("processor_kwargs", {})
        if self.checkpoint:
            kwargs = self.checkpoint.identity.settings.get("model.processor_kwargs", {})
        return ImageProcessor(self.underlying_base.repository, self.tokenizer, kwargs)

    @property
    def began_as_its_base(self) -> bool:
        """Whether the run's model gave the same results as its base at step 0."""
        assert self.checkpoint is not None
        starts = ("load_path", "model.pretrained_lora_id_or_path")
        lora = self.checkpoint.identity.lora or {}
        is_continued = any(yaml_parsing.select(self.checkpoint.recipe, key) for key in starts)
        return self.underlying_base.pretrained and not is_continued and lora.get("init_lora_weights") is not False

    def base_model(self, degrees: Degrees) -> Blueprint:
        """Describes the base as the run saw it: in 4 bits for QLoRA, and with embedding rows for any new tokens."""
        assert self.base is not None
        return Blueprint(self._spec(self.base, degrees, with_adapter=False))

    def trained_model(self, degrees: Degrees, prefix: str = WEIGHTS) -> Blueprint:
        """Describes the trained model. Where a checkpoint has a weight under `prefix`, that one is used instead."""
        spec = self._spec(self.underlying_base, degrees, with_adapter=True)
        if self.checkpoint is None:
            return Blueprint(spec)
        weights = partial(_CheckpointWeights, self.checkpoint, prefix)
        return Blueprint(spec, seed=self.checkpoint.progress.rng_seed, trained_weights=weights)

    @property
    def _adapter(self) -> str | None:
        return str(self.folder) if self.folder and (self.folder / "adapter_config.json").is_file() else None

    def _spec(self, base: Base, degrees: Degrees, with_adapter: bool) -> ModelSpec:
        settings = Model(pretrained_model_name_or_path=base.name).model_copy(
            update={
                "quantization": self.quantization,
                "pretrained_lora_id_or_path": self._adapter if with_adapter else None,
            }
        )
        rows = len(empty_base(base).get_input_embeddings().weight)
        # A checkpoint knows its new tokens. For an export, `llmft.json` shows only how far the embedding has grown.
        grown = [] if self.checkpoint or (with_adapter and self._adapter) else list(range(rows, self.vocab_size))
        processor = self.processor if self.gets_images else None
        spec = specify_model(settings, base, degrees, 0, grown, self.checkpoint, with_adapter, processor)
        return replace(spec, vocab_size=max(spec.vocab_size, self.vocab_size)) if self.checkpoint else spec


def _model_overrides(overrides: Sequence[str]) -> list[str]:
    return [override for override in overrides if override.startswith("model.")]


@dataclass(frozen=True)
class _CheckpointWeights:
    """A checkpoint's weights, rounded as an export rounds them, so that both give the same answers."""

    checkpoint: Checkpoint
    prefix: str
    meta: MetaModel

    def __contains__(self, name: str) -> bool:
        return name in self._dtypes

    @cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        stored = self.checkpoint.weight_shapes
        return {name: parameter.dtype for name, parameter in self.meta.model.named_parameters() if name in stored}

    def read(self, name: str) -> torch.Tensor:
        prefix = self.prefix if self.prefix + name in self.checkpoint.shapes else WEIGHTS
        exact = self.checkpoint.read(prefix + name)
        return round_into(torch.empty(exact.shape, dtype=self._dtypes[name]), exact)
