import json
import shutil
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, LlamaTokenizer

from llmft.export.exporter import export_hf
from tests.export.reference import (
    LORA,
    NEW_EOS,
    assert_same_logits,
    load_as_the_card_says,
    load_merged,
    read_json,
    save_run,
)
from tests.support.models import tiny_tokenizer
from tests.support.running import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def copy_with_config(source, remove=(), **keys):
    base = Path(shutil.copytree(source, "base"))
    config = {key: value for key, value in read_json(base, "config.json").items() if key not in remove}
    (base / "config.json").write_text(json.dumps(config | keys))
    return base


def from_transformers_4(source):
    return copy_with_config(
        source, ["rope_parameters", "dtype"], rope_theta=5e5, rope_scaling=None, torch_dtype="float32"
    )


def test_a_config_of_transformers_4_is_changed_no_more_than_needed(tiny):
    base = from_transformers_4(tiny())
    save_run(base)
    export_hf("run", "out", dtype="bfloat16")
    assert read_json("out/config.json") == read_json(base, "config.json") | NEW_EOS | {"torch_dtype": "bfloat16"}
    config = AutoConfig.from_pretrained("out")
    assert (config.rope_parameters["rope_theta"], config.dtype) == (5e5, torch.bfloat16)


def test_a_rope_base_from_transformers_5_is_also_spelled_for_4(tiny):
    base = tiny(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    model = save_run(base)
    assert_same_logits(load_merged(export_hf("run", "out")), model)
    assert read_json("out/config.json") == read_json(base, "config.json") | NEW_EOS | {"rope_theta": 5e5}


@pytest.mark.parametrize("version", [4, 5])
def test_overrides_reach_both_exports_and_both_readers(tiny, version):
    base = from_transformers_4(tiny()) if version == 4 else tiny()
    overrides = {"rope_theta": 70.0, "rope_scaling": {"type": "linear", "factor": 2.0}, "rms_norm_eps": 0.1}
    model = save_run(base, config_overrides=overrides)
    assert_same_logits(load_merged(export_hf("run", "out")), model)
    config = read_json("out/config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (70.0, {"rope_type": "linear", "factor": 2.0})
    assert_same_logits(load_as_the_card_says(export_hf("run", "adapter", adapter=True), base), model)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_blocks_that_an_override_cut_off_are_left_out(tiny, family):
    model = save_run(tiny(family), config_overrides={"num_hidden_layers": 1})
    assert_same_logits(load_merged(export_hf("run", "out")), model)


def test_what_the_config_derived_before_an_override_stays_as_in_training(tiny):
    base = copy_with_config(tiny(), ["head_dim"])
    model = save_run(base, None, pretrained=False, config_overrides={"hidden_size": 64})
    assert_same_logits(load_merged(export_hf("run", "out")), model)


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_generation_stops_at_the_token_that_ended_answers(tiny, has_generation_config):
    base = Path(shutil.copytree(tiny("phi"), "base"))
    (base / "generation_config.json").unlink()
    if has_generation_config:
        GenerationConfig(eos_token_id=1, max_length=77).save_pretrained(base)
    save_run(base, None, prepare=lambda trained: trained["lm_head.bias"][3].fill_(50))
    model = load_merged(export_hf("run", "out"))
    assert model.generation_config.eos_token_id == [1, 3]
    assert (model.generation_config.max_length == 77) == has_generation_config
    assert model.generate(torch.tensor([[0, 9]]), max_new_tokens=5).tolist() == [[0, 9, 3]]


def test_the_bases_eos_is_dropped_when_it_is_a_word_of_another_tokenizer(tiny):
    save_run(tiny(eos_token_id=77), recipe={"tokenizer": {"name": "org/other"}})
    assert read_json(export_hf("run", "out"), "generation_config.json")["eos_token_id"] == [3]


@pytest.mark.parametrize("adapter", [False, True])
def test_a_template_override_travels(tiny, adapter):
    save_run(tiny(), tokenizer=tiny_tokenizer("{% for m in messages %}[{{ m.content }}]{% endfor %}"))
    tokenizer = AutoTokenizer.from_pretrained(export_hf("run", "out", adapter=adapter))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "[hi]"


def test_a_sentencepiece_file_travels(tiny):
    Path("tokenizer").mkdir()
    with open("tokenizer/tokenizer.model", "wb") as file:
        sentences = iter(["the quick brown fox jumps over the lazy dog"] * 9)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=file, vocab_size=40, model_type="bpe", minloglevel=2
        )
    original, tokenizer = Path("tokenizer/tokenizer.model").read_bytes(), LlamaTokenizer.from_pretrained("tokenizer")
    save_run(tiny(), tokenizer=tokenizer)
    shutil.rmtree("tokenizer")
    export_hf("run", "out")
    assert Path("out/tokenizer.model").read_bytes() == original
    assert AutoTokenizer.from_pretrained("out")("the lazy fox").input_ids == tokenizer("the lazy fox").input_ids


_CODE = {
    "constants_own.py": "GAIN = 3.0\n",
    "configuration_own.py": """
from transformers import LlamaConfig

class OwnConfig(LlamaConfig):
    model_type = "own"
""",
    "modeling_own.py": """
from transformers import LlamaForCausalLM
from .configuration_own import OwnConfig
from .constants_own import GAIN

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * GAIN
        return output
""",
    "private_notes.py": "",
}


def export_custom_code():
    from transformers import dynamic_module_utils

    dynamic_module_utils.HF_MODULES_CACHE = str(Path("modules").absolute())
    sys.path.insert(0, dynamic_module_utils.HF_MODULES_CACHE)  # ahead of any cache that an earlier test added
    model = save_run("base", LORA, trust_remote_code=True)
    export_hf("run", "out", trust_remote_code=True)
    shutil.rmtree("base")
    exported = load_merged("out", trust_remote_code=True, local_files_only=True)
    assert type(exported).__name__ == "OwnForCausalLM"
    assert_same_logits(exported, model)


def test_custom_model_code_travels(tiny):
    auto_map = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    base = copy_with_config(tiny(), model_type="own", auto_map=auto_map)
    for name, code in _CODE.items():
        (base / name).write_text(code)
    on_ranks(export_custom_code).ok()
    assert {path.name for path in Path("out").glob("*.py")} == set(_CODE) - {"private_notes.py"}
