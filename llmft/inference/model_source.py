"""A trained model to try out: a checkpoint over its base, or an exported folder."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig
from transformers.utils import logging

from llmft import device as devices
from llmft.checkpoint.manifest import read_manifest
from llmft.checkpoint.opening import Checkpoint
from llmft.config import yaml_parsing
from llmft.config.loading import model_from_keys, recipe_from_keys
from llmft.data.prompt_format import with_environment
from llmft.data.tokenizer import tokenizer_from_files
from llmft.errors import LayoutError, ModelError
from llmft.export.rounding import round_into
from llmft.export.source import base_of, checkpoint_of, recipe_at
from llmft.export.usage import read_usage
from llmft.model.adapters.lora import require_no_code
from llmft.model.adapters.saved_adapter import saved_tensor_names
from llmft.model.adapters.two_classes import class_that_fits, repeated_for_the_other_class
from llmft.model.loading.architectures import auto_class
from llmft.model.loading.base import Base, forget_named_kernels
from llmft.model.loading.meta_model import empty_base, empty_transformer, new_transformer
from llmft.model.loading.quantized_experts import round_experts
from llmft.model.loading.quantizing import spared_weights
from llmft.model.loading.structure import token_tables
from llmft.model.loading.weights import BaseWeights
from llmft.model.probing.tiny_model import quietly
from llmft.repository import Repository
from llmft.user_code import HOW_TO_TRUST, trust_every_name, trust_names_in


@dataclass(frozen=True)
class ModelSource:
    tokenizer: Any
    prompt_format: dict[str, Any]
    stop_token_ids: list[int]
    vocab_size: int
    recipe_keys: dict[str, Any]
    """As much of the run's recipe as is known."""
    base: Base | None
    checkpoint: Checkpoint | None = None
    folder: Path | None = None
    trust_remote_code: bool = False
    is_the_users_word: bool = False
    """Whether `recipe_keys` are from the user's own recipe, or the user has said to trust them."""

    @classmethod
    def at(
        cls, source: str, overrides: Sequence[str] = (), best: bool = False, is_trusted: bool = False
    ) -> "ModelSource":
        """Code runs only on the user's word: `is_trusted`, the overrides, or a recipe as the source."""
        trust_names_in(overrides)
        given = yaml_parsing.apply_overrides({}, [own for own in overrides if own.startswith("model.")])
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
        written = recipe_at(source)
        recipe = written and recipe_from_keys(written.as_given, overrides) if overrides else written
        checkpoint = checkpoint_of(recipe.save_folder if recipe and overrides else source, best)
        identity, base = checkpoint.identity, base_of(checkpoint, recipe, is_trusted)
        require_no_code(identity.lora or {}, checkpoint.path)
        return cls(
            tokenizer=tokenizer_from_files(checkpoint.tokenizer_files, base.trust_remote_code),
            prompt_format=with_environment(identity.prompt_format),
            stop_token_ids=identity.stop_token_ids,
            vocab_size=identity.vocab_size,
            recipe_keys=written.as_given if written else checkpoint.recipe,
            base=class_that_fits(base, checkpoint.weight_shapes),
            checkpoint=checkpoint,
            trust_remote_code=base.trust_remote_code,
            is_the_users_word=is_trusted or written is not None,
        )

    @classmethod
    def _exported(cls, folder: Path, overrides: Sequence[str], trust: bool) -> "ModelSource":
        usage = read_usage(folder)
        keys = yaml_parsing.literal(usage.get("recipe", {}))
        model = yaml_parsing.apply_overrides(keys, [o for o in overrides if o.startswith("model.")]).get("model") or {}
        adapter = folder / "adapter_config.json"
        name = model.get("pretrained_model_name_or_path")
        if adapter.is_file() and not name:
            name = yaml_parsing.literal(json.loads(adapter.read_text()).get("base_model_name_or_path"))
        if adapter.is_file() and not name:
            raise ModelError(f"{adapter} names no base model. Write its id or folder there as base_model_name_or_path.")
        if adapter.is_file():
            require_no_code(json.loads(adapter.read_text()), str(adapter))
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
        needs_base = adapter.is_file() or bool(name and overrides)  # a merged model does only to be compared with it
        base = Base.find(model_from_keys(model | {"pretrained_model_name_or_path": name})) if needs_base else None
        if base and adapter.is_file():
            base = class_that_fits(base, saved_tensor_names(Repository(str(folder), "SOURCE")))
        return cls(
            tokenizer=tokenizer,
            prompt_format=with_environment(prompt_format),
            stop_token_ids=stops if isinstance(stops, list) else [] if stops is None else [stops],
            vocab_size=usage.get("vocab_size", 0),
            recipe_keys=keys,
            base=base,
            folder=folder,
            trust_remote_code=trust,
            is_the_users_word=trust,
        )

    @property
    def description(self) -> str:
        """It differs between any two sets of weights that a user is likely to mix up."""
        if checkpoint := self.checkpoint:  # a run that was rolled back has other weights at the same step
            name = f"step {checkpoint.progress.step} of the run {checkpoint.identity.run_id}"
            files = read_manifest(checkpoint.path).files
            marks = sorted(record.sha256 for file, record in files.items() if file.startswith("model-"))
        else:
            assert self.folder is not None
            name, paths = self.folder.resolve().name, [*self.folder.glob("*.safetensors"), *self.folder.glob("*.bin")]
            marks = sorted(f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in paths)
        return f"{name} (weights {hashlib.sha256(str(marks).encode()).hexdigest()[:8]})"

    @property
    def day(self) -> date | None:
        """The date that the template printed in training, if it prints one."""
        return date.fromisoformat(self.prompt_format["date"]) if "date" in self.prompt_format else None

    @property
    def stops(self) -> list[int]:
        return list(dict.fromkeys([*self.stop_token_ids, self.tokenizer.eos_token_id]))

    def load_base(self, dtype: torch.dtype) -> Any:
        """As the run saw it: in 4 bits for QLoRA, and with rows for any new tokens."""
        assert self.base is not None
        base, is_nf4 = self.base, bool(self.checkpoint and self.checkpoint.identity.base.quantization)
        options = {**_placement(dtype), "trust_remote_code": base.trust_remote_code}
        if is_nf4:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
                llm_int8_skip_modules=_spared_layers(base)
                if self.checkpoint and self.checkpoint.identity.base.spares_layers
                else None,
            )
        with quietly():
            if base.scheme:  # transformers would run some schemes as they are, and those not as training did
                options["state_dict"] = _decoded_tensors(base, dtype)
                model = _load(base.name, base.as_wrapper, config=copy.deepcopy(base.config), **options)
            elif base.pretrained:
                options |= {"revision": base.repository.revision, "token": base.repository.token or None}
                model = _load(base.name, base.as_wrapper, config=copy.deepcopy(base.config), **options)
            else:
                model = new_transformer(base.config, base.trust_remote_code, dtype, None, base.as_wrapper)
                model.to(devices.claim_device(0))
            if self.checkpoint and self.checkpoint.identity.base.quantizes_experts:
                round_experts(model)
            if self.vocab_size > (rows := len(model.get_input_embeddings().weight)):
                model.resize_token_embeddings(self.vocab_size, mean_resizing=False)
                for table in token_tables(model):
                    table.weight.data[rows:] = table.weight.data[:rows].mean(0)
        return model.eval()

    def load_trained(self, dtype: torch.dtype) -> Any:
        if self.checkpoint:
            return _with_checkpoint(self.load_base(dtype), self.checkpoint).eval()
        assert self.folder is not None
        if (self.folder / "adapter_config.json").is_file():
            assert self.base is not None
            # An export for two classes repeats each tensor under names that this class does not have.
            names = saved_tensor_names(Repository(str(self.folder), "SOURCE"))
            check: Any = "ignore" if repeated_for_the_other_class(self.base, names) else "warn"
            return PeftModel.from_pretrained(self.load_base(dtype), self.folder, strict_adapter_check=check).eval()
        return _load(self.folder, trust_remote_code=self.trust_remote_code, **_placement(dtype)).eval()


