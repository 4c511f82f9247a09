"""A quantised upload trains as the model that transformers decodes from it."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, FineGrainedFP8Config, Mxfp4Config

from llmft import ModelError
from llmft.config.model import Model
from llmft.model.loading.base import Base
from llmft.model.loading.quantized_files import FP8, DecodedFiles, Scheme
from llmft.model.loading.weight_files import TensorFiles
from tests.support.published import named_class, quantize_files
from tests.support.reference import loss_by_llmft_eval, sft_loss, text_rows, write_recipe
from tests.support.running import llmft, read_metrics, write_jsonl


def mxfp4(weight):
    experts, inputs, outputs = weight.shape
    shape, generator = (experts, outputs, inputs // 32), torch.Generator().manual_seed(0)
    return {
        "_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator),
        "_scales": torch.randint(120, 124, shape, dtype=torch.uint8, generator=generator),
    }


def block_fp8(weight):
    blocks = weight.float().unflatten(1, (-1, 8)).unflatten(0, (-1, 8))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return {"": (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn), "_scale_inv": scales[:, 0, :, 0]}


def tensor_fp8(weight):
    scale = weight.float().abs().max() / 448
    return {"": (weight / scale).to(torch.float8_e4m3fn), "_scale_inv": scale}


def nf4(weight):
    codes, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    return {"": codes} | {f".{name}": tensor for name, tensor in state.as_dict(packed=True).items()}


def is_projection(name):
    return "_proj" in name and name.endswith(".weight") and not re.search("vision|projector", name)


BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
UPLOADS = {
    "MXFP4": ("gpt-oss", lambda name: ".experts." in name and name.endswith("proj"), mxfp4, {"quant_method": "mxfp4"}),
    "FP8 in blocks": ("DeepSeek V3", is_projection, block_fp8, {"quant_method": "fp8", "weight_block_size": [8, 8]}),
    "FP8 by tensor": ("Mistral 3", is_projection, tensor_fp8, {"quant_method": "fp8", "weight_block_size": None}),
    "bitsandbytes": ("LFM2", is_projection, nf4, BNB | {"bnb_4bit_use_double_quant": True}),
}


def upload(published, scheme):
    family, *how = UPLOADS[scheme]
    return quantize_files(Path(shutil.copytree(published(family), "base")), *how)


def decoded_by_transformers(folder, scheme):
    if scheme == "bitsandbytes":
        return named_class(folder).dequantize().float()
    kind = Mxfp4Config if scheme == "MXFP4" else FineGrainedFP8Config
    return named_class(folder, quantization_config=kind(dequantize=True))


def base_at(folder):
    return Base.find(Model(pretrained_model_name_or_path=str(folder)))


@pytest.mark.parametrize("scheme", UPLOADS)
def test_training_starts_at_transformers_own_decoding_and_exports_in_16_bits(published, scheme):
    base = upload(published, scheme)
    tokenizer, rows = AutoTokenizer.from_pretrained(base), text_rows()[:5]
    ranks = 2 if scheme == "MXFP4" else 1
    assert (
        "is decoded into"
        in llmft("train", write_recipe(base, max_duration="1ba"), "fsdp_config={}", ranks=ranks).ok().stderr
    )
    plain = decoded_by_transformers(base, scheme)
    assert read_metrics("run")[0]["loss"] == pytest.approx(sft_loss(plain, tokenizer, rows).item(), rel=2e-6)

    llmft("export-hf", "run", "adapter", "--adapter").ok()
    assert "in 16 bits (bfloat16)" in llmft("export-hf", "run", "merged").ok().stderr
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())
    assert "in 16 bits (bfloat16)" in Path("merged/README.md").read_text()
    merged = load_file("merged/model.safetensors")
    assert merged.keys() == load_file(published(UPLOADS[scheme][0]) / "model.safetensors").keys()
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}

    trained = PeftModel.from_pretrained(plain, "adapter")
    loss = loss_by_llmft_eval("run", write_jsonl("held.jsonl", rows))[1]
    assert loss == pytest.approx(sft_loss(trained, tokenizer, rows).item(), rel=2e-6)
    expected = trained.merge_and_unload().state_dict()
    torch.testing.assert_close(named_class("merged").state_dict(), expected, rtol=2**-7, atol=1e-6)  # either neighbour


@pytest.mark.parametrize("scheme", UPLOADS)
def test_any_box_is_that_part_of_the_whole_and_a_slice_reads_little(published, scheme):
    base, rng = base_at(upload(published, scheme)), random.Random(0)
    files, stored = base.files, base._as_uploaded
    name = max(filter(UPLOADS[scheme][1], files.tensors), key=lambda name: files.tensors[name].numel)
    shape, before = files.tensors[name].shape, stored.bytes_read
    whole, whole_bytes = files.read(name), stored.bytes_read - before
    for _ in range(30):
        box = tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in shape)
        assert torch.equal(files.read(name, box), whole[box])
    before = stored.bytes_read
    files.read(name, (slice(0, shape[0] // 4), *(slice(0, size) for size in shape[1:])))
    assert stored.bytes_read - before <= whole_bytes / 3


def test_fp8_blocks_that_are_cut_short_keep_the_declared_size():
    codes, scales = torch.randn(12, 20).to(torch.float8_e4m3fn), torch.rand(2, 3)
    save_file({"a.weight": codes, "a.weight_scale_inv": scales, "a.activation_scale": torch.ones(())}, "w.safetensors")
    files = DecodedFiles(TensorFiles([Path("w.safetensors")]), Scheme(FP8, (8, 8)), torch.bfloat16)
    expected = codes.float() * scales.repeat_interleave(8, 0).repeat_interleave(8, 1)[:12, :20]
    assert list(files.tensors) == ["a.weight"]
    assert torch.equal(files.read("a.weight"), expected)
    assert torch.equal(files.read("a.weight", (slice(7, 12), slice(9, 19))), expected[7:, 9:19])


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes 8-bit"),
        ({"quant_method": "fp8"}, "FP8 format in which .* has no scales"),
        (None, "modelopt FP8"),
    ],
)
def test_any_other_scheme_is_refused_by_its_name(tiny, keys, named):
    def encode(weight):
        return {"": weight.to(torch.float8_e4m3fn), "_scale": torch.ones(())}

    base = quantize_files(Path(shutil.copytree(tiny(), "base")), is_projection, encode, keys)
    if keys is None:
        (base / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(ModelError, match=f"is quantised with .*{named}"):
        _ = base_at(base).files


def test_qlora_leaves_in_16_bits_what_a_4_bit_upload_does(tiny):
    folder = Path(shutil.copytree(tiny(hidden_size=64, intermediate_size=128, initializer_range=0.2), "base"))

    def plain_nf4(weight):
        codes, state = quantize_4bit(weight, quant_type="nf4")
        return {"": codes} | {f".{name}": tensor for name, tensor in state.as_dict(packed=True).items()}

    config = BNB | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}
    quantize_files(folder, lambda name: is_projection(name) and "layers.1.mlp" not in name, plain_nf4, config)
    llmft("train", write_recipe(folder, max_duration="1ba"), "model.quantization=nf4").ok()

    tokenizer, rows = AutoTokenizer.from_pretrained(folder), text_rows()[:5]
    as_uploaded = sft_loss(decoded_by_transformers(folder, "bitsandbytes"), tokenizer, rows).item()
    assert read_metrics("run")[0]["loss"] == pytest.approx(as_uploaded, rel=2e-6)
    assert loss_by_llmft_eval("run", write_jsonl("held.jsonl", rows))[0] == pytest.approx(as_uploaded, rel=2e-6)
