"""Replaces the forwards of a model's layers with the ones that training uses."""

import re

from torch import nn
from transformers import PreTrainedModel

from llmft.model.adapters.fused_lora import fuse_lora
from llmft.model.forward.experts import group_experts
from llmft.model.forward.fp32_sums import sum_embedding_gradients_in_fp32
from llmft.model.forward.fused_layers import fuse_layers
from llmft.model.forward.mixers import isolate_mixers
from llmft.model.forward.scorer import Shortcuts
from llmft.model.kernels import FUSED, Kernels
from llmft.model.loading.structure import block_list, language_model


def replace_forwards(transformer: PreTrainedModel, shortcuts: Shortcuts, kernels: Kernels, is_compiled: bool) -> None:
    """Call this before the model is split or wrapped."""
    text_model = language_model(transformer)
    fuse_lora(transformer, kernels, shortcuts.shared_inputs)
    for module in transformer.modules():
        if isinstance(module, nn.Embedding) and any(weight.requires_grad for weight in module.parameters()):
            sum_embedding_gradients_in_fp32(module)
    if shortcuts.replaces_layers:
        group_experts(text_model, kernels)
        if kernels.enabled & FUSED and not is_compiled:  # the compiler fuses a whole block by itself
            fuse_layers(text_model, kernels)
    isolate_mixers(transformer, shortcuts.mixers, kernels)


def attention_that_keeps_scores(transformer: PreTrainedModel, shortcuts: Shortcuts, is_gpu: bool) -> list[nn.Module]:
    """The attention layers that keep their whole score matrix for backward, unless they are recomputed.

    This happens only with padded rows, which run the model's own attention.
    """
    settings = vars(transformer.config.get_text_config())
    has_dropout = any(value for key, value in settings.items() if re.fullmatch(r"att\w*_p?drop(out)?\w*", key))
    if shortcuts.packs or (shortcuts.attention == "sdpa" and (is_gpu or not has_dropout)):
        return []
    return [
        part for block in block_list(transformer) for part in block.children() if "Attention" in type(part).__name__
    ]
