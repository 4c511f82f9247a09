"""A model, a tokenizer and a data set that the Hub refuses get the same advice."""

import datasets
import httpx2
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from transformers import AutoTokenizer

from llmft.data.encode.tokenizer import load_tokenizer
from llmft.errors import DataError, ModelError
from llmft.io.repository import Repository
from tests.data.support import prepare, recipe_for


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (GatedRepoError, "Accept its terms at https://huggingface.co/{page}, then run `hf auth login`"),
        (RevisionNotFoundError, "no such revision. Check {revision_key}"),
        (RepositoryNotFoundError, "Check the spelling; for a private one, run `hf auth login`"),
    ],
)
def test_a_refusal_gets_its_fix_however_a_library_wraps_it(monkeypatch, kind, advice):
    def refuse(*arguments, **options):
        response = httpx2.Response(401, request=httpx2.Request("GET", "http://127.0.0.1"))
        raise OSError("wrapped") from kind("401", response=response)

    monkeypatch.setattr(datasets, "load_dataset_builder", refuse)
    expected = advice.format(page="datasets/org/rows", revision_key="train_loader.dataset.hf_kwargs.revision")
    with pytest.raises(DataError, match=expected):
        prepare(None, hf_name="org/rows")

    monkeypatch.setattr("llmft.io.repository.hf_hub_download", refuse)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", refuse)
    expected = advice.format(page="org/model", revision_key="model.revision")
    with pytest.raises(ModelError, match=expected):
        Repository("org/model", "model.pretrained_model_name_or_path").require("config.json")
    with pytest.raises(ModelError, match=expected):
        load_tokenizer(recipe_for({"path": "rows.jsonl"}, tokenizer={"name": "org/model"}))
