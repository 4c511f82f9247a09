"""Shrinks a config and builds a tiny random model from it, to check optimisations and layouts before weights load."""

import copy
import math
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from llmft.model.loading.meta_model import empty_transformer, new_transformer

VOCAB_SIZE = 96
_MAX_PARAMETERS = 100_000_000
_WIDTH = re.compile(r"(hidden_size|_dim|_width|n_embd|n_embed|d_model|embedding_size)$")
_INNER_WIDTH = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff$|dff$")
_HEAD_DIM = re.compile(r"(^|_)head_dim$|^d_head$|^kv_channels$|_lora_rank$")
_KV_HEADS = re.compile(r"num_key_value_heads|num_kv_heads|kv_n_heads|n_head_kv")
_WINDOW = re.compile(r"^(sliding_window|attention_chunk_size|window_size|floor_scale)$")
_TOWER_SIZE = re.compile(r"(size|dim|channels|num_embeddings)$")
_TOWER_WIDTH = 64
_INDEXER_HEADS = re.compile(r"index(er)?_(n|num)_heads")
_LINEAR_HEADS = re.compile(r"linear_num_(key|value)_heads")
_MAX_COUNTS = {
    r"(moe_)?(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|moe_top_?k": 2,
    r"n_group|num_expert_group": 2,
    r"topk_group": 1,
    r"index_topk|indexer_budget": 8,  # sparse attention must have to choose among a test sequence's tokens
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size|hidden_size_per_layer_input": 16,
    r"mamba_num_heads": 8,
}
"""The largest value that the tiny config keeps for the keys that match each pattern."""
_STATE_SPACE_KEYS = (
    ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_expand"),
    ("num_heads", "head_dim", "n_groups", "expand"),
)


def small_configs(
    config: PreTrainedConfig, split: int = 1, layers: int | None = None, unit: int = 16
) -> Iterator[PreTrainedConfig]:
    """Yields configs to try in turn, from the most shrunk to the original, since shrinking breaks some models.

    Head counts and widths stay divisible by `split`, the number of ranks that split the heads, and widths also by
    `unit`. `layers` limits the number of blocks.
    """
    is_wrapper = config.get_text_config() is not config
    tower_choices = (True, False) if is_wrapper else (False,)
    for narrows_towers, head_dim in product(tower_choices, (unit, None)):
        small = copy.deepcopy(config)
        try:
            if narrows_towers:
                _narrow_towers(small, small.get_text_config())
            _shrink(small, split, layers, unit, head_dim)
            if hasattr(tower := getattr(small, "vision_config", None), "out_hidden_size"):
                tower.out_hidden_size = small.get_text_config().hidden_size  # type: ignore[union-attr]
        except Exception:  # the config validates or derives its keys in a way that these rules break
            continue
        yield small
    yield copy.deepcopy(config)


def require_small(config: PreTrainedConfig, trust_remote_code: bool, as_wrapper: bool) -> None:
    empty = empty_transformer(config, trust_remote_code, attention="eager", as_wrapper=as_wrapper)
    if empty.num_parameters() > _MAX_PARAMETERS:
        raise ValueError("it could not be made small")


