"""An export's tokenizer, for readers other than transformers 5: version 4, and llama.cpp's converter."""

import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from llmft import ExportError, export_hf, load_recipe, train
from llmft.checkpoint.reader import open_checkpoint
from tests.export.reference import assert_same_logits, load_merged, read_json
from tests.support.models import VOCAB_SIZE, tiny_tokenizer
from tests.support.reference import text_rows, write_recipe
from tests.support.running import llmft, read_metrics

TOKENS = [f"<|{index}|>" for index in range(6)]
TEMPLATE = "{% for m in messages %}<|4|>{{ m.content }}<|5|>{% endfor %}{% if add_generation_prompt %}<|4|>{% endif %}"
CHANGED = {"tokenizer": {"chat_template": "new.jinja", "add_tokens": TOKENS}}
CHAT = {"train_loader": {"dataset": {"path": "train.jsonl", "chat": True, "shuffle": False}}}


def byte_level_files():
    """As SmolLM2's: transformers 5 drops the splitting of digits, by which llama.cpp knows the tokenizer."""
    backend = tiny_tokenizer().backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    config = {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<|im_start|>", "<|im_end|>"]}
    config |= dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>") | {"chat_template": "{{ messages }}"}
    return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}


def sentencepiece_files():
    model, rng = io.BytesIO(), torch.Generator().manual_seed(0)
    words = ("".join(chr(97 + i) for i in torch.randint(26, (6,), generator=rng)) for _ in range(500))
    options = {"vocab_size": VOCAB_SIZE, "model_type": "bpe", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=words, model_writer=model, **options)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    return {"tokenizer.model": model.getvalue(), "tokenizer_config.json": json.dumps(config).encode()}


def base_with(folder, files):
    shutil.copytree(folder, "base", ignore=shutil.ignore_patterns("token*", "chat*"))
    for name, content in files.items():
        Path("base", name).write_bytes(content)
    Path("new.jinja").write_text(TEMPLATE)
    return "base"


@pytest.mark.parametrize("make_files", [byte_level_files, sentencepiece_files])
def test_an_unchanged_tokenizer_is_copied(tiny, make_files):
    files = make_files() | {"preprocessor_config.json": b"{}"}
    train(write_recipe(base_with(tiny(), files), max_duration="1ba"))
    for out, is_adapter in (("merged", False), ("adapter", True)):
        export_hf("run", out, adapter=is_adapter)
        found = {path.name: path.read_bytes() for path in Path(out).iterdir()}
        assert {name: data for name, data in found.items() if name in files or "token" in name} == files


@pytest.mark.parametrize("make_files", [byte_level_files, sentencepiece_files])
def test_a_changed_one_is_the_original_with_the_changes(tiny, make_files):
    files = make_files()
    train(write_recipe(base_with(tiny(), files), max_duration="1ba", **CHANGED, **CHAT))
    tokenizer = AutoTokenizer.from_pretrained(export_hf("run", "out"))
    config, ids = read_json("out/tokenizer_config.json"), tokenizer.convert_tokens_to_ids(TOKENS)
    assert ids == open_checkpoint("run").identity.new_token_ids[: len(ids)]
    assert tokenizer.chat_template == TEMPLATE and "chat_template" not in config
    assert [config["added_tokens_decoder"][str(index)]["content"] for index in ids] == TOKENS
    assert config["added_tokens_decoder"][str(ids[-1])]["special"]
    assert read_json("out/added_tokens.json") == dict(zip(TOKENS, ids, strict=True))
    assert isinstance(config.get("extra_special_tokens", {}), dict)  # version 4 crashes on a list
    if "tokenizer.json" in files:
        assert read_json("out/tokenizer.json")["pre_tokenizer"] == json.loads(files["tokenizer.json"])["pre_tokenizer"]
    else:
        assert Path("out/tokenizer.model").read_bytes() == files["tokenizer.model"]


def test_one_whose_original_is_gone_names_a_class_that_both_versions_have(tiny):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["word"])
    tokenizer.save_pretrained("mine")
    train(write_recipe(tiny(), max_duration="1ba", tokenizer={"name": "mine"}))
    shutil.rmtree("mine")
    assert AutoTokenizer.from_pretrained(export_hf("run", "out"))("a word").input_ids == tokenizer("a word").input_ids
    assert read_json("out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize("lora", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_a_continued_adapter_brings_its_tokenizer_and_its_new_rows(tiny, lora):
    Path("new.jinja").write_text(TEMPLATE)
    held = {"eval_loader": {"dataset": {"path": "train.jsonl", "chat": True}}, "eval_first": True}
    train(write_recipe(tiny(), {"target_modules": "all-linear", **lora}, **CHANGED, **CHAT, **held))
    export_hf("run", "sft", adapter=True)
    recipe = write_recipe(tiny(), None, text_rows(), save_folder="next", **CHAT, **held)
    train(load_recipe(recipe, ["model.pretrained_lora_id_or_path=sft", "optimizer.lr=0", "max_duration=1ba"]))
    before, after = read_metrics("run", "eval_loss")[-1], read_metrics("next", "eval_loss")[0]
    assert after["eval_loss"] == pytest.approx(before["eval_loss"], rel=1e-6)
    assert_same_logits(load_merged(export_hf("next", "second")), load_merged(export_hf("run", "first")))

    llmft("export-hf", "next", "sft", "--adapter", "--overwrite").refused("pretrained_lora_id_or_path")
    Path("elsewhere").mkdir()
    shutil.move("next", "elsewhere/next")
    with pytest.MonkeyPatch.context() as patches, pytest.raises(ExportError, match="must not replace"):
        patches.chdir("elsewhere")
        export_hf("next", "../sft", overwrite=True)
