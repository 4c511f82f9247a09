"""A mixture through the real commands: trained, resumed on other ranks, evaluated and exported."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from llmft import CheckpointError, export_hf, load_recipe, train
from llmft.checkpoint.reader import open_checkpoint
from llmft.inference.model_source import ModelSource
from tests.data.support import assistant, user
from tests.support.models import CHATML
from tests.support.reference import text_rows, write_recipe
from tests.support.running import llmft, read_metrics, table_rows, write_jsonl

MIX = [
    {"path": "train.jsonl", "weight": 3, "label": "words"},
    {"path": "sums.csv", "weight": 1, "columns": {"prompt": "sum", "response": "total"}, "max_examples": 8},
    {"path": "chats.jsonl", "weight": 1, "label": "small_*talk*"},
]
LABELS = ["words", "sums", "small_*talk*"]


def test_a_mixture_from_training_to_export(tiny):
    Path("sums.csv").write_text("sum,total\n" + "".join(f"{n}+{n},{2 * n}\n" for n in range(20)))
    write_jsonl("chats.jsonl", [{"messages": [user(f"Hi {n}"), assistant("Ho" * n)]} for n in range(1, 5)])
    dataset = {"mix": MIX, "chat": True, "eval_fraction": 0.25}
    write_recipe(tiny(), train_loader={"dataset": dataset}, max_duration="6ba", save_interval="2ba", max_seq_len=128)
    summary = llmft("train", "recipe.yaml").ok().stdout
    assert "words     60.0% of examples" in summary
    assert "its 3 examples are each seen 1.93 times" in summary  # a fifth of 19 + 10 draws

    steps, drawn = read_metrics("run"), Counter()
    for line in steps:
        drawn.update(line["examples_by_source"])
        assert sum(line["examples_by_source"].values()) == line["examples"]
    assert drawn == pytest.approx({"words": 17.4, "sums": 5.8, "small_*talk*": 5.8}, abs=1)
    evals = [line for line in read_metrics("run", "eval_loss") if line["step"] == 6]
    assert [(line["eval_label"], line["eval_examples"]) for line in evals] == list(zip(LABELS, [3, 2, 1], strict=True))

    llmft("train", "recipe.yaml", "load_path=run/ep0-ba2", "save_folder=resumed", ranks=2).ok()
    for resumed, unbroken in zip(read_metrics("resumed"), steps[2:], strict=True):
        assert resumed["examples_by_source"] == unbroken["examples_by_source"]
        assert resumed["loss"] == pytest.approx(unbroken["loss"], abs=1e-5)
    reweighted = ["autoresume=true", "max_duration=7ba", "train_loader.dataset.mix.0.weight=2"]
    with pytest.raises(
        CheckpointError, match=r"of its mixture.*differs in train_loader.dataset.mix.0.weight: 3.0 -> 2"
    ):
        train(load_recipe("recipe.yaml", reweighted))

    shutil.move("sums.csv", "moved.csv")
    moved = ["train_loader.dataset.mix.1.path=moved.csv", "train_loader.dataset.mix.1.label=sums"]
    report = llmft("eval", "run", *moved, "train_loader.dataset.mix.0.weight=2").ok().stdout
    losses = [values[-1] for name, values in table_rows(report) if name == "loss"]
    assert losses == pytest.approx([line["eval_loss"] for line in evals], abs=1e-3)
    llmft("eval", "run", *moved, "seed=1").refused("may have been trained on")

    export_hf("run", "out")
    card = Path("out/README.md").read_text()
    assert "| Data: words | `train.jsonl`; 60.0% of the examples drawn |" in card
    assert "| Data: source 2 | `sums.csv`; 20.0% of the examples drawn; its first 8 examples |" in card
    assert r"| Data: small\_\*talk\* |" in card
    for source in ("run", "out"):
        assert "eval: 4 examples" in llmft("eval", source, "eval_loader.dataset.path=chats.jsonl").ok().stdout


def test_template_arguments_reach_inference_and_private_ones_reach_no_file(tiny, monkeypatch):
    monkeypatch.setenv("PERSONA", "hush-hush")
    Path("template.jinja").write_text("{{ persona }}{% if not enable_thinking is false %}THINK{% endif %}" + CHATML)
    kwargs = {"enable_thinking": False, "persona": "${oc.env:PERSONA}"}
    source = {"path": "train.jsonl", "chat_template_kwargs": kwargs, "system": "${oc.env:PERSONA}!"}
    keys = {"train_loader": {"dataset": {"mix": [source]}}, "tokenizer": {"chat_template": "template.jinja"}}
    keys |= {"callbacks": {"generate_callback": {"prompts": ["Hi"], "max_new_tokens": 1}}, "max_seq_len": 160}
    write_recipe(tiny(), rows=text_rows(3), max_duration="1ba", **keys)
    printed = llmft("train", "recipe.yaml").ok().stdout
    assert "hush-hushsystem" in printed
    assert "THINK" not in printed

    export_hf("run", "out")
    assert open_checkpoint("run").identity.prompt_format["chat_template_kwargs"] == {"enable_thinking": False}
    assert not [path for path in (*Path("out").iterdir(), *Path("run").rglob("*.json")) if b"hush" in path.read_bytes()]
    assert "template_kwargs = {'enable_thinking': False}" in Path("out/README.md").read_text()
    assert json.loads(Path("out/llmft.json").read_text())["prompt_format"]["system_expression"] == "${oc.env:PERSONA}!"

    exported = ModelSource.at("out")
    prompt = exported.tokenizer.decode(exported.prompt_format.encode(exported.tokenizer, [user("Hi")]))
    assert prompt.startswith("hush-hush<|im_start|>system\nhush-hush!<|im_end|>")
    tokens = read_metrics("run")[0]["tokens"]
    assert f"3 examples, {tokens} tokens" in llmft("eval", "out", "eval_loader.dataset.path=train.jsonl").ok().stdout
