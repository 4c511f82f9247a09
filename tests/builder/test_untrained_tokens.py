"""A base model's chat tokens, whose rows pretraining never reached."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.reference import saved_weights, write_recipe
from tests.support.running import llmft, read_metrics

CHAT = ["train_loader.dataset.chat=true", "max_seq_len=200"]
TABLES = ("model.embed_tokens.weight", "lm_head.weight")


@pytest.fixture
def recipe(tiny):
    shutil.copytree(tiny(), "base")
    tensors = load_file("base/model.safetensors")
    for name in TABLES:
        tensors[name][2:4] = 0
    save_file(tensors, "base/model.safetensors")
    return write_recipe("base")


def test_just_their_rows_are_trained_resumed_and_exported(recipe):
    assert "<|im_start|>, <|im_end|>" in llmft("train", recipe, *CHAT, "save_folder=whole").ok().stderr
    llmft("train", recipe, *CHAT, "max_duration=1ba").ok()
    llmft("train", recipe, *CHAT, "autoresume=true", "fsdp_config={}", ranks=2).ok()
    resumed, whole = ([line["loss"] for line in read_metrics(folder)] for folder in ("run", "whole"))
    assert resumed == pytest.approx(whole, rel=2e-6)
    llmft("export-hf", "run", "out").ok()
    before, after = load_file("base/model.safetensors"), load_file("out/model.safetensors")
    for name in TABLES:
        assert (before[name] != after[name]).any(dim=1).nonzero().flatten().tolist() == [2, 3]


def test_a_recipe_that_trains_only_one_of_the_two_tables_is_refused(recipe):
    saving = "model.lora.args.modules_to_save="
    llmft("train", recipe, *CHAT, f"{saving}[embed_tokens]").refused("uses <|im_end|>, which", "the head is frozen")
    llmft("train", recipe, *CHAT, f"{saving}[embed_tokens,lm_head]").ok()


def test_an_adapter_without_those_rows_goes_on_as_a_named_adapter(recipe):
    llmft("train", recipe, "save_folder=plain").ok()
    llmft("train", recipe, *CHAT, "load_path=plain", "load_weights_only=true").refused("pretrained_lora_id_or_path")
    llmft("train", recipe, *CHAT, "model.pretrained_lora_id_or_path=plain").ok()
    assert any("trainable_tokens" in name for name in saved_weights("run"))


def test_trained_tokens_are_left_alone(tiny):
    llmft("train", write_recipe(tiny()), *CHAT).ok()
    assert all("lora_" in name for name in saved_weights("run"))
