"""`llmft eval` and `llmft generate`, on a tiny model that has learned four answers by heart."""

import json
import math
import os
import pty
import re
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from llmft.inference.loaded_model import ModelLoader
from llmft.parallel.parameters import LocalParameters
from tests.support.colours import ROWS
from tests.support.dpo import PAIRS
from tests.support.reference import loss_by_llmft_eval, plain_model, sft_loss, text_rows, write_recipe
from tests.support.running import command_line, fresh_llmft, llmft, on_ranks, read_metrics, table_rows, write_jsonl

pytestmark = pytest.mark.usefixtures("in_a_copy")


def table(*arguments):
    return dict(table_rows(llmft("eval", *arguments).ok().stdout))


@pytest.mark.parametrize("source", ["recipe.yaml", "run"])
def test_eval_gives_the_trainers_numbers_beside_the_bases(source):
    found, evals = table(source, "eval_exact_match=true"), read_metrics("run", "eval_loss")
    assert found["loss"] == pytest.approx([line["eval_loss"] for line in evals], abs=1e-4)
    assert found["token accuracy"] == pytest.approx([100 * line["eval_token_accuracy"] for line in evals], abs=0.1)
    assert found["exact match"] == [0, 100]


@pytest.mark.parametrize(("source", "columns"), [("merged", [75]), ("adapter", [0, 75])])
def test_eval_reads_a_new_file_for_an_export_as_training_did(source, columns):
    write_jsonl("new.jsonl", [*ROWS[:3], {"q": "milk?", "a": "whit"}])
    assert table(source, "eval_loader.dataset.path=new.jsonl", "eval_exact_match=true")["exact match"] == columns


def test_eval_preprocesses_only_with_a_function_that_the_user_names(tiny):
    Path("renaming.py").write_text("def apply(row):\n    return {'prompt': row['q'], 'response': row['a']}\n")
    dataset = {"path": "train.jsonl", "preprocessing_fn": "renaming:apply", "eval_fraction": 0.25}
    keys = {"train_loader": {"dataset": dataset}, "max_duration": "1ba", "save_folder": "prepared"}
    llmft("train", write_recipe(tiny(), rows=ROWS, **keys)).ok()
    assert "eval: 1 example" in llmft("eval", "prepared", "--trust-remote-code").ok().stdout

    new_file, function = "eval_loader.dataset.path=train.jsonl", "eval_loader.dataset.preprocessing_fn=renaming:apply"
    without = llmft("eval", "prepared", new_file)
    assert without.status == 2 and function in without.stderr
    assert "eval: 4 examples" in llmft("eval", "prepared", new_file, function).ok().stdout

    usage = json.loads(Path("merged/llmft.json").read_text())
    usage["recipe"]["eval_loader"] = {"dataset": {"path": "train.jsonl", "preprocessing_fn": "renaming:apply"}}
    Path("merged/llmft.json").write_text(json.dumps(usage))
    llmft("eval", "merged").refused("renaming:apply is code")


def test_exact_match_is_that_of_generating_every_answer():
    answers = ["blue", "blue ", " blue", "blu", "blues", "green"]
    write_jsonl("near.jsonl", [{"q": "sky?", "a": answer} for answer in answers])
    found = table("merged", "eval_loader.dataset.path=near.jsonl", "eval_exact_match=true")["exact match"]
    assert found == [50]


def test_eval_runs_long_rope_examples_alone_as_training_does(tiny):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    threshold = {"original_max_position_embeddings": 50}
    folder = tiny("phi3", **threshold, rope_parameters=rope | threshold)
    keys = {"eval_loader": {"dataset": {"path": "train.jsonl"}}, "max_duration": "1ba", "save_folder": "long"}
    llmft("train", write_recipe(folder, **keys)).ok()
    plain = sft_loss(plain_model(folder), AutoTokenizer.from_pretrained(folder), text_rows()).item()
    assert table("long")["loss"] == pytest.approx([plain, read_metrics("long", "eval_loss")[0]["eval_loss"]], abs=1e-4)


def test_eval_gives_json_and_each_example_with_the_worst_first():
    write_jsonl("new.jsonl", [ROWS[0], {"q": "milk?", "a": "whale"}, ROWS[1]])
    command = ["eval", "run", "eval_loader.dataset.path=new.jsonl", "--json", "--output"]
    (found,) = json.loads(llmft(*command, "each.jsonl").ok().stdout)["sets"].values()
    worst, *others = each = [json.loads(line) for line in Path("each.jsonl").read_text().splitlines()]
    assert "line 2" in worst["row"] and "milk?" in worst["prompt"]
    assert (worst["expected"], worst["prediction"], worst["exact_match"]) == ("whale", "white", False)
    assert all(own["exact_match"] and own["loss"] < worst["loss"] for own in others)
    targets = [len(own["expected"]) + 1 for own in each]
    total = sum(own["loss"] * count for own, count in zip(each, targets, strict=True))
    assert (found["examples"], found["trained"]["loss"]) == (3, pytest.approx(total / sum(targets)))
    assert found["base"]["loss"] > found["trained"]["loss"]
    llmft(*command, "new.jsonl").refused("new.jsonl was not written by llmft")


def test_samples_during_training_show_the_expected_answer():
    assert re.search(r"expected: +blue", Path("training.txt").read_text())


