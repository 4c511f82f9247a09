"""The configs of the models that the recipes name, from their published sizes."""

import copy
from pathlib import Path

from transformers import AutoConfig

from tests.support.real_sizes import REAL_SIZES

_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
PUBLISHED = {
    "meta-llama/Llama-2-7b-hf": (6_738_415_616, "llama", {**_7B, "intermediate_size": 11008}),
    "meta-llama/Llama-2-70b-hf": (
        68_976_648_192,
        "llama",
        {
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_hidden_layers": 80,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "vocab_size": 32000,
        },
    ),
    "meta-llama/Llama-3.1-8B": (
        8_030_261_248,
        "llama",
        {
            **_7B,
            "intermediate_size": 14336,
            "num_key_value_heads": 8,
            "vocab_size": 128256,
            "max_position_embeddings": 131072,
        },
    ),
    "Qwen/Qwen3-8B": (
        8_190_735_360,
        "qwen3",
        {**_7B, "num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8, "vocab_size": 151936},
    ),
    "mistralai/Mixtral-8x7B-v0.1": (
        46_702_792_704,
        "mixtral",
        {**_7B, "intermediate_size": 14336, "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "bigscience/bloom-7b1": (
        7_069_016_064,
        "bloom",
        {"hidden_size": 4096, "n_layer": 30, "n_head": 32, "vocab_size": 250880},
    ),
    "Qwen/Qwen3.5-9B": (8_953_803_264, *REAL_SIZES["Qwen/Qwen3.5-9B"]),
    "google/gemma-4-E2B-it": (4_628_569_344, *REAL_SIZES["google/gemma-4-E2B-it"]),
    "openai/gpt-oss-20b": (20_914_757_184, *REAL_SIZES["openai/gpt-oss-20b"]),
}
"""For each: its parameter count without towers, its family and its sizes."""


def save_config(name):
    """Writes a folder called `name`, which a recipe then finds instead of the Hub's."""
    _, family, sizes = PUBLISHED[name]
    AutoConfig.for_model(family, **copy.deepcopy(sizes)).save_pretrained(name)
    return Path(name)
