"""Which layers get adapters, and that an export reaches the same ones in each of a base's classes."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from llmft import RecipeError
from llmft.model.adapters.lora import add_adapters
from llmft.model.adapters.targets import Coverage, choose_targets
from llmft.model.loading.meta_model import empty_transformer
from llmft.model.loading.structure import beside_the_language_model
from tests.support.published import named_class, published_config
from tests.support.reference import LORA, plain_model, saved_weights, sft_loss, text_rows, write_recipe
from tests.support.running import llmft, read_metrics

pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "error:.*missing adapter keys")
MIXTURES = ["Qwen3-MoE", "Qwen3.5-MoE", "Gemma 4 26B", "Llama 4", "gpt-oss", "DeepSeek V3", "Granite 4 H", "Nemotron 3"]


def coverage(family, targets="all-linear", experts=None):
    model = empty_transformer(published_config(family), False)
    towers = beside_the_language_model(model)
    adapted = add_adapters(model, choose_targets(LoraConfig(target_modules=targets), model, towers, experts))
    assert not any(tower in name for name, p in adapted.named_parameters() if p.requires_grad for tower in towers)
    return Coverage.of(model, towers)


@pytest.mark.parametrize("family", MIXTURES)
def test_one_key_asks_for_the_experts_or_leaves_them_on_every_mixture(family):
    with_experts, without = coverage(family, ["o_proj"], experts=True), coverage(family, experts=False)
    assert set(with_experts.adapted) == {"o_proj", "experts"}
    assert not any("experts" in kind for kind in with_experts.not_adapted)
    assert {"experts", "routers"} <= set(without.not_adapted)
    assert "o_proj" in without.adapted


def test_names_that_a_tower_has_too_adapt_only_the_language_model():
    assert coverage("Gemma 4 E2B", ["q_proj", "up_proj"]).adapted == ("q_proj", "up_proj")
    assert "out_proj" in coverage("Nemotron 3").not_adapted
    with pytest.raises(RecipeError, match="text never reaches a tower"):
        coverage("Gemma 3", ["fc1"])
    with pytest.raises(RecipeError, match="has no experts"):
        coverage("Gemma 3", experts=True)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "Qwen3.5",
            {"target_modules": r"model\.layers\.\d\.mlp\..*_proj", "rank_pattern": {r"^model\.layers\.1\..*": 2}},
        ),
        ("Llama 4", {"target_modules": ["q_proj"], "modules_to_save": ["post_attention_layernorm", "model.norm"]}),
        ("Qwen3.5", {"target_modules": r".*language_model.*\.in_proj_qkv"}),  # only the wrapper has these names
        ("Gemma 4 E2B", {}),  # it has a second table of tokens
    ],
)
def test_an_export_with_new_tokens_serves_each_class_and_can_be_continued(published, family, options):
    base, tokens = published(family), [f"<tool{index}>" for index in range(6)]
    rows = [row | {"response": row["response"] + "".join(tokens[3:])} for row in text_rows()]
    recipe = write_recipe(base, LORA | options, rows, max_duration="1ba", tokenizer={"add_tokens": tokens})
    llmft("train", recipe).ok()
    llmft("export-hf", "run", "adapter", "--adapter").ok()
    llmft("export-hf", "run", "merged", "--dtype", "float32").ok()
    tokenizer = AutoTokenizer.from_pretrained("merged")
    expected = pytest.approx(sft_loss(named_class("merged"), tokenizer, rows[:5]).item(), rel=2e-6)
    for load in (named_class, plain_model):
        model = load(base)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        assert sft_loss(PeftModel.from_pretrained(model, "adapter"), tokenizer, rows[:5]).item() == expected
    llmft(
        "train",
        write_recipe(base, None, rows, max_duration="1ba", save_folder="on"),
        "model.pretrained_lora_id_or_path=adapter",
    ).ok()
    assert read_metrics("on")[0]["loss"] == expected


def test_a_checkpoint_with_tower_adapters_resumes_and_exports_whole(published):
    """PEFT's `all-linear` makes them."""
    base = published("Gemma 3")
    get_peft_model(named_class(base), LoraConfig(task_type="CAUSAL_LM", **LORA)).save_pretrained("start")
    llmft("train", write_recipe(base, None, max_duration="1ba"), "model.pretrained_lora_id_or_path=start").ok()
    before = saved_weights("run")
    in_towers = [name for name in before if "vision_tower" in name]
    llmft("train", write_recipe(base, LORA, max_duration="2ba", autoresume=True)).ok()
    assert in_towers and all(torch.equal(saved_weights("run")[name], before[name]) for name in in_towers)
    llmft("export-hf", "run", "adapter", "--adapter").ok()
    assert load_file("adapter/adapter_model.safetensors").keys() == load_file("start/adapter_model.safetensors").keys()


def test_a_full_fine_tune_neither_reads_nor_saves_the_towers(published):
    base = Path(shutil.copytree(published("Qwen3-VL"), "base"))
    tensors = load_file(base / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "visual" not in name}, base / "model.safetensors")
    llmft("train", write_recipe(base, None, max_duration="1ba"), "optimizer.disable_grad=[visual]").ok()
    assert saved_weights("run").keys() == load_file(base / "model.safetensors").keys()


def test_the_router_loss_reads_the_language_models_config(published):
    recipe = write_recipe(published("Qwen3.5-MoE"), max_duration="1ba")
    llmft("train", recipe, "model.router_aux_loss_coef=0.5").ok()
    llmft("train", recipe, "save_folder=without").ok()
    # The balance loss is about the number of experts that a token takes.
    assert read_metrics("run")[0]["loss"] - read_metrics("without")[0]["loss"] == pytest.approx(0.5 * 2, rel=0.2)
