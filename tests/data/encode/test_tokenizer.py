import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub.errors import GatedRepoError
from transformers import AutoTokenizer

from llmft.data.encode.tokenizer import load_tokenizer, tokenizer_digest, tokenizer_files, tokenizer_from_files
from llmft.errors import ModelError, RecipeError
from tests.data.support import assistant, prepare, recipe_for, user
from tests.support.models import CHATML, tiny_config, tiny_tokenizer


def load(folder="base", model=None, **tokenizer):
    model = {"pretrained_model_name_or_path": folder, **(model or {})}
    return load_tokenizer(recipe_for({"path": "unused"}, model=model, tokenizer=tokenizer))


@pytest.fixture(autouse=True)
def _base():
    tiny_tokenizer().save_pretrained("base")


def test_name_and_kwargs():
    tiny_tokenizer("other {{ messages }}").save_pretrained("other")
    tokenizer = load(name="other", kwargs={"eos_token": "<|im_end|>"}).tokenizer
    assert (tokenizer.chat_template, tokenizer.eos_token_id) == ("other {{ messages }}", 3)


def test_a_new_template_with_new_tokens_is_trained_on_and_travels():
    template = CHATML.replace("<|im_end|>", "<|done|>")
    Path("t.jinja").write_text(template, encoding="utf-8-sig")
    loaded = load(chat_template="t.jinja", add_tokens=["<|done|>", "<|im_start|>", "word", "word"])
    assert loaded.new_token_ids == [260, 261]
    assert prepare([{"messages": [user("Q"), assistant("A")]}], loaded.tokenizer).prompt_format.stop_token_ids == (260,)
    restored = tokenizer_from_files(tokenizer_files(loaded.tokenizer))
    assert restored.chat_template == template
    assert restored("word<|done|>")["input_ids"] == [0, 261, 260]
    assert restored.decode([261, 260], skip_special_tokens=True) == "word"


def test_the_digest_ignores_where_a_tokenizer_lies_and_how_it_was_last_called():
    shutil.copytree("base", "moved")
    moved = load("moved").tokenizer
    moved("text", truncation=True, max_length=2)
    assert tokenizer_digest(moved) == tokenizer_digest(load().tokenizer)


def test_the_sentencepiece_file_travels():
    model = io.BytesIO()
    sentences = iter(["the quick brown fox jumps over the lazy dog"] * 20)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, vocab_size=40, model_type="bpe", minloglevel=2
    )
    Path("spm").mkdir()
    Path("spm/tokenizer.model").write_bytes(model.getvalue())
    Path("spm/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    tokenizer = load("spm").tokenizer
    files = tokenizer_files(tokenizer)
    shutil.rmtree("spm")
    restored = tokenizer_from_files(files)
    assert files["tokenizer.model"] == tokenizer_files(restored)["tokenizer.model"] == model.getvalue()
    assert restored("the lazy fox")["input_ids"] == tokenizer("the lazy fox")["input_ids"]


def test_custom_code_runs_only_when_trusted_and_travels(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    code = (
        "from transformers import PreTrainedTokenizerFast\nclass MyTokenizerFast(PreTrainedTokenizerFast):\n    pass\n"
    )
    Path("base/my_tokenizer.py").write_text(code)
    config = json.loads(Path("base/tokenizer_config.json").read_text())
    config |= {
        "tokenizer_class": "MyTokenizerFast",
        "auto_map": {"AutoTokenizer": [None, "my_tokenizer.MyTokenizerFast"]},
    }
    Path("base/tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=r"model.trust_remote_code: true"):
        load()
    files = tokenizer_files(load(model={"trust_remote_code": True}).tokenizer)
    assert files["my_tokenizer.py"] == code.encode()
    assert type(tokenizer_from_files(files, trust_remote_code=True)).__name__ == "MyTokenizerFast"


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
def test_a_folder_without_a_tokenizer(family):
    tiny_config(family).save_pretrained("bare")
    with pytest.raises(ModelError, match=r"'bare'.*tokenizer.name"):
        load("bare")


def test_a_gated_repository(monkeypatch):
    def refuse(name, **arguments):
        assert (arguments["revision"], arguments["token"]) == ("v2", "dummy")
        raise OSError("401") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(AutoTokenizer, "from_pretrained", refuse)
    with pytest.raises(ModelError, match=r"gated. Accept its terms at https://huggingface.co/org/model.*hf auth login"):
        load("org/model", {"revision": "v2", "use_auth_token": "dummy"})


@pytest.mark.parametrize(
    ("text", "message"), [("{{ messages }}\n{% if %}", "t.jinja, line 2"), ("chatml", "never uses")]
)
def test_a_broken_template_file(text, message):
    Path("t.jinja").write_text(text)
    with pytest.raises(RecipeError, match=message):
        load(chat_template="t.jinja")


def test_saved_files_stay_in_their_folder():
    with pytest.raises(ModelError, match="outside its folder"):
        tokenizer_from_files({"../tokenizer.json": b"{}"})
