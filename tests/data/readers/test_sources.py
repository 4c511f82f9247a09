import os
import shutil
import sys
from pathlib import Path

import datasets
import huggingface_hub
import pytest

from llmft import load_recipe
from llmft.errors import DataError, RecipeError
from tests.data.support import learned, prepare, shown, told
from tests.support.running import write_jsonl, write_yaml

pytest_plugins = ["tests.support.s3"]


@pytest.fixture(autouse=True)
def _datasets_stays_here(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.delitem(sys.modules, "my_prep", raising=False)


def write_texts(path, *texts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_jsonl(path, [{"text": text} for text in texts])


def texts_of(examples):
    return [text.removeprefix("<s>⟦").removesuffix("</s>⟧") for text in shown(examples)]


def test_a_folder_a_glob_and_a_list():
    write_texts("d/b.jsonl", "b")
    write_texts("d/a[1].jsonl", "a")
    write_texts("d/.ipynb_checkpoints/b.jsonl", "hidden")
    Path("d/sub").mkdir()
    Path("d/sub/c.csv").write_text("text\nc\n")
    Path("d/LICENSE.txt").write_text("Not data")
    data = prepare("d/")
    assert texts_of(data.train) == ["a", "b", "c"]
    assert told(data, "not read as data: d/LICENSE.txt")
    assert texts_of(prepare("d/*.jsonl").train) == ["a", "b"]
    assert texts_of(prepare(["d/b.jsonl", "d/a[1].jsonl"]).train) == ["b", "a"]


def test_paths_that_name_nothing():
    write_texts("train.jsonl", "a")
    with pytest.raises(DataError, match=r"Did you mean 'train.jsonl'"):
        prepare("trian.jsonl")
    with pytest.raises(DataError, match="has no data files"):
        prepare("*.csv")


def test_s3(bucket, s3_server):
    def put(key, text):
        s3_server.client().put_object(Bucket=bucket.removeprefix("s3://"), Key=key, Body=text.encode())

    put("d/train.jsonl", '{"text": "a"}\n')
    put("d/test.csv", "text\n007\n")
    assert texts_of(prepare(f"{bucket}/d").train) == ["a"]
    assert texts_of(prepare(None, hf_name=f"{bucket}/d", split="test").train) == ["007"]
    put("d/train.jsonl", '{"text": "a"}\n{"text"\n')
    with pytest.raises(DataError, match=f"{bucket}/d/train.jsonl, line 2"):
        prepare(f"{bucket}/d/*.jsonl")


def test_hf_name_with_a_local_folder_keeps_cells_as_text():
    Path("d").mkdir()
    Path("d/train.csv").write_text("text\n007\n008\n")
    Path("d/test.csv").write_text("text\nNA\n")
    data = prepare(None, keys={"eval_loader": {"dataset": {"hf_name": "d"}}}, hf_name="d")
    assert (texts_of(data.train), texts_of(data.evals["eval"])) == (["007", "008"], ["NA"])
    assert texts_of(prepare(None, hf_name="d", split="train[1:]").train) == ["008"]
    assert texts_of(prepare(None, hf_name="d", split="test+train").train) == ["NA", "007", "008"]
    assert texts_of(prepare(None, hf_name="d", split="train[:50%]+test").train) == ["007", "NA"]
    with pytest.raises(DataError, match=r"no split 'tset'. It has: train, test. Did you mean 'test'"):
        prepare(None, hf_name="d", split="tset")


def test_hf_name_with_a_builder():
    write_texts("d/train.jsonl", "2020-01-01")
    for arguments in ({"data_dir": "d"}, {"data_files": {"train": "d/train.jsonl"}}):
        assert texts_of(prepare(None, hf_name="json", hf_kwargs=arguments).train) == ["2020-01-01"]
    Path("a.csv").write_text("007:x\n010:y\n")
    arguments = {"data_files": "a.csv", "sep": ":", "column_names": ["text", "other"]}
    assert texts_of(prepare(None, hf_name="csv", hf_kwargs=arguments, columns={"text": "text"}).train) == ["007", "010"]
    with pytest.raises(DataError, match="hf_name: 'json' cannot be loaded"):
        prepare(None, hf_name="json", hf_kwargs={"data_files": "missing.jsonl"})


def test_hf_name_with_a_saved_data_set():
    for text in ("a", "b"):
        datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": [text]})).save_to_disk("saved")
        assert texts_of(prepare(None, hf_name="saved").train) == [text]


def test_preprocessing_fn_is_never_stale_whatever_it_reads():
    Path("my_prep.py").write_text("def shape(row):\n    return {'text': open('prefix').read() + str(row['n'] * 2)}\n")
    for prefix in ("a", "b"):
        Path("prefix").write_text(prefix)
        assert texts_of(prepare([{"n": 1.5}], preprocessing_fn="my_prep:shape").train) == [f"{prefix}3.0"]


def test_a_random_preprocessing_fn_follows_the_seed():
    Path("my_prep.py").write_text(
        "import random, uuid\n"
        "def draw(row):\n    return {'text': str(random.random())}\n"
        "def unrepeatable(row):\n    return {'text': uuid.uuid4().hex}\n"
    )
    draws = [prepare([{"n": 1}], keys={"seed": seed}, preprocessing_fn="my_prep:draw") for seed in (1, 1, 2)]
    assert draws[0].train.fingerprint == draws[1].train.fingerprint != draws[2].train.fingerprint
    with pytest.raises(DataError, match="must give the same result each time"):
        prepare([{"n": 1}], preprocessing_fn="my_prep:unrepeatable")


def test_faults_of_a_preprocessing_fn():
    Path("my_prep.py").write_text("def shape(row):\n    return {'text': row['body']}\n")
    with pytest.raises(DataError, match="line 2: preprocessing_fn raised KeyError: 'body'"):
        prepare([{"body": "a"}, {"other": "b"}], preprocessing_fn="my_prep:shape")
    for name, message in [("my_prep:shap", "Did you mean 'shape'"), ("nowhere:f", "cannot be"), ("a/b", "module:func")]:
        with pytest.raises(RecipeError, match=message):
            prepare([{"body": "a"}], preprocessing_fn=name)


def test_a_preprocessing_fn_may_drop_or_split_a_row():
    Path("my_prep.py").write_text("def words(row):\n    return [{'text': w} for w in row['body'].split()] or None\n")
    data = prepare([{"body": "a b"}, {"body": ""}, {"body": "c"}], preprocessing_fn="my_prep:words")
    assert texts_of(data.train) == ["a", "b", "c"]
    assert data.train.place(1) == "rows.jsonl, line 1 (part 2)"
    assert "1 dropped (1 by preprocessing_fn)" in data.train.summary()
    assert told(data, "returned None", "line 2")


def test_a_saved_data_set_as_a_path():
    splits = {"train": ["a", "b", "c"], "test": ["d"]}
    tables = {split: datasets.Dataset.from_dict({"text": texts}) for split, texts in splits.items()}
    datasets.DatasetDict(tables).save_to_disk("saved", num_shards={"train": 2, "test": 1})
    data = prepare("saved", keys={"eval_loader": {"dataset": {"path": "saved"}}})
    assert (texts_of(data.train), texts_of(data.evals["eval"])) == (["a", "b", "c"], ["d"])
    assert told(data, "only train is read")
    assert texts_of(prepare("saved/test").train) == ["d"]


@pytest.mark.parametrize("dataset", [{"path": ["d"]}, {"path": ["d/*.jsonl"]}, {"hf_name": "d"}])
def test_a_broken_link_among_the_shards_is_refused(dataset):
    write_texts("d/train-0.jsonl", "a")
    Path("d/train-1.jsonl").symlink_to("/unmounted/train-1.jsonl")
    with pytest.raises(DataError, match=r"train-1.jsonl' is a link to '/unmounted"):
        prepare(None, **dataset)


def test_thousands_of_paths_in_a_recipe():
    paths = [f"d/{number}.jsonl" for number in range(2000)]
    keys = {"model": {"pretrained_model_name_or_path": "m"}, "train_loader": {"dataset": {"path": paths}}}
    assert load_recipe(write_yaml("r.yaml", keys)).train_loader.dataset.path == tuple(paths)


@pytest.mark.parametrize("path", ["d", "d/**/*.jsonl"])
@pytest.mark.parametrize("held", ["test.jsonl", "dev-00001-of-00002.jsonl", "validation/part.jsonl"])
def test_a_folders_evaluation_files_are_not_trained_on(path, held):
    write_texts("d/rows.jsonl", "a")
    write_texts(f"d/{held}", "b")
    assert texts_of(prepare(path).train) == ["a"]
    assert texts_of(prepare(f"d/{held}").train) == ["b"]


def test_the_file_of_the_eval_loader_is_not_trained_on_whatever_its_name():
    write_texts("d/train.jsonl", "a")
    write_texts("d/gold.jsonl", "b")
    data = prepare("d", keys={"eval_loader": {"dataset": {"path": "./d/gold.jsonl"}}})
    assert (texts_of(data.train), texts_of(data.evals["eval"])) == (["a"], ["b"])


def test_one_folder_gives_each_loader_its_split():
    for split in ("train", "validation", "test"):
        write_texts(f"d/bank_{split}.jsonl", split)
    data = prepare("d", keys={"eval_loader": {"dataset": {"path": "d"}}})
    assert (texts_of(data.train), texts_of(data.evals["eval"])) == (["train"], ["test"])


def test_a_file_that_may_be_for_evaluation_is_refused():
    write_texts("d/bank.jsonl", "a")
    write_texts("d/bank_test.jsonl", "b")
    with pytest.raises(DataError, match=r"bank_test.jsonl, which may be meant for evaluation"):
        prepare("d")


@pytest.mark.parametrize("way", ["hf_name", "arrow", "parquet"])
def test_a_class_label_is_learned_as_its_name(way):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    table = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    table.save_to_disk("saved")
    table.to_parquet("rows.parquet")
    where = {"hf_name": "saved"} if way == "hf_name" else {"path": "saved" if way == "arrow" else "rows.parquet"}
    assert learned(None, columns={"prompt": "text", "response": "label"}, **where) == [
        "<s>a⟦good</s>⟧",
        "<s>b⟦bad</s>⟧",
    ]


def test_without_the_hub_a_pinned_revision_is_the_one_that_is_read(monkeypatch):
    older, newer = "a" * 40, "b" * 40
    for commit in (older, newer):  # as `datasets` files its copies of a data set on the Hub
        write_texts(f"{commit}/rows/train.jsonl", commit[0])
        builder = datasets.load_dataset_builder(f"{commit}/rows", cache_dir=f"{commit}/cache")
        builder.download_and_prepare()
        shutil.copytree(builder.cache_dir, datasets.config.HF_DATASETS_CACHE / "org___rows/default/0.0.0" / commit)
        os.utime(datasets.config.HF_DATASETS_CACHE / "org___rows/default/0.0.0" / commit, (ord(commit[0]),) * 2)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    latest = prepare(None, hf_name="org/rows")
    assert (texts_of(latest.train), latest.commits) == (["b"], {"train_loader.dataset.hf_kwargs.revision": newer})
    assert texts_of(prepare(None, hf_name="org/rows", hf_kwargs={"revision": older}).train) == ["a"]
    with pytest.raises(DataError, match=r"hf_kwargs.revision: the Hub cannot be reached.*'v1'"):
        prepare(None, hf_name="org/rows", hf_kwargs={"revision": "v1"})


def test_a_glob_that_starts_within_a_word_leaves_out_the_test_file():
    write_texts("d/train.jsonl", "a")
    write_texts("d/test.jsonl", "b")
    assert texts_of(prepare("d/t*.jsonl").train) == ["a"]


def test_a_document_about_testing_is_not_a_test_split():
    Path("d").mkdir()
    for name in ("training-guide", "unit-test-guide", "wiki.train", "wiki.valid"):
        Path(f"d/{name}.md").write_text(name)
    assert texts_of(prepare("d").train) == ["training-guide", "unit-test-guide", "wiki.train"]