def random_model(
    config: PreTrainedConfig, trust_remote_code: bool, attention: str | None = "eager", as_wrapper: bool = False
) -> PreTrainedModel:
    """Builds a model with large weights, uneven norms and biases, and a long memory, so that any mistake shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = new_transformer(config, trust_remote_code, torch.float32, attention, as_wrapper)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # a recurrent state's decay rate; by default it fades within a token or two
                parameter.uniform_(-5.0, -3.0)
            elif name.endswith("dt_bias"):  # by default, Mamba writes next to nothing into its state
                parameter.uniform_(-1.0, 0.0)
            elif parameter.ndim > 1:
                parameter.normal_(std=0.7 * parameter.shape[-1] ** -0.5)
            elif (parameter == (getattr(config, "initializer_range", None) or math.nan)).all():
                parameter.mul_(1 + 0.1 * torch.randn_like(parameter))  # as in nGPT, whose forward scales it up to 1
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def _shrink(config: PreTrainedConfig, split: int, layers: int | None, unit: int, head_dim: int | None) -> None:
    """Shrinks the config in place. Architectures name their sizes differently, so keys are recognised by pattern."""
    by_layer = config.to_dict().get("per_layer_config") if config.is_heterogeneous else None
    config.per_layer_config = None
    width = getattr(config, "hidden_size", None)
    heads = getattr(config, "num_attention_heads", None)
    depth = getattr(config, "num_hidden_layers", None)
    real_head_dim = getattr(config, "head_dim", None)
    small_heads = min(heads, 2 * max(split, 2)) if heads else 0
    if heads and width:
        small_width = small_heads * (head_dim or width // heads)
        config.num_attention_heads = small_heads
    else:
        small_width = 4 * unit

    def smaller(key: str, value: Any) -> Any:
        if isinstance(value, list) and len(value) == depth and not key.endswith("token_id"):  # a value for each layer
            return [smaller(key, item) for item in value[:layers]]
        if key.endswith(("token_id", "token_index")) and value is not None:
            return value if type(value) is int and value < VOCAB_SIZE else 0
        if type(value) is not int or value <= 0:
            return value
        if "vocab_size" in key:
            return min(value, VOCAB_SIZE)
        if _KV_HEADS.search(key) and heads:
            return small_heads if value == heads else min(value, max(small_heads // 2, 1))
        if _INNER_WIDTH.search(key):
            return 2 * unit * split
        if head_dim and _HEAD_DIM.search(key):
            return head_dim
        if head_dim and key == "rotary_dim":
            return head_dim // 2
        if layers and key in ("first_k_dense_replace", "num_kv_shared_layers"):  # keep blocks of both kinds
            return 1
        if _INDEXER_HEADS.fullmatch(key):
            return 32  # with few heads, tokens tie at a score of 0, and the row's length breaks the tie
        if _WINDOW.search(key):
            return 7  # short enough for a test sequence to exceed it
        if value == width and _WIDTH.search(key):
            return small_width
        for pattern, limit in _MAX_COUNTS.items():
            if re.fullmatch(pattern, key):
                return min(value, limit)
        if _LINEAR_HEADS.fullmatch(key):
            return min(value, 2 * split * (2 if "value" in key else 1))
        return value

    text_config = config.get_text_config()
    for key, value in list(vars(config).items()):
        if not isinstance(value, PreTrainedConfig):
            if (small := smaller(key, value)) != value:
                setattr(config, key, small)
        elif text_config is config or value is text_config:
            _shrink(value, split, layers, unit, head_dim)
        else:
            _shrink_tower(value, unit, head_dim)
    _shrink_state_space_heads(config, small_width)
    if head_dim and heads and width:
        _shrink_rotary_sections(config, head_dim / (real_head_dim or width // heads))
    if layers and depth and depth > layers:
        config.num_hidden_layers = layers
    if by_layer is not None:
        kept = {index: overrides for index, overrides in by_layer.items() if int(index) < config.num_hidden_layers}
        config.per_layer_config = {
            index: {key: smaller(key, value) for key, value in overrides.items()} for index, overrides in kept.items()
        }


def _shrink_state_space_heads(config: PreTrainedConfig, width: int) -> None:
    """In a state-space layer, the heads must fill the expanded width exactly."""
    for keys in _STATE_SPACE_KEYS:
        if all(key in vars(config) for key in keys):
            heads_key, head_dim_key, groups_key, expand_key = keys
            expanded_width = getattr(config, expand_key) * width
            setattr(config, heads_key, 4)
            setattr(config, head_dim_key, expanded_width // 4)
            setattr(config, groups_key, 1)


def _narrow_towers(config: PreTrainedConfig, text_config: PreTrainedConfig) -> None:
    """Caps the sizes outside the text config.

    The sizes of a projector or a tokenizer follow no pattern, and can add up to far more than the tiny model.
    """
    for key, value in list(vars(config).items()):
        if isinstance(value, PreTrainedConfig) and value is not text_config:
            _narrow_towers(value, text_config)
        elif type(value) is int and _TOWER_SIZE.search(key) and not re.search("image|patch|vocab|position", key):
            setattr(config, key, min(value, _TOWER_WIDTH))


def _shrink_tower(config: PreTrainedConfig, unit: int, head_dim: int | None) -> None:
    """Leaves a tower one layer or, if the language model takes features from several layers, one for each of those."""
    taps = [key for key, value in vars(config).items() if key.endswith("_indexes") and isinstance(value, list | tuple)]
    counts = {key: len(getattr(config, key)) for key in taps}
    depth = max([1, *counts.values()])
    _shrink(config, 1, depth, unit, head_dim)
    for key, count in counts.items():
        setattr(config, key, list(range(count)))
    for key, value in list(vars(config).items()):
        if key in ("depth", "num_layers", "encoder_layers", "num_global_layers") and type(value) is int:
            setattr(config, key, depth)
    if type(getattr(config, "num_heads", None)) is int:  # the capped width may be too small for the real head count
        config.num_heads = math.gcd(config.num_heads, 4)


def _shrink_rotary_sections(config: PreTrainedConfig, ratio: float) -> None:
    """Multimodal RoPE divides a head's frequencies between time, height and width, so these shrink with the head."""
    rope = getattr(config, "rope_parameters", None) or {}
    if sections := rope.get("mrope_section"):
        total = round(sum(sections) * ratio)
        rope["mrope_section"] = [(total + index) // len(sections) for index in reversed(range(len(sections)))]
