"""Pins what the weight map needs from transformers' internal conversion tables."""

import shutil

import httpx2
import pytest
import torch
from huggingface_hub import errors as hub_errors
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from llmft import ModelError
from llmft.config.model import Model
from llmft.io.repository import Repository
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import build_meta_model
from llmft.model.loading.weight_files import TensorFiles


def base_at(folder, **keys):
    return Base.find(Model(pretrained_model_name_or_path=str(folder), **keys))


def edited_copy(folder, edit):
    shutil.copytree(folder, "copy")
    save_file(edit(load_file("copy/model.safetensors")), "copy/model.safetensors")
    return "copy"


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_neox", "gpt2"])
def test_any_part_of_any_parameter_equals_a_plain_load(tiny, family):
    folder = tiny(family, max_shard_size="20KB")
    weights = build_meta_model(base_at(folder), None).weights
    for name, parameter in AutoModelForCausalLM.from_pretrained(folder).named_parameters():
        box = tuple(slice(size // 3, size - size // 5) for size in parameter.shape)
        before = weights.files.bytes_read
        assert torch.equal(weights.read(name, box), parameter[box])
        assert weights.files.bytes_read - before == parameter[box].nbytes


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_legacy_file_without_the_prefix_loads(tiny, is_zip):
    folder = shutil.copytree(tiny("gpt2"), "legacy")
    tensors = load_file("legacy/model.safetensors")
    stripped = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    torch.save(stripped, "legacy/pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    shutil.move("legacy/model.safetensors", "elsewhere")
    weights = build_meta_model(base_at(folder), None).weights
    assert all(torch.equal(weights.read(name), tensor) for name, tensor in tensors.items())


def test_a_legacy_file_with_more_than_tensors_is_refused(tiny):
    shutil.copytree(tiny(), "legacy", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"object": Repository("a", "b")}, "legacy/pytorch_model.bin")
    with pytest.raises(ModelError, match="more than plain tensors"):
        build_meta_model(base_at("legacy"), None)


def test_a_missing_weight_is_never_left_random(tiny):
    folder = edited_copy(tiny(), lambda tensors: {k: v for k, v in tensors.items() if k != "model.norm.weight"})
    with pytest.raises(ModelError, match=r"lack 1 .* model.norm.weight"):
        build_meta_model(base_at(folder), None)


def test_the_fingerprint_follows_the_weights_and_not_the_files(tiny):
    changed = edited_copy(tiny(), lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1e-3})
    assert base_at(tiny()).fingerprint == base_at(tiny(max_shard_size="20KB")).fingerprint
    assert base_at(tiny()).fingerprint != base_at(changed).fingerprint


def test_config_overrides_take_effect_in_either_spelling(tiny):
    config = base_at(tiny(), config_overrides={"rope_theta": 5e5, "rms_norm_eps": 0.1}).config
    assert (config.rope_parameters["rope_theta"], config.rms_norm_eps) == (5e5, 0.1)


@pytest.mark.parametrize(
    ("error", "advice"),
    [(hub_errors.GatedRepoError, "Accept its terms"), (hub_errors.RepositoryNotFoundError, "Check the spelling")],
)
def test_a_gated_or_missing_model_says_what_to_do(monkeypatch, error, advice):
    def refuse(*args, **kwargs):
        raise error("401", response=httpx2.Response(401, request=httpx2.Request("GET", "http://127.0.0.1")))

    monkeypatch.setattr("llmft.io.repository.hf_hub_download", refuse)
    with pytest.raises(ModelError, match=f"{advice}.*hf auth login"):
        base_at("org/model")


def test_an_empty_weights_file_is_named(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ModelError, match=r"pytorch_model\.bin is damaged"):
        TensorFiles([tmp_path / "pytorch_model.bin"])
