"""A tiny random model of the same architecture, on which shortcuts and layouts are tried before any weights load."""

import copy
import re
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from llmft.model.loading.meta_model import empty_transformer

VOCAB_SIZE = 96
_MOST_PARAMETERS = 100_000_000
_WIDTH = re.compile(r"(hidden_size|_dim|_width|n_embd|n_embed|d_model|embedding_size)$")
_INNER_WIDTH = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff$|dff$")
_HEAD_WIDTH = re.compile(r"(^|_)head_dim$|^d_head$|^kv_channels$|_lora_rank$")
_KEY_HEADS = re.compile(r"num_key_value_heads|num_kv_heads|kv_n_heads|n_head_kv")
_WINDOW = re.compile(r"^(sliding_window|attention_chunk_size|window_size|floor_scale)$")
_STATE_SPACE_KEYS = (
    ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_expand"),
    ("num_heads", "head_dim", "n_groups", "expand"),
)


def small_configs(
    config: PreTrainedConfig, split: int = 1, layers: int | None = None, unit: int = 16
) -> Iterator[PreTrainedConfig]:
    """Ever less shrunk configs, to try in turn. Heads and widths stay divisible by `split`, widths also by `unit`."""
    for head_width in (unit, None):
        small = copy.deepcopy(config)
        try:
            _shrink(small, split, layers, unit, head_width)
        except Exception:  # a config that validates or derives its keys in a way that these rules break
            continue
        yield small
    yield copy.deepcopy(config)


def random_model(config: PreTrainedConfig, trust_remote_code: bool, attention: str | None = "eager") -> PreTrainedModel:
    """Weights are large enough, and norms and biases uneven enough, that any wrong path changes the output."""
    if empty_transformer(config, trust_remote_code, attention=attention).num_parameters() > _MOST_PARAMETERS:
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


def _shrink(config: PreTrainedConfig, split: int, layers: int | None, unit: int, head_width: int | None) -> None:
    width, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    depth = getattr(config, "num_hidden_layers", None)
    small_heads = min(heads, 2 * max(split, 2)) if heads else 0
    if heads and width:
        small_width = small_heads * (head_width or width // heads)
        config.num_attention_heads = small_heads
    else:
        small_width = 4 * unit
    for key, value in list(vars(config).items()):
        is_size = type(value) is int and value > 0
        if isinstance(value, PreTrainedConfig):
            _shrink(value, split, layers, unit, head_width)
        elif isinstance(value, list) and len(value) == depth and not key.endswith("token_id"):
            setattr(config, key, [2 * unit * split if _INNER_WIDTH.search(key) else item for item in value[:layers]])
        elif key.endswith(("token_id", "token_index")) and value is not None:
            setattr(config, key, value if type(value) is int and value < VOCAB_SIZE else 0)
        elif not is_size:
            continue
        elif "vocab_size" in key:
            setattr(config, key, min(value, VOCAB_SIZE))
        elif _KEY_HEADS.search(key) and heads and small_heads:
            setattr(config, key, small_heads if value == heads else min(value, max(small_heads // 2, 1)))
        elif _INNER_WIDTH.search(key):
            setattr(config, key, 2 * unit * split)
        elif head_width and _HEAD_WIDTH.search(key):
            setattr(config, key, head_width)
        elif head_width and key == "rotary_dim":
            setattr(config, key, head_width // 2)
        elif layers and key in ("first_k_dense_replace", "num_kv_shared_layers"):  # leave blocks of both sorts
            setattr(config, key, 1)
        elif _WINDOW.search(key):
            setattr(config, key, 7)
        elif value == width and _WIDTH.search(key):
            setattr(config, key, small_width)
    for count, each, groups, expand in _STATE_SPACE_KEYS:  # their heads must fill the expanded width exactly
        if all(key in vars(config) for key in (count, each, groups, expand)):
            for key, size in {count: 4, each: getattr(config, expand) * small_width // 4, groups: 1}.items():
                setattr(config, key, size)
    if layers and depth and depth > layers:
        config.num_hidden_layers = layers
