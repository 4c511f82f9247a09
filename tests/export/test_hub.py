import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from llmft.errors import ExportError
from llmft.export import exporter
from llmft.export.exporter import export_hf
from llmft.io.records import Record
from tests.checkpoint.states import rewrite_as_format_1
from tests.export.reference import read_json, save_run
from tests.support.hub import COMMIT, READ_TOKEN, WRITE_TOKEN, Repo
from tests.support.running import free_port, fresh_llmft, llmft

pytest_plugins = ["tests.support.hub"]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def no_merge(monkeypatch):
    monkeypatch.setattr(exporter.MergedWeights, "write", lambda *arguments: pytest.fail("the merge began"))


@pytest.mark.parametrize("public", [False, True])
def test_a_push_is_private_unless_asked(tiny, hub, public):
    save_run(tiny())
    export_hf("run", "out", push="ada/tuned", public=public)
    repo = hub.repos["ada/tuned"]
    assert (repo.private, repo.commits, repo.files) == (not public, 1, contents("out"))
    assert repo.files["model.safetensors"] in hub.blobs.values()


def test_the_command_pushes_through_xet_and_credits_a_base_from_the_hub(tiny, hub):
    hub.repos["org/tiny"] = Repo(private=False, files=contents(tiny()))
    save_run(tiny(), base_changes={"name": "org/tiny", "revision": COMMIT})
    result = fresh_llmft("export-hf", "run", "out", "--adapter", "--push", "ada/tuned").ok()
    assert f"Pushed to {hub.url}/ada/tuned (private)" in result.stdout
    files, weights = hub.repos["ada/tuned"].files, Path("out/adapter_model.safetensors").read_bytes()
    assert files["adapter_model.safetensors"] == hashlib.sha256(weights).hexdigest()
    assert hub.xet_bytes > len(weights) / 2 and not hub.blobs
    config, card = json.loads(files["adapter_config.json"]), ModelCard(files["README.md"].decode())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/tiny", COMMIT)
    assert (card.data.base_model, card.data.base_model_relation) == ("org/tiny", "adapter")
    assert 'name = "ada/tuned"' in card.text and f'"org/tiny", revision="{COMMIT}"' in card.text


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        (None, "ada/tuned", "none was found. Run `hf auth login`"),
        ("hf_wrong", "ada/tuned", "does not accept the token"),
        (READ_TOKEN, "ada/tuned", "may only read"),
        (WRITE_TOKEN, "someone/tuned", "may not write there"),
        (WRITE_TOKEN, "someone/theirs", "may not write there"),
        (WRITE_TOKEN, "tuned", "USER/REPO"),
        (WRITE_TOKEN, "ada/open", "already exists and is public. Add --public"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_merge(tiny, hub, monkeypatch, no_merge, token, name, message):
    save_run(tiny())
    hub.repos |= {"ada/open": Repo(private=False), "someone/theirs": Repo(private=True)}
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(ExportError, match=message) as caught:
        export_hf("run", "out", push=name)
    assert "hf_" not in str(caught.value)
    assert os.listdir() == ["run"] and len(hub.repos) == 2


def test_a_private_repository_is_never_made_public(tiny, hub, no_merge):
    save_run(tiny())
    hub.repos["ada/tuned"] = Repo(private=True)
    with pytest.raises(ExportError, match="already exists and is private"):
        export_hf("run", "out", push="ada/tuned", public=True)


def test_an_unreachable_hub_is_reported_before_the_merge(tiny, hub, monkeypatch, no_merge):
    save_run(tiny())
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(ExportError, match=r"Check the connection to http://127\.0\.0\.1"):
        export_hf("run", "out", push="ada/tuned")


def test_a_second_push_replaces_the_model_and_uploads_nothing_else(tiny, hub):
    save_run(tiny())
    export_hf("run", "out", adapter=True, push="ada/tuned")
    hub.repos["ada/tuned"].files["LICENSE"] = b"theirs"
    Path("out/secret.txt").write_text("mine")
    export_hf("run", "out", push="ada/tuned", overwrite=True)
    assert set(hub.repos["ada/tuned"].files) == set(os.listdir(export_hf("run", "clean"))) | {"LICENSE"}


def test_a_failed_upload_is_finished_without_the_run(tiny, hub):
    save_run(tiny())
    hub.refuses_commits = True
    with pytest.raises(ExportError, match=r"Storage limit reached.*llmft export-hf out --push ada/tuned$"):
        export_hf("run", "out", push="ada/tuned")
    exported, hub.refuses_commits = contents("out"), False
    shutil.rmtree("run")
    Path("out/notes.txt").write_text("mine")
    assert export_hf("out", push="ada/tuned") == Path("out")
    assert hub.repos["ada/tuned"].files == exported


def test_an_export_is_pushed_by_the_command_only_if_it_lists_its_files(tiny, hub):
    save_run(tiny())
    usage = read_json(export_hf("run", "out"), "llmft.json")
    Path("out/llmft.json").write_text(json.dumps({key: usage[key] for key in usage.keys() - {"files"}}))
    llmft("export-hf", "out", "--push", "ada/tuned").refused("has no list of its files", "Export its run again")
    assert not hub.repos
    Path("out/llmft.json").write_text(json.dumps(usage))
    llmft("export-hf", "out", "again").refused("is an export already", "--push")
    llmft("export-hf", "run").refused("OUT is missing")
    fresh_llmft("export-hf", "out", "--push", "ada/tuned").ok()
    files = hub.repos["ada/tuned"].files
    assert files.keys() == contents("out").keys()
    assert b'name = "ada/tuned"' in files["README.md"]


@pytest.mark.parametrize("adapter", [False, True])
def test_nothing_pushed_holds_a_secret_or_a_local_path(tiny, hub, monkeypatch, tmp_path, adapter):
    monkeypatch.setenv("HIDDEN", "hunter2")
    recipe = {
        "variables": {"hidden": "${oc.env:HIDDEN}"},
        "run_name": "${variables.hidden}",
        "model": {"pretrained_model_name_or_path": str(tiny()), "use_auth_token": "${oc.env:HF_TOKEN}", "lora": {}},
        "train_loader": {"dataset": {"path": [str(tmp_path / "train.jsonl"), "s3://ours/${variables.hidden}.jsonl"]}},
        "optimizer": {"lr": 0.003},
        "load_path": str(tmp_path / "earlier"),
    }
    recipe["train_loader"]["dataset"] |= {"system": "${variables.hidden}", "columns": {"prompt": "question"}}
    save_run(tiny(), recipe=recipe, system="hunter2")
    rewrite_as_format_1("run/ep0-ba3")  # which could hold the message itself
    Record("run").write("loss.png", b"plot")
    export_hf("run", "out", adapter=adapter, push="ada/tuned")
    files = hub.repos["ada/tuned"].files
    for name, content in files.items():
        for secret in ("hunter2", WRITE_TOKEN, str(tmp_path.parent), "s3://"):
            assert secret.encode() not in content, name
    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model is None and card.data.datasets is None
    for fact in ("`train.jsonl`", "learning rate 0.003", "`r: 4`", "1.2500", "1.5000", "3 steps", "(loss.png)"):
        assert fact in card.text
    assert card.text.count("q_proj") == 1
    assert files["loss.png"] == b"plot"
    assert json.loads(files["llmft.json"])["recipe"]["train_loader"]["dataset"]["columns"] == {"prompt": "question"}
    assert read_json(export_hf("run", "unpushed"), "llmft.json")["prompt_format"] == {
        "kind": "chat",
        "system": None,
        "system_expression": "${oc.env:HIDDEN}",
    }
    if adapter:
        assert read_json("out/adapter_config.json")["base_model_name_or_path"] == str(tiny())
