"""Chooses the transformers class that runs a config on text.

A multimodal base names a wrapper class. Where transformers also has a class for the language model alone, as for
Qwen3.5 and Llama 4, training uses that one. The two classes give the same parameters different names.
"""

import copy
from collections.abc import Sequence
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
)

from llmft.errors import ModelError


def auto_class(config: PreTrainedConfig, as_wrapper: bool = False, labels: Sequence[str] = ()) -> Any:
    """With `as_wrapper`, the wrapper is chosen even if there is a class for the language model alone."""
    if labels:
        if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise no_classifier(config)
        return AutoModelForSequenceClassification
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and (as_wrapper or not is_causal):
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


def no_classifier(config: PreTrainedConfig) -> ModelError:
    return ModelError(
        "model.pretrained_model_name_or_path: transformers has no classifier with a linear head for "
        f"{config.model_type} models, so nothing could load the export. Name another model; or teach this one to write "
        "the label, with objective.name: sft."
    )


def with_labels(config: PreTrainedConfig, labels: Sequence[str]) -> PreTrainedConfig:
    """Copies the config, and names a classifier's outputs in the copy if there are any."""
    config = copy.deepcopy(config)
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    return config


def has_two_classes(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForCausalLM` builds a different class from the multimodal wrapper."""
    config_class = type(config)
    if config_class not in MODEL_FOR_CAUSAL_LM_MAPPING or config_class not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return False
    return MODEL_FOR_CAUSAL_LM_MAPPING[config_class] is not MODEL_FOR_MULTIMODAL_LM_MAPPING[config_class]


def for_the_language_model(config: PreTrainedConfig, attention: str | None) -> str | dict[str, str] | None:
    """The `attn_implementation` that gives `attention` to the language model only.

    The towers keep their default, because they may refuse an implementation that is not their own.
    """
    text_config = config.get_text_config()
    if attention is None or text_config is config:
        return attention
    return {"": attention} | {key: attention for key in config.sub_configs if getattr(config, key, None) is text_config}


def per_layer(config: PreTrainedConfig, key: str) -> list[Any]:
    """A config key's value in each layer, or its single value. Some, such as Gemma 4's head counts, differ by layer."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    return [getattr(layer, key, None) for layer in layers]
