"""Builds the model and its adapters on the meta device, where it has every shape and name but no weights."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from llmft.errors import ModelError
from llmft.io import console
from llmft.model.adapters.lora import add_adapters
from llmft.model.loading.architectures import auto_class, for_the_language_model, no_classifier, with_labels
from llmft.model.loading.base import Base
from llmft.model.loading.structure import (
    SCORE_LAYER,
    beside_the_language_model,
    is_classifier,
    is_within,
    language_model,
)
from llmft.model.loading.weights import BaseWeights

_LARGER_THAN_ANY_BUFFER = 1 << 26  # elements


@dataclass(frozen=True)
class MetaModel:
    model: nn.Module
    """The PEFT model, or the transformers model for a full fine-tune. Its parameter names are the checkpoint's."""
    transformer: PreTrainedModel
    """The transformers model inside `model`."""
    origins: dict[str, tuple[str, ...]]
    """For each parameter or buffer that starts from the base, its names in the plain model, which has no adapters.

    A tied parameter has several names.
    """
    weights: BaseWeights | None
    """None if the model starts from random weights, or was built without reading the base's files."""


def build_meta_model(
    base: Base,
    lora: LoraConfig | None,
    *,
    vocab_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    attention: str | None = None,
    with_weights: bool = True,
    towers: Collection[str] | None = None,
) -> MetaModel:
    """Builds the base with its adapters, and records which stored weight each parameter starts from.

    Frozen parameters have `dtype`. `vocab_size` grows the embedding and the head, and never shrinks them. The base's
    files need not hold the `towers`, which by default are all that a wrapper has beside its language model.
    """
    transformer = empty_base(base, dtype, attention)
    weights = BaseWeights(base.files, transformer) if with_weights and base.pretrained else None
    if weights:
        _untie_if_stored_apart(transformer, weights)
        optional_parts = beside_the_language_model(transformer) if towers is None else towers
        if base.labels and base.labels != base.stored_labels:  # the head is new, even if the base has one of that shape
            weights.leave_out(f"{SCORE_LAYER}.weight")
            optional_parts = [*optional_parts, SCORE_LAYER]
        _check_shapes(transformer, weights, base.name, optional_parts)
    _keep_modules_in_fp32(transformer, dtype)
    if vocab_size and vocab_size > transformer.get_input_embeddings().weight.shape[0]:
        _grow_vocabulary(transformer, vocab_size)

    plain_state = transformer.state_dict(keep_vars=True)
    aliases = defaultdict(list)
    for name, tensor in plain_state.items():
        aliases[id(tensor)].append(name)
    model = add_adapters(transformer, lora) if lora else transformer

    origins = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names = aliases.get(id(tensor))
        # PEFT copies modules_to_save, so those are found by name rather than by identity.
        plain_name = re.sub(r"^base_model\.model\.|\.modules_to_save\.default|\.base_layer", "", name)
        if not names and plain_name in plain_state:
            names = aliases[id(plain_state[plain_name])]
        if names:
            origins[name] = tuple(names)
    return MetaModel(model, transformer, origins, weights)


def empty_base(base: Base, dtype: torch.dtype = torch.float32, attention: str | None = None) -> PreTrainedModel:
    return empty_transformer(base.config, base.trust_remote_code, dtype, attention, base.as_wrapper, base.labels)


def empty_transformer(
    config: PreTrainedConfig,
    trust_remote_code: bool,
    dtype: torch.dtype = torch.float32,
    attention: str | None = None,
    as_wrapper: bool = False,
    labels: Sequence[str] = (),
) -> PreTrainedModel:
    """Builds a model whose parameters are on the meta device.

    Its buffers are real, because the computed ones, such as rotary frequencies, cannot be loaded from any file.
    """
    try:
        with init_empty_weights(include_buffers=False), _LargeOnMeta():
            model = new_transformer(config, trust_remote_code, dtype, attention, as_wrapper, labels)
    except ModelError:
        raise
    except Exception as error:  # the model's code rejects its config, or needs a library that is missing
        if "Unrecognized configuration class" not in str(error):
            raise ModelError(
                f"cannot build this {config.model_type} model: {' '.join(str(error).split()):.300}"
            ) from error
        raise ModelError(
            f"model.pretrained_model_name_or_path: a {config.model_type} model is not a causal language model. "
            "Name one that AutoModelForCausalLM or AutoModelForMultimodalLM loads."
        ) from None
    model.tie_weights()  # moving the parameters to meta made each one a new object, which untied them
    return model


