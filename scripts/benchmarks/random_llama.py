"""A Llama with random weights, a tokenizer and rows for it, all made without a network.

A dense model does the same operations whatever its weights hold, so this stands in for the real one.
"""

import json
import random
import shutil
import zlib
from collections import defaultdict
from pathlib import Path

from benchmarks.fresh_process import in_fresh_process
from benchmarks.hardware import has_gpu

# Arguments of `transformers.LlamaConfig`.
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "initializer_range": 0.02,
}
QWEN_2_5_1_5B = LLAMA_3_8B | {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
TINY_LLAMA = LLAMA_3_8B | {
    "hidden_size": 64,
    "intermediate_size": 224,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 4096,
    "initializer_range": 0.16,  # keeps the large model's spread of logits, so that the loss depends on the weights
}
ROW_TOKENS = 4096
TINY_ROW_TOKENS = 128
_EOS, _UNKNOWN = "</s>", "<unk>"
_EOS_ID, _UNKNOWN_ID, _FIRST_WORD_ID = 0, 1, 2


def random_rows(count: int, lengths: range, vocab_size: int) -> list[dict]:
    """Each row as `input_ids`, and as the `text` that gives those ids once EOS is appended."""
    generator, word_ids = random.Random(0), range(_FIRST_WORD_ID, vocab_size)
    rows = []
    for first in generator.sample(word_ids, count):  # no two rows start alike, so there is no prefix to share
        ids = [first, *generator.choices(word_ids, k=generator.choice(lengths) - 2)]
        rows.append({"text": " ".join(map(_word, ids)), "input_ids": [*ids, _EOS_ID]})
    return rows


def model_folder(parent: Path, shape: dict) -> Path:
    """The model's folder under `parent`. It is written only if an earlier call has not left it there."""
    shape_hash = zlib.crc32(json.dumps(shape, sort_keys=True).encode())
    folder = parent.resolve() / f"random-llama-{shape_hash:08x}"
    if not folder.exists():
        # Renamed once it is whole, so that an interrupted write is never taken for a model.
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        in_fresh_process(write_model, partial, shape)  # a CUDA context in this process would cost the trainers memory
        partial.rename(folder)
    return folder


def write_model(folder: Path, shape: dict) -> None:
    """Holds one shard at a time, in bf16: a block, the embedding or the head."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        **shape, architectures=["LlamaForCausalLM"], dtype="bfloat16", bos_token_id=None, eos_token_id=_EOS_ID
    )
    with torch.device("meta"):
        sizes = {name: weight.shape for name, weight in LlamaForCausalLM(config).named_parameters()}
    total_bytes = sum(size.numel() for size in sizes.values()) * torch.bfloat16.itemsize
    if shutil.disk_usage(folder).free < total_bytes:
        raise SystemExit(f"The weights need {total_bytes / 1e9:.1f} GB in {folder.parent}. Name another --folder.")

    shards = defaultdict(list)
    for name in sizes:
        shards[tuple(name.split(".")[:3])].append(name)  # such as model.layers.7

    def random_weight(size: torch.Size) -> torch.Tensor:
        if len(size) == 1:  # a norm's scale
            return torch.ones(size, dtype=torch.bfloat16)
        weight = torch.empty(size, dtype=torch.bfloat16, device="cuda" if has_gpu() else "cpu")
        return weight.normal_(std=config.initializer_range).cpu()

    torch.manual_seed(0)
    weight_map = {}
    for number, names in enumerate(shards.values(), start=1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file({name: random_weight(sizes[name]) for name in names}, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    _write_tokenizer(folder, config.vocab_size)


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """One token for each word and no BOS, so that a row's length is known exactly."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = {_word(token_id): token_id for token_id in range(_FIRST_WORD_ID, vocab_size)}
    backend = Tokenizer(models.WordLevel({_EOS: _EOS_ID, _UNKNOWN: _UNKNOWN_ID, **words}, unk_token=_UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_EOS, pad_token=_EOS).save_pretrained(folder)


def _word(token_id: int) -> str:
    return f"w{token_id}"
