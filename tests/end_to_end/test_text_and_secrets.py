"""What a user writes stays text, and what comes from the environment stays there."""

import json
import os
import random
from pathlib import Path

import pytest

from llmft import export_hf, load_recipe, train
from llmft.checkpoint.reader import open_checkpoint
from llmft.config.yaml_parsing import literal, resolve
from tests.support.reference import write_recipe
from tests.support.running import free_port, llmft, read_metrics, table_rows

pytest_plugins = ["tests.support.hub"]

HELD_OUT = "eval_loader.dataset.path=train.jsonl"


def test_any_text_comes_back_from_its_escaped_form():
    rng = random.Random(0)
    texts = ["".join(rng.choices(["\\", "${", "}", "$", "a", "???", " "], k=rng.randint(1, 6))) for _ in range(300)]
    assert resolve(literal({"texts": texts})) == {"texts": texts}


def loss_in(result):
    return dict(table_rows(result.ok().stdout))["loss"][-1]


@pytest.mark.draws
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


SECRET = "s3cr3t"
PLUG_IN = """
from llmft.plugins import Callback

class Notify(Callback):
    def __init__(self, **arguments):
        self.arguments = arguments

    def after_training(self, run):
        if self.arguments.get("fails"):
            raise ConnectionError(f"cannot post with {self.arguments}")
"""


def test_a_secret_in_any_kind_of_setting_is_never_stored_logged_or_printed(tiny, hub, monkeypatch):
    monkeypatch.setenv("FROM_OUTSIDE", f"{SECRET}-environment")
    Path("notify.py").write_text(PLUG_IN)
    arguments = {name: f"{SECRET}-{name}" for name in ("slack_token", "apiKey", "x")}
    arguments |= {"hook": f"https://hooks.invalid/{SECRET}", "headers": [{"Auth": "Bearer ${variables.bearer}"}]}
    arguments |= {"default": f"${{oc.env:UNSET,{SECRET}-default}}", "outside": "${oc.env:FROM_OUTSIDE}"}
    arguments |= {"pin": 7_340_951, "every": 10}
    options = {"hf_name": "json", "split": "train", "hf_kwargs": "${variables.loading}", "chat": False}
    loading = {"data_files": "train.jsonl", "storage_options": {"anything": f"{SECRET}-options"}}
    tracking = f"sqlite:///mlflow.db?password={SECRET}"
    recipe = write_recipe(
        tiny(),
        max_duration="1ba",
        autoresume=True,
        variables={"bearer": f"{SECRET}-bearer", "unused": f"{SECRET}-unused", "loading": loading},
        helper=f"{SECRET}-helper",
        metadata={"note": f"{SECRET}-ignored"},
        tokenizer={"kwargs": {"token": f"{SECRET}-hub", "proxy_login": f"{SECRET}-proxy"}},
        train_loader={"dataset": options},
        eval_loader={"dataset": options},
        callbacks={"notify:Notify": arguments | {"helped": "${helper}"}},
        loggers={"wandb": {}, "tensorboard": {}, "mlflow": {"tracking_uri": tracking}},
        adapters={"a": {}, "b": {"callbacks.notify:Notify": {"fails": True, "own": f"{SECRET}-adapter"}}},
    )
    token, login = f"model.use_auth_token={SECRET}-token", f"http://me:{SECRET}@127.0.0.1:{free_port()}"
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    changes = [f"callbacks.notify:Notify.x={SECRET}-other", f"loggers.mlflow.tracking_uri={login}", "max_duration=2ba"]
    results = [
        llmft("train", recipe, token),
        llmft("train", recipe, token, "adapters.b=null", *changes).ok(),
        llmft("data", recipe, token).ok(),
        llmft("data", recipe, f"train_loader.dataset.hf_kwargs={{data_files: '{login}/a.jsonl?sig={SECRET}'}}"),
        llmft("data", recipe, f"{token}: [").refused(),
        llmft("eval", "run/a", "--output", "each.jsonl", "--max-new-tokens=1").ok(),
        llmft("export-hf", "run/a", "out", "--adapter", "--push", "ada/model", "--public").ok(),
    ]
    assert "cannot post with {'apiKey': '<callbacks.notify:Notify.apiKey>'" in results[0].stderr
    assert "MLflow failed" in results[1].stderr and results[3].status == 2
    written = [*Path().rglob("*"), *Path(os.environ["LLMFT_CACHE"]).rglob("*.json")]
    texts = {path: path.read_bytes() for path in written if path.is_file() and path != recipe}
    assert {".db", ".wandb", ".safetensors"} <= {path.suffix for path in texts}
    texts |= hub.repos["ada/model"].files | {
        index: (own.stdout + own.stderr).encode() for index, own in enumerate(results)
    }
    assert [name for name, text in texts.items() if SECRET.encode() in text or b"7340951" in text] == []
    assert open_checkpoint("run/a").recipe["callbacks"]["notify:Notify"]["every"] == 10


def test_a_push_first_says_what_it_publishes_and_names_no_local_path(tiny, hub, tmp_path):
    dataset = {"path": str(tmp_path / "train.jsonl"), "system": "Our house rules."}
    train(write_recipe(tiny(), max_duration="1ba", max_seq_len=200, train_loader={"dataset": dataset}))
    for name, flags in (("merged", []), ("adapter", ["--adapter"])):
        said = llmft("export-hf", "run", name, *flags, "--push", f"ada/{name}", "--public").ok().stdout
        before = said.partition("Pushed to")[0]
        assert "which anyone can read" in before and 'system message of training: "Our house rules."' in before
        for file, content in hub.repos[f"ada/{name}"].files.items():
            assert f"  {file} (" in before and str(tmp_path.parent).encode() not in content, file


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("postgresql://me:p@ss/word@db:5432/runs", "postgresql://db:5432/runs"),
        ("https://token@host/a", "https://host/a"),
        ("http://host:5000/a@b", "http://host:5000/a@b"),
        ("${oc.env:UNSET,'https://me:pass@host'}", "${oc.env:UNSET,'https://host'}"),
        ("${oc.env:UNSET,'https://host/a?sig=x'}", "${oc.env:UNSET,'https://host/a'}"),
        ("https://me:${oc.env:HOME}@host", "https://me:${oc.env:HOME}@host"),
        ("https://me:${variables.word}@host", "https://host"),
    ],
)
def test_a_url_is_stored_without_its_credentials(written, stored):
    recipe = write_recipe("base", variables={"word": "pass"}, loggers={"mlflow": {"tracking_uri": written}})
    keys = load_recipe(recipe).written
    assert (keys["loggers"]["mlflow"]["tracking_uri"], keys["variables"]) == (stored, {"word": None})


def test_a_source_that_the_environment_names_is_not_named_in_a_checkpoint_or_a_card(tiny, monkeypatch):
    monkeypatch.setenv("FILE", "hunter2.jsonl")
    mix = [{"path": "${oc.env:FILE}"}, {"path": "train.jsonl", "label": "open"}]
    recipe = write_recipe(tiny(), train_loader={"dataset": {"mix": mix, "eval_fraction": 0.2, "chat": False}})
    Path("hunter2.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    llmft("train", recipe).ok()
    card = (export_hf("run", "out") / "README.md").read_text()
    assert "Eval loss on set 1" in card and "Eval loss on open" in card
    assert "hunter2" not in card + next(Path("run").glob("*/run_state.json")).read_text()


@pytest.mark.parametrize(
    ("path", "variables", "kept"),
    [
        (f"${{oc.env:HOME}}/a.csv?sig={SECRET}", {}, "/a.csv"),
        (f"${{variables.host}}/a.csv?sig={SECRET}", {"host": "https://host"}, "https://host"),
        ("https://host/a.csv?${variables.query}", {"query": f"sv=1&sig={SECRET}"}, "https://host/a.csv"),
        ("https://host/${variables.file}", {"file": f"a.csv?sig={SECRET}"}, "a.csv"),
        ("${variables.${variables.which}}", {"which": "small", "small": "small.csv", "token": SECRET}, "small.csv"),
        ("${variables.${oc.env:UNSET,small}}", {"small": "small.csv", "token": SECRET}, "UNSET"),
    ],
)
def test_a_path_that_is_put_together_from_pieces_is_stored_without_a_secret(path, variables, kept):
    recipe = write_recipe("base", variables=variables, train_loader={"dataset": {"path": path}})
    stored = json.dumps(load_recipe(recipe).written)
    assert SECRET not in stored
    assert kept in stored


def test_a_sweep_names_no_adapter_after_a_secret_and_takes_over_a_folder_that_was(tiny):
    Path("notify.py").write_text(PLUG_IN)
    grid = {"callbacks.notify:Notify.key": [f"{SECRET}-a", "none"], "scheduler.name": ["constant_with_warmup"]}
    recipe = write_recipe(tiny(), sweep={"grid": grid}, callbacks={"notify:Notify": {}}, autoresume=True)
    first = llmft("train", recipe, HELD_OUT, "max_duration=1ba").ok()
    hidden, shown = load_recipe(recipe).adapter_recipes
    assert shown == "key-none_scheduler.name-constant_with_warmup"
    Path("run", hidden).rename(f"run/key-{SECRET}-a_scheduler.name-constant_with_warmup")
    second = llmft("train", recipe, HELD_OUT, "max_duration=2ba").ok()
    assert second.stdout.count("Resuming") == 2
    assert SECRET not in f"{first}{second}{list(Path('run').iterdir())}{Path('run/summary.json').read_text()}"