def _spared_layers(base: Base) -> list[str] | None:
    """The layers that a 4-bit upload keeps in 16 bits, and the head. None leaves the choice to transformers."""
    if not base.scheme:
        return None
    plain = empty_base(base)
    spared, head = spared_weights(BaseWeights(base.files, plain)), plain.get_output_embeddings()
    layers = [name for name, layer in plain.named_modules() if f"{name}.weight" in spared or layer is head]
    return layers if spared else None


def _decoded_tensors(base: Base, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, stored in base.files.tensors.items():
        tensor = base.files.read(name)
        tensors[name] = tensor if tensor.dtype == stored.dtype else tensor.to(dtype)
    base.files.close()
    return tensors


def _load(name: str | Path, as_wrapper: bool = False, **options: Any) -> Any:
    too_large = LayoutError(
        f"{name} does not fit on the visible GPUs. Use more of them, or run on the CPU with CUDA_VISIBLE_DEVICES=''."
    )
    options["use_kernels"] = False  # on a GPU, transformers would fetch kernels from the Hub and run them unchecked
    try:
        trust = options["trust_remote_code"]
        config = options.get("config") or AutoConfig.from_pretrained(name, trust_remote_code=trust)
        forget_named_kernels(config)
        if "state_dict" in options:  # only a concrete class takes one, and then in place of a folder
            empty = empty_transformer(config, trust, as_wrapper=as_wrapper)
            model = type(empty).from_pretrained(None, **options | {"config": empty.config})
        else:
            model = auto_class(config, as_wrapper).from_pretrained(name, **options | {"config": config})
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ModelError(f"{name} has its own Python code. {HOW_TO_TRUST}") from None
        if "offload" in str(error):
            raise too_large from None
        raise ModelError(f"{name} has no model that loads: {str(error).splitlines()[0]}") from None
    if any(parameter.is_meta for parameter in model.parameters()):  # offloaded: trained values would not reach these
        raise too_large
    return model


def inference_dtype(precision: str | None) -> torch.dtype:
    device = devices.claim_device(0)
    devices.advise_fp16(precision, device, "--precision fp16")
    return devices.compute_dtype(precision, device)


def _placement(dtype: torch.dtype) -> dict[str, Any]:
    """Spread over all GPUs, if there are any."""
    return {"dtype": dtype, "device_map": "auto" if devices.visible_gpus() else None}


@torch.no_grad()
def _with_checkpoint(model: Any, checkpoint: Checkpoint) -> Any:
    if checkpoint.identity.lora:
        with quietly():
            model = get_peft_model(model, LoraConfig.from_peft_type(**checkpoint.identity.lora))
    for name in checkpoint.weight_shapes:
        round_into(model.get_parameter(name).data, checkpoint.read_weight(name))
    return model
