"""Tiny random models of real families, and a tokenizer for them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 264
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FAMILIES = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 9},
    "qwen3": {**_LLAMA, "head_dim": 8},
    "gemma2": {
        **_LLAMA,
        "head_dim": 8,
        "sliding_window": 9,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "mixtral": {**_LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {**_LLAMA, "head_dim": 8, "sliding_window": 9, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.1, **_NO_DROPOUT},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.1},
    "opt": {
        "hidden_size": 32,
        "word_embed_proj_dim": 16,
        "ffn_dim": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "dropout": 0.0,
        "init_std": 0.1,
    },
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4, "initializer_range": 0.1},
}


def tiny_tokenizer(chat_template=CHATML):
    """Four special tokens and then one token per byte. It adds BOS, and pads with EOS."""
    vocab = {token: index for index, token in enumerate(SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )


def tiny_config(family="llama", **settings):
    """A family that is not listed gets Llama's sizes."""
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    return AutoConfig.for_model(family, **{**ids, **FAMILIES.get(family, _LLAMA), **settings})


@torch.random.fork_rng(devices=[])
def save_tiny_model(folder, family="llama", dtype="float32", max_shard_size="1GB", **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(family, **settings), dtype=torch.float32)
    with torch.no_grad():  # so that a norm or bias that is not loaded shows
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.05)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder
