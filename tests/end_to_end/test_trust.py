"""No checkpoint and no export can make llmft import code. Only the user's recipe or command line can."""

import json
import shutil
from pathlib import Path

import pytest

from llmft.checkpoint.manifest import FileRecord
from llmft.config.loader import model_from_keys
from llmft.model.loading.base import Base
from tests.support.reference import write_recipe
from tests.support.running import fresh_llmft, llmft

FLAG = "--trust-remote-code"
ASK = ["a", "--max-new-tokens=1"]
MARK = "import pathlib\npathlib.Path({!r}).touch()\n"
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
class OwnConfig(LlamaConfig): pass
class OwnModel(LlamaForCausalLM): config_class = OwnConfig
class OwnTokenizerFast(PreTrainedTokenizerFast): pass
"""
OWN_CLASSES = {
    "config.json": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    "tokenizer_config.json": {"AutoTokenizer": [None, "own.OwnTokenizerFast"]},
}


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def edit_state(checkpoint, change):
    state_file, manifest_file = Path(checkpoint, "run_state.json"), Path(checkpoint, "manifest.json")
    change(state := json.loads(state_file.read_text()))
    state_file.write_text(json.dumps(state))
    files = json.loads(manifest_file.read_text())["files"]
    edit(manifest_file, files=files | {state_file.name: FileRecord.of(state_file.read_bytes()).model_dump()})


def has_run():
    found = Path("ran").exists()
    Path("ran").unlink(missing_ok=True)
    return found


@pytest.fixture(autouse=True)
def _own_folder_for_modules(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))


@pytest.mark.parametrize("file", OWN_CLASSES)
def test_a_models_or_a_tokenizers_own_code(tiny, file):
    shutil.copytree(tiny(), "base")
    Path("base/own.py").write_text(MARK.format(str(Path("ran").absolute())) + OWN_CODE)
    edit(f"base/{file}", auto_map=OWN_CLASSES[file])
    recipe = write_recipe("base", max_duration="1ba", callbacks={"hf_checkpointer": {"save_folder": "during"}})
    Path(recipe).write_text(Path(recipe).read_text().replace("model:\n", "model:\n  trust_remote_code: true\n"))
    llmft("train", recipe).ok()
    assert has_run()
    for command in (["generate", "run", *ASK], ["export-hf", "run", "out"], ["eval", "run"]):
        llmft(*command).refused("its own Python code", FLAG)
        assert not has_run()
    llmft("export-hf", "run", "out", FLAG).ok()
    assert has_run()
    llmft("generate", recipe, *ASK).ok()
    assert has_run()

    model = {"trust_remote_code": True, "pretrained_model_name_or_path": "base"}
    for export in ("out", "during/huggingface/ba1"):
        edit(f"{export}/llmft.json", recipe={"model": model})
        llmft("generate", export, *ASK)
        assert not has_run()
    llmft("generate", "out", *ASK, FLAG).ok()
    assert has_run()


def test_trust_that_no_code_needed_asks_for_no_flag(tiny):
    llmft("train", write_recipe(tiny(), max_duration="1ba"), "model.trust_remote_code=true").ok()
    llmft("export-hf", "run", "out").ok()


def test_a_function_that_only_a_checkpoint_names(tiny):
    Path("own.py").write_text(MARK.format("ran") + "def same(row): return row\ndef same_too(row): return row\n")
    dataset = {"path": "train.jsonl", "preprocessing_fn": "own:same", "eval_fraction": 0.3, "chat": False}
    recipe = write_recipe(tiny(), max_duration="1ba", train_loader={"dataset": dataset})
    fresh_llmft("train", recipe, "--nproc=2").ok()  # whose ranks never read the recipe's file
    assert has_run()
    llmft("eval", "run").refused("own:same is code", FLAG)
    llmft("eval", "run", "run_name=own:same_too").refused("own:same is code")
    llmft("generate", "run", "--input", "train.jsonl", "--output", "out.jsonl", "--max-new-tokens=1").ok()
    assert not has_run()
    for command in (["run", FLAG], ["run", "train_loader.dataset.preprocessing_fn=own:same"], [recipe]):
        llmft("eval", *command).ok()
        assert has_run()

    edit_state("run/ep0-ba1", lambda state: state["recipe"].update(eval_loader={"dataset": {"hf_name": "pandas"}}))
    llmft("eval", "run", "train_loader.dataset.eval_fraction=0").refused("pickles", FLAG)


def test_an_adapters_config_cannot_name_a_module(tiny):
    Path("own.py").write_text(MARK.format("ran"))
    llmft("train", write_recipe(tiny(), max_duration="1ba")).ok()
    llmft("export-hf", "run", "out", "--adapter").ok()
    megatron = {"megatron_config": {"a": 1}, "megatron_core": "own"}
    edit("out/adapter_config.json", **megatron)
    edit_state("run/ep0-ba1", lambda state: state["identity"]["lora"].update(megatron))
    for command in (["generate", "out", *ASK], ["generate", "run", *ASK], ["export-hf", "run", "again"]):
        llmft(*command).refused("megatron_config")


def test_a_config_cannot_name_a_kernel_on_the_hub(tiny):
    shutil.copytree(tiny(), "base")
    edit("base/config.json", attn_implementation="someone/kernel")
    assert Base.find(model_from_keys({"pretrained_model_name_or_path": "base"})).config._attn_implementation is None
    llmft("generate", "base", *ASK).ok()