def new_transformer(
    config: PreTrainedConfig,
    trust_remote_code: bool,
    dtype: torch.dtype,
    attention: str | None,
    as_wrapper: bool,
    labels: Sequence[str] = (),
) -> PreTrainedModel:
    model = auto_class(config, as_wrapper, labels).from_config(
        with_labels(config, labels),
        dtype=dtype,
        attn_implementation=for_the_language_model(config, attention),
        trust_remote_code=trust_remote_code,
    )
    if labels:
        head = getattr(model, SCORE_LAYER, None)
        if not is_classifier(model) or type(head) is not nn.Linear or head.bias is not None:
            raise no_classifier(config)
        # The model refuses padded rows unless it can find their ends. The scorer does not use what it finds.
        for section in (model.config, model.config.get_text_config()):
            section.pad_token_id = getattr(section, "pad_token_id", None) or 0
    elif model.get_output_embeddings() is None and (text_model := language_model(model)) is not model:
        model.get_output_embeddings = text_model.get_output_embeddings  # some wrappers do not delegate this method
    return model


def unload_towers(transformer: PreTrainedModel, towers: Collection[str], kept: Collection[nn.Parameter] = ()) -> None:
    """Removes the towers' parameters, so that they take no memory and are never read. Those in `kept` are frozen."""
    for name, parameter in list(transformer.named_parameters(remove_duplicate=False)):
        if not is_within(name, towers):
            continue
        if parameter in kept:
            parameter.requires_grad_(False)
        else:
            owner, _, attribute = name.rpartition(".")
            transformer.get_submodule(owner).register_parameter(attribute, None)


class _LargeOnMeta(TorchFunctionMode):
    """Creates large tensors directly on the meta device.

    accelerate moves a parameter to meta only after allocating it, and one layer's experts can exceed the host's memory.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # transformers initialises every weight, and `normal_` takes milliseconds even though it does nothing on meta.
        if function.__name__ == "normal_" and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        if function in (torch.empty, torch.zeros, torch.randn) and "out" not in kwargs:
            on_meta = function(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() >= _LARGER_THAN_ANY_BUFFER:
                return on_meta
        return function(*args, **kwargs)


def _untie_if_stored_apart(model: PreTrainedModel, weights: BaseWeights) -> None:
    """Unties the head if the config ties it but the files hold two different tensors, as transformers does."""
    head = model.get_output_embeddings()
    parameters = model.named_parameters(remove_duplicate=False)
    names = [name for name, parameter in parameters if head and parameter is head.weight and name in weights]
    if len(names) == 2:
        rows, width = weights.shapes[names[0]]
        sample = (slice(0, min(rows, 512)), slice(0, width))
        if not torch.equal(weights.read(names[0], sample), weights.read(names[1], sample)):
            console.notice(f"the config ties {' and '.join(names)}, but the stored tensors differ; they stay apart")
            head.weight = nn.Parameter(torch.empty_like(head.weight))
            model.config.tie_word_embeddings = False


def _check_shapes(model: PreTrainedModel, weights: BaseWeights, base_name: str, towers: Collection[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    stored_ids = {id(parameter) for key, parameter in parameters.items() if key in weights}
    missing = [key for key, parameter in parameters.items() if id(parameter) not in stored_ids]
    if missing := [key for key in missing if not is_within(key, towers)]:
        raise ModelError(
            f"the files of '{base_name}' lack {len(missing)} of the model's weights, such as {missing[0]}. "
            "Check that the download is whole, and that model.config_overrides adds no layers."
        )
    for key, parameter in parameters.items():
        if key in weights and weights.shapes[key] != tuple(parameter.shape):
            raise ModelError(
                f"{key} is {weights.shapes[key]} in the files of '{base_name}', but {tuple(parameter.shape)} by its "
                "config. model.config_overrides cannot change the shape of pretrained weights."
            )


def _keep_modules_in_fp32(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Upcasts the modules that the architecture lists as needing fp32, as `from_pretrained` would."""
    patterns = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns):
            tensor.data = tensor.data.float()


def _grow_vocabulary(model: PreTrainedModel, size: int) -> None:
    with torch.device("meta"):
        model.resize_token_embeddings(size, mean_resizing=False)
