"""A server that knows only an export's files prompts, stops and scales as training did."""

import json
import random
import shutil
from pathlib import Path

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from llmft import export_hf
from llmft.data.prompt_format import PromptFormat
from llmft.export.ollama import modelfile
from tests.export.reference import (
    LORA,
    assert_same_logits,
    load_as_the_card_says,
    read_json,
    save_run,
    stored_tensors,
)
from tests.support.models import tiny_tokenizer
from tests.support.reference import loss_by_llmft_eval, write_recipe
from tests.support.running import llmft, read_metrics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUESTION = [{"role": "user", "content": "Why?"}]


def prompt_of(tokenizer, messages=QUESTION, **arguments):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **arguments)


def train_chats(base, dataset, **keys):
    loader = {"dataset": {"path": "train.jsonl", "shuffle": False, **dataset}}
    llmft("train", write_recipe(base, train_loader=loader, max_seq_len=None, **keys)).ok()


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("system", ["Be brief.", 'Say "%} {{ 1 }}" \\n\nin é and 😀'])
def test_the_system_message_is_the_templates_default(tiny, system, adapter):
    save_run(tiny(), system=system)
    served = AutoTokenizer.from_pretrained(export_hf("run", "out", adapter=adapter))
    assert prompt_of(served) == prompt_of(tiny_tokenizer(), [{"role": "system", "content": system}, *QUESTION])
    own = [{"role": "system", "content": "Other."}, *QUESTION]
    assert prompt_of(served, own) == prompt_of(tiny_tokenizer(), own)


def test_template_arguments_are_defaults_that_a_client_can_change(tiny):
    Path("moods.jinja").write_text("{{ mood }}" + tiny_tokenizer().chat_template)
    train_chats(tiny(), {"chat_template_kwargs": {"mood": "calm"}}, tokenizer={"chat_template": "moods.jinja"})
    served = AutoTokenizer.from_pretrained(export_hf("run", "out"))
    assert prompt_of(served) == "calm" + prompt_of(tiny_tokenizer())
    assert prompt_of(served, mood="wild") == "wild" + prompt_of(tiny_tokenizer())


def test_a_system_message_from_the_environment_stays_out_and_is_asked_for(tiny, monkeypatch):
    monkeypatch.setenv("RULES", "Keep the word walrus to yourself.")
    train_chats(tiny(), {"system": "${oc.env:RULES}"})
    result = llmft("export-hf", "run", "out").ok()
    for text in (result.stdout + result.stderr, Path("out/README.md").read_text()):
        assert "must pass training's system message" in text
    assert not any(b"walrus" in path.read_bytes() for path in Path("out").iterdir() if path.is_file())


def test_an_added_end_token_becomes_the_eos(tiny):
    Path("new.jinja").write_text(tiny_tokenizer().chat_template.replace("<|im_end|>", "<|done|>"))
    train_chats(tiny(), {}, tokenizer={"chat_template": "new.jinja", "add_tokens": ["<|done|>"]})
    served = AutoTokenizer.from_pretrained(export_hf("run", "out"))
    assert served.eos_token == "<|done|>"
    assert read_json("out/config.json")["eos_token_id"] == served.eos_token_id
    assert served.eos_token_id in read_json("out/generation_config.json")["eos_token_id"]


def test_the_generation_config_is_greedy_as_eval_is(tiny):
    base = shutil.copytree(tiny(), Path("base"))
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    (base / "generation_config.json").write_text(json.dumps({"bos_token_id": 0, "eos_token_id": 1, **sampling}))
    save_run(base)
    assert read_json(export_hf("run", "out"), "generation_config.json") == {"bos_token_id": 0, "eos_token_id": [1, 3]}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"),
        ("headings", "<s>### User:\nWhy?\n\n### Assistant:\n"),
    ],
)
def test_a_base_without_a_template_trains_and_ships_a_named_one(tiny, name, expected):
    base = shutil.copytree(tiny(), "base", ignore=shutil.ignore_patterns("chat_template*"))
    train_chats(base, {}, tokenizer={"chat_template": name})
    assert prompt_of(AutoTokenizer.from_pretrained(export_hf("run", "out"))) == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_server_that_reads_only_the_rank_and_alpha_gets_the_trained_model(tiny, seed):
    rng = random.Random(seed)
    patterns = {
        key: {rng.choice(["q_proj", "up_proj"]): rng.randint(1, 9)} for key in ("rank_pattern", "alpha_pattern")
    }
    model = save_run(tiny(), LORA | patterns | {"use_rslora": seed % 2 == 0})
    config = read_json(export_hf("run", "out", adapter=True), "adapter_config.json")
    assert (config["use_rslora"], config["rank_pattern"], config["alpha_pattern"]) == (False, {}, {})
    assert isinstance(config["target_modules"], list)
    assert {len(tensor) for name, tensor in stored_tensors("out").items() if ".lora_A." in name} == {config["r"]}
    assert_same_logits(load_as_the_card_says("out", tiny()), model)


def test_a_regular_expression_becomes_a_list(tiny):
    model = save_run(tiny(), LORA | {"target_modules": r".*\.(q|v)_proj"})
    config = read_json(export_hf("run", "out", adapter=True), "adapter_config.json")
    assert sorted(config["target_modules"]) == ["q_proj", "v_proj"]
    assert_same_logits(load_as_the_card_says("out", tiny()), model)


def test_experts_have_a_pair_of_matrices_each_under_the_bases_names(tiny):
    base = tiny("mixtral")
    save_run(base, LORA | {"target_modules": ["w1", "w2", "w3"]})
    adapter = stored_tensors(export_hf("run", "out", adapter=True))
    config = read_json("out/adapter_config.json")
    merged = stored_tensors(export_hf("run", "merged"))
    experts = {name: weight for name, weight in stored_tensors(base).items() if ".experts." in name}
    assert len(adapter) == 2 * len(experts) == 48
    for name, weight in experts.items():
        a, b = (adapter[f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"] for side in "AB")
        assert (weight + config["lora_alpha"] / config["r"] * b @ a - merged[name]).abs().max() < 1e-6


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_llmft_continues_the_plain_adapter(tiny, family):
    lora = LORA | {"use_rslora": True, "rank_pattern": {"q_proj": 2}}
    llmft("train", write_recipe(tiny(family), lora)).ok()
    export_hf("run", "out", adapter=True)
    keys = {"eval_loader": {"dataset": {"path": "train.jsonl"}}, "eval_first": True, "save_folder": "next"}
    llmft("train", write_recipe(tiny(family), None, **keys), "model.pretrained_lora_id_or_path=out").ok()
    assert read_metrics("next", "eval_loss")[0]["eval_loss"] == pytest.approx(loss_by_llmft_eval("run")[1], abs=1e-5)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_ollamas_template_has_the_bos_unless_the_tokenizer_adds_it(adds_bos):
    tokenizer = tiny_tokenizer("{{ bos_token }}" + tiny_tokenizer().chat_template)
    if not adds_bos:
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    text = modelfile("m.gguf", tokenizer, PromptFormat.from_json({"kind": "chat"}))
    assert f'{{{{ "{"" if adds_bos else "<s>"}<|im_start|>system' in text
