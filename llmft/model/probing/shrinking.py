"""Shrinks a config and builds a tiny random model from it, to try shortcuts and layouts before any weights load."""

import copy
import re
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from llmft.model.loading.meta_model import empty_transformer

VOCAB_SIZE = 96
_MAX_PARAMETERS = 100_000_000
_WIDTH = re.compile(r"(hidden_size|_dim|_width|n_embd|n_embed|d_model|embedding_size)$")
_INNER_WIDTH = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff$|dff$")
_HEAD_DIM = re.compile(r"(^|_)head_dim$|^d_head$|^kv_channels$|_lora_rank$")
_KV_HEADS = re.compile(r"num_key_value_heads|num_kv_heads|kv_n_heads|n_head_kv")
_WINDOW = re.compile(r"^(sliding_window|attention_chunk_size|window_size|floor_scale)$")
_STATE_SPACE_KEYS = (
    ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_expand"),
    ("num_heads", "head_dim", "n_groups", "expand"),
)


def small_configs(
    config: PreTrainedConfig, split: int = 1, layers: int | None = None, unit: int = 16
) -> Iterator[PreTrainedConfig]:
    """Yields configs to try in turn, from the most shrunk to the original, since shrinking breaks some models.

    Head counts and widths stay divisible by `split`, the tensor-parallel degree, and widths also by `unit`. `layers`
    limits the number of blocks.
    """
    for head_dim in (unit, None):
        small = copy.deepcopy(config)
        try:
            _shrink(small, split, layers, unit, head_dim)
        except Exception:  # a config that validates or derives its keys in a way that these rules break
            continue
        yield small
    yield copy.deepcopy(config)


def random_model(config: PreTrainedConfig, trust_remote_code: bool, attention: str | None = "eager") -> PreTrainedModel:
    """A model with large weights and uneven norms and biases, so that any mistake shows in its output."""
    if empty_transformer(config, trust_remote_code, attention=attention).num_parameters() > _MAX_PARAMETERS:
        raise ValueError("it could not be made small")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation=attention,
            trust_remote_code=trust_remote_code,
        )
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.7 * parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def _shrink(config: PreTrainedConfig, split: int, layers: int | None, unit: int, head_dim: int | None) -> None:
    """Shrinks the config in place. Architectures name their sizes differently, so keys are recognised by pattern."""
    width, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    depth = getattr(config, "num_hidden_layers", None)
    small_heads = min(heads, 2 * max(split, 2)) if heads else 0
    if heads and width:
        small_width = small_heads * (head_dim or width // heads)
        config.num_attention_heads = small_heads
    else:
        small_width = 4 * unit
    for key, value in list(vars(config).items()):
        is_size = type(value) is int and value > 0
        if isinstance(value, PreTrainedConfig):
            _shrink(value, split, layers, unit, head_dim)
        elif isinstance(value, list) and len(value) == depth and not key.endswith("token_id"):
            # The list has one entry for each layer.
            setattr(config, key, [2 * unit * split if _INNER_WIDTH.search(key) else item for item in value[:layers]])
        elif key.endswith(("token_id", "token_index")) and value is not None:
            setattr(config, key, value if type(value) is int and value < VOCAB_SIZE else 0)
        elif not is_size:
            continue
        elif "vocab_size" in key:
            setattr(config, key, min(value, VOCAB_SIZE))
        elif _KV_HEADS.search(key) and heads and small_heads:
            setattr(config, key, small_heads if value == heads else min(value, max(small_heads // 2, 1)))
        elif _INNER_WIDTH.search(key):
            setattr(config, key, 2 * unit * split)
        elif head_dim and _HEAD_DIM.search(key):
            setattr(config, key, head_dim)
        elif head_dim and key == "rotary_dim":
            setattr(config, key, head_dim // 2)
        elif layers and key in ("first_k_dense_replace", "num_kv_shared_layers"):  # leave blocks of both sorts
            setattr(config, key, 1)
        elif _WINDOW.search(key):
            setattr(config, key, 7)  # short enough for a test sequence to exceed it
        elif value == width and _WIDTH.search(key):
            setattr(config, key, small_width)
    # In a state-space layer, the heads must fill the expanded width exactly.
    for keys in _STATE_SPACE_KEYS:
        if all(key in vars(config) for key in keys):
            heads_key, head_dim_key, groups_key, expand_key = keys
            expanded_width = getattr(config, expand_key) * small_width
            setattr(config, heads_key, 4)
            setattr(config, head_dim_key, expanded_width // 4)
            setattr(config, groups_key, 1)
    if layers and depth and depth > layers:
        config.num_hidden_layers = layers
