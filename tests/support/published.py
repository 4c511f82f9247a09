"""Tiny random checkpoints of today's families, with the classes and tensor names that they are published with."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import VOCAB_SIZE, tiny_tokenizer

_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_HEADS = _TEXT | {"head_dim": 16}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_IMAGE = VOCAB_SIZE - 4  # the tokenizer has no token from here on
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LATENT = _TEXT | _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_DELTA = _TEXT | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_GEMMA4 = _HEADS | {"global_head_dim": 32, "sliding_window": 9, "final_logit_softcapping": 30.0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}


def _qwen(text, sections=(2, 1, 1), share=0.25, **tower):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": share, "mrope_section": list(sections)}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"num_position_embeddings": 16, **tower}
    return {"text_config": text | {"rope_parameters": rope}, "vision_config": vision, "image_token_id": _IMAGE}


def _gemma4(text, **towers):
    vision = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
    ids = {"image_token_id": _IMAGE, "video_token_id": _IMAGE + 1, "audio_token_id": _IMAGE + 2}
    return {"text_config": _GEMMA4 | text, "vision_config": vision, **towers, **ids}


FAMILIES = {
    "Qwen3-MoE": ("Qwen3MoeForCausalLM", _HEADS | _EXPERTS | {"num_experts": 4}),
    "Qwen3.5": ("Qwen3_5ForConditionalGeneration", _qwen(_DELTA)),
    "Qwen3.5-MoE": (
        "Qwen3_5MoeForConditionalGeneration",
        _qwen(_DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}),
    ),
    "Qwen3-VL": ("Qwen3VLForConditionalGeneration", _qwen(_HEADS, (4, 2, 2), 1.0, deepstack_visual_indexes=[0])),
    "Gemma 3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _HEADS | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": _TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": _IMAGE,
        },
    ),
    "Gemma 4 E2B": (
        "Gemma4ForConditionalGeneration",
        _gemma4(
            {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2, "num_kv_shared_layers": 2}
            | {"num_key_value_heads": 1, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE},
            audio_config={"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32},
        ),
    ),
    "Gemma 4 26B": (
        "Gemma4ForConditionalGeneration",
        _gemma4(
            {"num_key_value_heads": 4, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
        ),
    ),
    "Mistral 3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": _HEADS | {"model_type": "mistral"},
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14},
            "image_token_index": _IMAGE,
            "tie_word_embeddings": False,
        },
    ),
    "Llama 4": (
        "Llama4ForConditionalGeneration",
        {
            "text_config": _HEADS
            | {"intermediate_size_mlp": 128, "num_local_experts": 4, "attention_chunk_size": 9}
            | {"no_rope_layer_interval": 2, "floor_scale": 8},
            "vision_config": _TOWER
            | {"image_size": 56, "intermediate_size": 128, "vision_output_dim": 32}
            | {"projector_input_dim": 32, "projector_output_dim": 32},
            "image_token_index": _IMAGE,
        },
    ),
    "gpt-oss": ("GptOssForCausalLM", _HEADS | {"sliding_window": 9, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "DeepSeek V3": ("DeepseekV3ForCausalLM", _LATENT),
    "GLM-5": ("GlmMoeDsaForCausalLM", _LATENT | {"index_topk": 24, "index_head_dim": 16, "index_n_heads": 8}),
    "Granite 4 H": (
        "GraniteMoeHybridForCausalLM",
        _TEXT
        | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 64}
        | {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16},
    ),
    "Nemotron 3": (
        "NemotronHForCausalLM",
        _HEADS
        | _EXPERTS
        | {"num_hidden_layers": 3, "hybrid_override_pattern": "ME*", "n_routed_experts": 4}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}
        | {"moe_shared_expert_intermediate_size": 64},
    ),
    "LFM2": ("Lfm2ForCausalLM", _TEXT | {"layer_types": ["conv", "full_attention"]}),
}
"""For each: the class that its config.json names, and its settings."""


def published_config(family):
    architecture, settings = FAMILIES[family]
    return getattr(transformers, architecture).config_class.from_dict(json.loads(json.dumps(settings)))


@torch.random.fork_rng(devices=[])
def save_published(folder, family):
    torch.manual_seed(0)
    randomise(getattr(transformers, FAMILIES[family][0])(published_config(family)), family).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def randomise(model, family):
    """In bf16. The weights are large and uneven, and a recurrent state fades slowly, so that any mistake shows."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.fill_(-4.0)
            elif parameter.ndim > 1:
                parameter.normal_(std=0.7 * parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            if family.startswith("Gemma 4") and name.endswith("k_norm.weight"):
                # Its attention has no scale but this. Saturated, the plain loop's own rounding exceeds our tolerances.
                parameter.mul_(len(parameter) ** -0.5)
    return model.bfloat16()


def named_class(folder, **options):
    """The model in a folder, as the class that its config.json names, in fp32."""
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    options |= {"dtype": torch.float32, "attn_implementation": "eager"}
    return getattr(transformers, architecture).from_pretrained(folder, **options).eval()


def quantize_files(folder, is_quantized, encode, quantization_config):
    """In place. `encode` turns a tensor into those that replace it, by what their names add to its own."""
    tensors = load_file(folder / "model.safetensors")
    for name in list(filter(is_quantized, tensors)):
        tensors |= {name + ending: part.contiguous() for ending, part in encode(tensors.pop(name)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    keys = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(keys | {"quantization_config": quantization_config}))
    return folder
