"""`eval --server` and `export-gguf`, against stock transformers behind OpenAI's API, and against the real llama.cpp."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmft.inference.gguf import LlamaCpp, export_gguf, serving
from llmft.inference.options import EvalOptions
from tests.support.colours import ROWS
from tests.support.loopback import serving_json
from tests.support.running import free_port, llmft, write_jsonl, write_yaml


def serving_stock(weights, template):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(weights), AutoTokenizer.from_pretrained(template)
    lock = threading.Lock()

    def answer(path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "colours"}]}
        assert (path, body["model"], body["temperature"]) == ("/v1/chat/completions", "colours", 0)
        with lock:
            prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_tensors="pt")
            length = prompt["input_ids"].shape[1]
            ids = model.generate(**prompt, max_new_tokens=body["max_tokens"])[0, length:]
        message = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": {"prompt_tokens": length}}

    return serving_json(answer)


def asked(url, *flags):
    result = llmft("eval", "run", "--server", url, "--max-new-tokens", 8, "--json", *flags).ok()
    (figures,) = json.loads(result.stdout)["sets"].values()
    return figures


def test_a_server_of_the_export_agrees(in_a_copy):
    with serving_stock("merged", "merged") as url:
        figures = asked(url, "--output", "each.jsonl")
        table = llmft("eval", "run", "--server", f"{url}/v1/", "--max-new-tokens", 8).ok().stdout
    assert figures["server_agrees"]
    assert figures["server"]["same_as_trained"] == figures["server"]["exact_match"] == 1
    lines = map(json.loads, Path("each.jsonl").read_text().splitlines())
    assert {line["server_prediction"] for line in lines} == {row["a"] for row in ROWS}
    assert "The server agrees" in table


@pytest.mark.parametrize(
    ("lost", "cause"), [("weights", "not loaded the adapter"), ("template", "chat template is not")]
)
def test_a_wrong_deployment_is_told_by_its_cause(in_a_copy, tiny, lost, cause):
    with serving_stock(**{"weights": "merged", "template": "merged", lost: tiny()}) as url:
        figures = asked(url)
    assert not figures["server_agrees"]
    assert cause in figures["diagnosis"]


@pytest.mark.parametrize(
    ("status", "reply", "message"),
    [(401, {}, "LLMFT_SERVER_KEY"), (200, {"data": [{"id": "a"}, {"id": "b"}]}, "a, b. Name one with --server-model")],
)
def test_a_server_that_cannot_be_asked_is_refused_with_the_fix(in_a_copy, status, reply, message):
    with serving_json(lambda path, body: (status, reply)) as url:
        llmft("eval", "run", "--server", url).refused(message)


def test_a_server_that_is_not_running_is_refused(in_a_copy):
    llmft("eval", "run", "--server", f"http://127.0.0.1:{free_port()}").refused("cannot be reached")


@pytest.fixture
def without_llama_cpp(in_a_copy, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    monkeypatch.delenv("LLAMA_CPP", raising=False)


def write_converter(code):
    Path("clone").mkdir(exist_ok=True)
    Path("clone/convert_hf_to_gguf.py").write_text(f"import shutil, sys\n{code}")


def test_gguf_says_how_to_get_llama_cpp(without_llama_cpp):
    llmft("export-gguf", "run", "m.gguf").refused("git clone", "--llama-cpp")


def test_gguf_converts_the_merged_model_and_replaces_only_its_own_files(without_llama_cpp):
    command = ("export-gguf", "run", "m.gguf", "--llama-cpp", "clone")
    write_converter("shutil.copy(sys.argv[1] + '/model.safetensors', sys.argv[sys.argv.index('--outfile') + 1])")
    result = llmft(*command).ok()
    assert "not checked" in result.stdout + result.stderr
    assert Path("m.gguf").read_bytes() == Path("merged/model.safetensors").read_bytes()
    for line in ('FROM "./m.gguf"', "Name the colour.", 'PARAMETER stop "<|im_end|>"'):
        assert line in Path("Modelfile").read_text()

    llmft(*command).refused("--overwrite")
    write_converter("sys.exit('unknown architecture')")
    llmft(*command, "--overwrite").refused("unknown architecture")
    assert Path("m.gguf").read_bytes() == Path("merged/model.safetensors").read_bytes()
    Path("mine.gguf").write_text("mine")
    llmft("export-gguf", "run", "mine.gguf", "--llama-cpp", "clone", "--overwrite").refused("mine.gguf")
    assert Path("mine.gguf").read_text() == "mine"


def test_gguf_is_checked_through_its_server(without_llama_cpp, monkeypatch, capsys):
    write_converter("open(sys.argv[sys.argv.index('--outfile') + 1], 'w').close()")
    Path("clone/llama-server").touch()
    monkeypatch.setattr("llmft.inference.gguf.serving", lambda *arguments: serving_stock("merged", "merged"))
    export_gguf(EvalOptions(source="run", max_new_tokens=8), "m.gguf", "q8_0", "clone", overwrite=False)
    assert "The server agrees" in capsys.readouterr().out


def test_gguf_reports_programs_that_cannot_be_started(without_llama_cpp):
    write_converter("open(sys.argv[sys.argv.index('--outfile') + 1], 'w').close()")
    Path("clone/llama-server").touch()
    Path("clone/llama-quantize").touch()
    command = ("export-gguf", "merged", "m.gguf", "--llama-cpp", "clone")
    llmft(*command, "--type", "q4_k_m").refused("llama-quantize cannot be started")
    assert "could not be checked" in llmft(*command).ok().stderr


@pytest.mark.extended
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names no clone of llama.cpp")
def test_the_real_llama_server_agrees_and_both_wrong_deployments_are_caught():
    """llama.cpp converts only tokenizers that it knows, so this needs a real base."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    write_jsonl("train.jsonl", [{"prompt": row["q"], "response": row["a"]} for row in ROWS])
    loader = {"dataset": {"path": "train.jsonl", "system": "Name the colour."}}
    recipe = {"model": {"pretrained_model_name_or_path": name, "lora": {}}, "optimizer": {"lr": 1e-3}}
    recipe |= {"train_loader": loader, "eval_loader": loader, "max_duration": "12ba", "save_folder": "run"}
    llmft("train", write_yaml("recipe.yaml", recipe | {"global_train_batch_size": 4})).ok()
    assert "The server agrees" in llmft("export-gguf", "run", "trained.gguf").ok().stdout

    # One deployment has the trained weights under the base's template, and the other has the reverse.
    llmft("export-hf", "run", "base-template").ok()
    shutil.copytree("base-template", "base-weights")
    AutoTokenizer.from_pretrained(name).save_pretrained("base-template")
    AutoModelForCausalLM.from_pretrained(name).save_pretrained("base-weights")
    program = LlamaCpp(os.environ["LLAMA_CPP"]).require("llama-server")
    for folder, cause in (("base-template", "chat template is not"), ("base-weights", "not loaded the adapter")):
        llmft("export-gguf", folder, f"{folder}/wrong.gguf").ok()
        with serving(program, Path(folder, "wrong.gguf"), Path("server.log")) as url:
            assert cause in asked(url)["diagnosis"]
