"""The configs of current models at their real sizes. What is not given here is transformers' default for the family."""

import copy

from transformers import AutoConfig


def _sizes(width, inner, layers, heads, kv_heads, **others):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, **others}


def _gemma4(*sizes, period, **others):
    layer_types = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (sizes[2] // period)
    return _sizes(*sizes, layer_types=layer_types, final_logit_softcapping=30.0, **others)


_MROPE = {"rope_type": "default", "rope_theta": 1e7, "mrope_interleaved": True}
_QWEN3_5 = {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}}
_QWEN3_VL = {"rope_parameters": _MROPE | {"mrope_section": [24, 20, 20]}}
_LARGE_GEMMA4 = {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GRANITE_LAYERS = (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4

REAL_SIZES = {
    "Qwen/Qwen3.5-9B": ("qwen3_5", {"text_config": _sizes(4096, 12288, 32, 16, 4, **_QWEN3_5)}),
    "Qwen/Qwen3.6-27B": (
        "qwen3_5",
        {"text_config": _sizes(5120, 17408, 64, 24, 4, linear_num_value_heads=48, **_QWEN3_5)},
    ),
    "Qwen/Qwen3.6-35B-A3B": ("qwen3_5_moe", {"text_config": {"num_hidden_layers": 40, "num_experts": 256, **_QWEN3_5}}),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", _sizes(2048, 6144, 48, 32, 4, head_dim=128, num_experts=128)),
    "Qwen/Qwen3-VL-8B-Instruct": ("qwen3_vl", {"text_config": _sizes(4096, 12288, 36, 32, 8, **_QWEN3_VL)}),
    "google/gemma-3-27b-it": (
        "gemma3",
        {"text_config": _sizes(5376, 21504, 62, 32, 16, head_dim=128, query_pre_attn_scalar=168, sliding_window=1024)},
    ),
    "google/gemma-4-E2B-it": (
        "gemma4",
        {
            "text_config": _gemma4(1536, 6144, 35, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
            "vision_config": {},
            "audio_config": {},
        },
    ),
    "google/gemma-4-26B-A4B-it": (
        "gemma4",
        {
            "text_config": _gemma4(
                2816, 2112, 30, 16, 8, period=6, num_global_key_value_heads=2, **_LARGE_GEMMA4, **_GEMMA4_EXPERTS
            ),
            "vision_config": {},
        },
    ),
    "google/gemma-4-31B-it": (
        "gemma4",
        {
            "text_config": _gemma4(5376, 21504, 60, 32, 16, period=6, num_global_key_value_heads=4, **_LARGE_GEMMA4),
            "vision_config": {},
        },
    ),
    "mistralai/Mistral-Small-3.2-24B-Instruct-2506": ("mistral3", {}),
    "meta-llama/Llama-4-Scout-17B-16E-Instruct": ("llama4", {}),
    "openai/gpt-oss-20b": (
        "gpt_oss",
        {"num_hidden_layers": 24, "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    ),
    "ibm-granite/granite-4.0-h-small": (
        "granitemoehybrid",
        _sizes(4096, 768, 40, 32, 8, vocab_size=100352, layer_types=_GRANITE_LAYERS, shared_intermediate_size=1536)
        | {"num_local_experts": 72, "num_experts_per_tok": 10, "mamba_d_state": 128, "logits_scaling": 16.0}
        | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 1 / 128},
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (
        "nemotron_h",
        _sizes(2688, 1856, 52, 32, 2, hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", mamba_num_heads=64)
        | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
        | {"moe_shared_expert_intermediate_size": 3712, "routed_scaling_factor": 2.5},
    ),
}


def real_config(name):
    family, settings = REAL_SIZES[name]
    return AutoConfig.for_model(family, **copy.deepcopy(settings))
