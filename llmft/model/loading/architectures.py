"""Which class of transformers runs a config on text.

A multimodal base names a wrapper class. Where transformers also has a class for its language model alone, as for
Qwen3.5 and Llama 4, training takes that one. The two give the same parameters different names.
"""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
)


def auto_class(config: PreTrainedConfig, as_wrapper: bool = False) -> Any:
    """`as_wrapper` takes the wrapper even if there is a class for the language model alone."""
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and (as_wrapper or not is_causal):
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


def has_two_classes(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForCausalLM` builds another class than the wrapper."""
    kind = type(config)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING or kind not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return False
    return MODEL_FOR_CAUSAL_LM_MAPPING[kind] is not MODEL_FOR_MULTIMODAL_LM_MAPPING[kind]


def for_the_language_model(config: PreTrainedConfig, attention: str | None) -> str | dict[str, str] | None:
    """`attn_implementation` for a model whose towers never run, and may refuse any but their own."""
    text = config.get_text_config()
    if attention is None or text is config:
        return attention
    own = {key: attention if getattr(config, key, None) is text else "eager" for key in config.sub_configs}
    return {"": attention, **own}


def per_layer(config: PreTrainedConfig, key: str) -> list[Any]:
    """A setting's value in each layer, or its one value. Some, such as Gemma 4's head counts, differ by layer."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    return [getattr(layer, key, None) for layer in layers]
