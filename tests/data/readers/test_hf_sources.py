"""A data set on the Hub, which may be down. Local folders as `hf_name` are in `test_sources.py`."""

import re

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants
from werkzeug import Request, Response

from llmft.errors import DataError
from tests.data.support import learned, prepare
from tests.support.hub import COMMIT, Repo

pytest_plugins = ["tests.support.hub"]


@pytest.fixture
def codes(hub, monkeypatch, tmp_path):
    """The Hub, with a data set `ada/codes`. The mock's routes for models serve it."""
    hub.repos["ada/codes"] = Repo(False, {"README.md": b"# Codes", "train.csv": b"text\n007\n1.50\n"})
    answer = hub.answer

    def answer_for_a_model(request):
        path = request.path.replace("/api/datasets/", "/api/models/").removeprefix("/datasets")
        if path.endswith("/paths-info/" + COMMIT) and not hub.outage:
            return Response("[]", content_type="application/json")
        return answer(Request(request.environ | {"PATH_INFO": re.sub(r"/revision/\w+$", "", path)}))

    monkeypatch.setattr(hub, "answer", answer_for_a_model)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    settings = {"HF_ENDPOINT": hub.url, "HF_DATASETS_CACHE": tmp_path / "datasets", "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}).items():
        monkeypatch.setattr(datasets.config, name, value)
    HfFileSystem.clear_instance_cache()
    return hub


def go_offline(monkeypatch):
    for module in (constants, datasets.config):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)


def test_a_csv_that_is_in_the_cache_loads_without_the_hub(codes, monkeypatch):
    expected = ["<s>⟦007</s>⟧", "<s>⟦1.50</s>⟧"]
    assert learned(None, hf_name="ada/codes") == expected
    codes.outage = 503
    HfFileSystem.clear_instance_cache()
    assert learned(None, hf_name="ada/codes") == expected
    go_offline(monkeypatch)
    assert learned(None, hf_name="ada/codes") == expected


@pytest.mark.parametrize("outage", [429, 503, "offline"])
def test_an_outage_is_never_told_as_a_missing_file(codes, monkeypatch, outage):
    if outage == "offline":
        go_offline(monkeypatch)
    else:
        codes.outage = outage
    with pytest.raises(DataError, match=f"(?i)is not in the cache, and the Hub cannot be reached: .*{outage}"):
        prepare(None, hf_name="ada/codes")