def test_eval_without_data_says_how_to_name_some():
    llmft("eval", "merged").refused("eval_loader.dataset.path=")


@pytest.mark.parametrize("source", ["run", "merged", "adapter"])
def test_generate_formats_the_prompt_as_training_did_and_stops(source):
    result = llmft("generate", source, "grass?").ok()
    assert (result.stdout, result.stderr) == ("green\n", "")


def chat_on_a_terminal():
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"sky?\n\ncoal?\n\x04")
    sys.stdin = open(terminal)  # noqa: SIM115
    command_line("generate", "run")


def test_generate_chats_on_a_terminal():
    assert "> blue\n> > black\n" in on_ranks(chat_on_a_terminal).ok().stdout


def test_an_exported_adapter_runs_on_the_base_as_training_configured_it():
    changed = ["model.config_overrides.hidden_act=tanh", "max_duration=1ba", "save_folder=changed"]
    llmft("train", "recipe.yaml", *changed).ok()
    llmft("export-hf", "changed", "changed-adapter", "--adapter").ok()
    expected = [line["eval_loss"] for line in read_metrics("changed", "eval_loss")]
    assert table("changed-adapter", "eval_loader.dataset.path=train.jsonl")["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("file", "changes", "advice"),
    [
        ("adapter/adapter_config.json", {"base_model_name_or_path": None}, "names no base model"),
        ("merged/config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "its own Python code"),
        ("merged/config.json", {"model_type": "unheard_of"}, "no model that loads"),
    ],
)
def test_an_export_that_cannot_be_run_says_why(file, changes, advice):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))
    llmft("generate", Path(file).parent, "sky?").refused(advice)


def test_a_wrong_model_override_on_an_export_is_named():
    llmft("eval", "adapter", "model.revison=main").refused("model.revison", "revision")


def generate_without_memory():
    def allocate(*arguments, **options):
        raise torch.OutOfMemoryError

    LocalParameters.allocate = allocate
    command_line("generate", "run", "sky?")


def test_a_model_that_does_not_fit_says_how_to_split_it():
    on_ranks(generate_without_memory).refused("does not fit on the devices", "--nproc")


def command_that_names_its_type(*arguments):
    load = ModelLoader.load

    def load_and_say(*args):
        model = load(*args)
        print(f"loaded in {model.engine.scorer.transformer.get_input_embeddings().weight.dtype}", file=sys.stderr)
        return model

    ModelLoader.load = load_and_say
    command_line(*arguments)


@pytest.mark.parametrize(
    ("arguments", "dtype", "output"),
    [
        (["generate", "run", "sky?"], "float32", "blue"),
        (["generate", "merged", "sky?", "--precision", "fp16"], "float16", "blue"),
        (["eval", "run", "--precision", "fp16"], "float16", "100.0%"),
        (["eval", "run", "precision=bf16"], "bfloat16", "100.0%"),
    ],
)
def test_the_precision_can_be_chosen(arguments, dtype, output):
    result = on_ranks(command_that_names_its_type, *arguments).ok()
    assert set(re.findall(r"loaded in torch\.(\w+)", result.stderr)) == {dtype}
    assert output in result.stdout


@pytest.mark.parametrize("source", ["run", "adapter"])
def test_both_commands_give_the_same_on_two_ranks(source):
    assert loss_by_llmft_eval(source, ranks=2) == pytest.approx(loss_by_llmft_eval(source), rel=1e-4)
    assert llmft("generate", source, "grass?", ranks=2).ok().stdout == "green\n"


def test_nproc_starts_the_ranks():
    assert fresh_llmft("generate", "merged", "coal?", "--nproc", 2).ok().stdout == "black\n"


def test_a_model_without_a_tensor_plan_is_sharded(tiny):
    llmft("train", write_recipe(tiny("gpt2"), max_duration="1ba", save_folder="gpt2")).ok()
    assert loss_by_llmft_eval("gpt2", ranks=2) == pytest.approx(loss_by_llmft_eval("gpt2"), rel=2e-6)


PLUG_IN = """
from llmft.plugins import Objective

class Plain(Objective):
    def sums(self, scores):
        return {"loss": -scores.log_probs.sum()}
"""


@pytest.mark.parametrize("name", ["dpo", "simpo", "kto", "distill", "mine:Plain"])
def test_eval_gives_the_objectives_own_metrics_as_training_logged_them(tiny, name):
    Path("mine.py").write_text(PLUG_IN)
    labelled = [row | {"label": index % 2 == 0} for index, row in enumerate(text_rows())]
    rows = {"dpo": PAIRS, "simpo": PAIRS, "kto": labelled}.get(name)
    objective = {"name": name} | ({"teacher": tiny("gemma2")} if name == "distill" else {})
    held_out = {"dataset": {"path": "train.jsonl"}}
    recipe = write_recipe(tiny(), rows=rows, objective=objective, eval_loader=held_out, save_folder="other")
    llmft("train", recipe).ok()
    logged = read_metrics("other", "eval_loss")[-1]
    (found,) = json.loads(llmft("eval", recipe, "--json").ok().stdout)["sets"].values()
    key = "objective_loss" if ":" in name else f"{name}_loss"
    assert found["trained"][key] == pytest.approx(logged["eval_loss"], rel=1e-5)
    assert found["base"][key] > found["trained"][key]
    if name == "dpo":
        assert found["base"][key] == pytest.approx(math.log(2), rel=1e-5)
