"""A Hub that cannot be reached has not said that a file is missing."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from llmft import ModelError, export_hf, train
from llmft.io.repository import Repository
from tests.support.hub import COMMIT, Repo
from tests.support.reference import write_recipe

pytest_plugins = ["tests.support.hub"]


@pytest.fixture
def published(tiny, hub):
    files = {path.name: path.read_bytes() for path in tiny(max_shard_size="20KB").iterdir()}
    files |= {"generation_config.json": b'{"eos_token_id": [1, 3, 7]}', "LICENSE": b"Terms"}
    hub.repos["org/tiny"] = Repo(private=False, files=files)


def test_a_run_exports_whole_without_the_hub_or_not_at_all(published, monkeypatch, capsys):
    train(write_recipe("org/tiny"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    export_hf("run", "out")
    assert json.loads(Path("out/generation_config.json").read_text())["eos_token_id"] == [1, 3, 7]
    assert Path("out/LICENSE").read_text() == "Terms" and "warning" not in capsys.readouterr().err

    cache = Path(constants.HF_HUB_CACHE, "models--org--tiny")
    shutil.rmtree(cache / ".no_exist")
    export_hf("run", "warned")
    assert "may lack some of org/tiny's licence and processor files" in capsys.readouterr().err
    (cache / "snapshots" / COMMIT / "generation_config.json").unlink()
    with pytest.raises(
        ModelError, match=r"generation_config\.json of 'org/tiny' is not in the cache, and the Hub cannot"
    ):
        export_hf("run", "refused")


@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_is_told_as_one(published, hub, monkeypatch, status):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's attempts
    hub.outage = status
    with pytest.raises(ModelError, match=f"the Hub cannot be reached: it answers with status {status}"):
        Repository("org/tiny", "key", COMMIT).require("model-00001-of-00005.safetensors")


def test_a_mirrors_plain_404_is_no_outage(published, hub):
    hub.outage = 404
    assert Repository("org/tiny", "key").find("generation_config.json") is None
