"""What a user writes stays text, and what comes from the environment stays there."""

import json
import random
from pathlib import Path

from llmft import export_hf, load_recipe, train
from llmft.config.yaml_parsing import literal, resolve
from tests.support.reference import write_recipe
from tests.support.running import llmft, read_metrics

HELD_OUT = "eval_loader.dataset.path=train.jsonl"


def test_any_text_comes_back_from_its_escaped_form():
    rng = random.Random(0)
    texts = ["".join(rng.choices(["\\", "${", "}", "$", "a", "???", " "], k=rng.randint(1, 6))) for _ in range(300)]
    assert resolve(literal({"texts": texts})) == {"texts": texts}


def loss_in(result):
    return float(next(line for line in result.ok().stdout.splitlines() if line.startswith("loss")).split()[-1])


def test_text_is_never_evaluated_twice_or_as_a_formula(tiny):
    dataset = {"path": "train.jsonl", "system": r"Pay \${amount}."}
    held = {"label": "$5_to_$10", "dataset": dataset}
    recipe = write_recipe(
        tiny(), name="${x}.yaml", train_loader={"dataset": dataset}, eval_loader=held, max_seq_len=200
    )
    assert load_recipe(recipe).run_name == "${x}"
    train(recipe)
    assert Path("run/loss.png").exists()
    expected = read_metrics("run", "eval_loss")[-1]["eval_loss"]
    assert abs(loss_in(llmft("eval", export_hf("run", "out"), HELD_OUT)) - expected) < 1e-4


def test_values_from_the_environment_are_used_and_never_stored(tiny, monkeypatch):
    for name, value in {"NAME": "hunter2", "WHO": "swordfish", "SEED": "5"}.items():
        monkeypatch.setenv(name, value)
    dataset = {"path": "train.jsonl", "system": "Be ${variables.who}.", "chat": True, "columns": {"prompt": "prompt"}}
    keys = {"run_name": "${oc.env:NAME}", "seed": "${oc.env:SEED}", "variables": {"who": "${oc.env:WHO}"}}
    train(
        write_recipe(
            tiny(), train_loader={"dataset": dataset}, eval_loader={"dataset": dataset}, max_seq_len=200, **keys
        )
    )
    export_hf("run", "out")
    for path in (*Path("run").rglob("*"), *Path("out").rglob("*")):
        assert path.is_dir() or not any(secret in path.read_bytes() for secret in (b"hunter2", b"swordfish")), path
    written = json.loads(Path("out/llmft.json").read_text())["recipe"]["train_loader"]["dataset"]
    assert written == {"chat": True, "columns": {"prompt": "prompt"}}
    card = Path("out/README.md").read_text()
    assert "Seed" not in card and "learning rate 0.01" in card and "constant" in card

    expected = read_metrics("run", "eval_loss")[-1]["eval_loss"]
    assert abs(loss_in(llmft("eval", "out", HELD_OUT)) - expected) < 1e-4
    monkeypatch.delenv("WHO")
    llmft("generate", "run", "a", "--max-new-tokens=1").refused("Be ${oc.env:WHO}., which is not set")


def test_a_secret_is_not_recorded_however_its_key_is_spelled():
    secrets = dict.fromkeys(["HF_TOKEN", "aws_session_token", "hub_token", "account_key", "password"], "hunter2")
    recipe = write_recipe("base", variables=secrets | {"eos_token": "</s>"})
    assert load_recipe(recipe).written["variables"] == dict.fromkeys(secrets) | {"eos_token": "</s>"}


def test_a_source_that_the_environment_names_is_not_named_in_a_checkpoint_or_a_card(tiny, monkeypatch):
    monkeypatch.setenv("FILE", "hunter2.jsonl")
    mix = [{"path": "${oc.env:FILE}"}, {"path": "train.jsonl", "label": "open"}]
    recipe = write_recipe(tiny(), train_loader={"dataset": {"mix": mix, "eval_fraction": 0.2, "chat": False}})
    Path("hunter2.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    llmft("train", recipe).ok()
    card = (export_hf("run", "out") / "README.md").read_text()
    assert "Eval loss on set 1" in card and "Eval loss on open" in card
    assert "hunter2" not in card + next(Path("run").glob("*/run_state.json")).read_text()
