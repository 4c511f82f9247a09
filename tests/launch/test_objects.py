"""Rows, functions and classes as objects in a recipe. Each must give what its file or its name gives."""

import functools
import json
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest

import llmft
from llmft.plugins import Callback
from llmft.rewards import exact_match
from tests.support import running
from tests.support.running import curve, read_metrics, write_jsonl
from tests.support.vision import noise

ROWS = [{"prompt": f"{n}+1=", "response": str(n + 1)} for n in range(12)]


def recipe(model, folder, **dataset):
    return {
        "model": {"pretrained_model_name_or_path": model, "lora": {}},
        "train_loader": {"dataset": dataset},
        "optimizer": {"lr": np.float32(2**-7)},
        "global_train_batch_size": 4,
        "max_duration": "2ba",
        "save_folder": folder,
    }


def test_a_list_and_a_dataset_train_as_their_file_and_another_process_evaluates_them(tiny):
    llmft.train(recipe(tiny(), "file", path=write_jsonl("train.jsonl", ROWS), eval_fraction=0.25))
    backwards = datasets.Dataset.from_list(ROWS[::-1])
    renamed = datasets.Dataset.from_list([{"n": n} for n in range(12)])
    given = {
        "list": [row | {"response": np.int64(row["response"]), "note": float("nan")} for row in ROWS],
        "selected": backwards.select(range(11, -1, -1)),
        "transformed": renamed.with_transform(lambda batch: {k: [ROWS[n][k] for n in batch["n"]] for k in ROWS[0]}),
    }
    for name, rows in given.items():
        llmft.train(recipe(tiny(), name, rows=rows, eval_fraction=0.25))
        assert curve(name) == curve("file")
    assert "1+1=" not in next(Path("list").glob("*/run_state.json")).read_text()
    (figures,) = json.loads(running.llmft("eval", "list", "--json").ok().stdout)["sets"].values()
    assert figures["trained"]["loss"] == pytest.approx(read_metrics("file", "eval_loss")[-1]["eval_loss"], abs=1e-5)


def test_a_datasets_class_names_and_a_lists_pictures_are_kept(tiny, vlm):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["odd", "even"]))
    rows = datasets.Dataset.from_list([{"text": str(n), "label": n % 2} for n in range(8)], features)
    keys = recipe(tiny(), "classes", rows=rows) | {"objective": {"name": "classify"}}
    llmft.train(keys)
    assert llmft.generate(keys, ["3"])[0] in ("odd", "even")

    for n in range(4):
        noise(n).save(f"{n}.png")
    for name, cell in {"paths": lambda n: Path(f"{n}.png"), "pictures": noise}.items():
        llmft.train(recipe(vlm("Gemma 3"), name, rows=[ROWS[n] | {"image": cell(n)} for n in range(4)]))
    assert curve("pictures") == pytest.approx(curve("paths"), rel=1e-6)
    parts = [{"type": "image", "path": "0.png"}, {"type": "image", "image": noise(0)}]
    prompts = [[{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}] for part in parts]
    assert len(llmft.generate("pictures", prompts, max_new_tokens=2)) == 2
    Path("0.png").unlink()
    with pytest.raises(llmft.DataError, match=r"prompts\[0\].*0.png. does not exist"):
        llmft.generate("pictures", prompts)


def test_closures_and_local_classes_run_here_and_on_new_ranks(tiny):
    def length(completion_ids, modulus):
        return [float(sum(ids) % modulus) for ids in completion_ids]

    class Marker(Callback):
        def __init__(self, name):
            Path(name).touch()

    def keys(folder):
        rewards = {functools.partial(length, modulus=5): 1, (lambda prompts: [0.5] * len(prompts)): 2, exact_match: 1}
        objective = {"name": "grpo", "rewards": rewards, "max_new_tokens": 3, "samples_per_prompt": 2}
        dataset = {"rows": [{"n": n} for n in range(8)], "preprocessing_fn": lambda row: ROWS[row["n"]]}
        return recipe(tiny(), folder, **dataset) | {"objective": objective, "callbacks": {Marker: {"name": folder[1]}}}

    llmft.train(keys("r1"))
    llmft.train(keys("r2"), nproc=2)
    assert curve("r2") == pytest.approx(curve("r1"), abs=1e-5) and curve("r1")[1] > 0
    assert len(llmft.generate(keys("r1"), ["Not a row"], max_new_tokens=2)) == 1
    assert Path("1").exists() and Path("2").exists()
    assert read_metrics("r2")[0]["rewards/lambda"] == 0.5
    assert "llmft.rewards:exact_match" in llmft.load_recipe(keys("r1")).objective.rewards


def test_each_recipe_keeps_its_own_function_and_evaluate_takes_objects(tiny):
    def with_metric(value):
        def score(completions):
            return [value] * len(completions)

        keys = recipe(tiny(), f"run{value}", rows=ROWS, eval_fraction=0.25)
        return llmft.load_recipe(keys, {"eval_metrics": [score], "eval_max_new_tokens": 2})

    first = with_metric(1)
    second = with_metric(0)
    checkpoint = llmft.train(first)
    llmft.train(second)
    assert read_metrics("run1", "eval_score")[-1]["eval_score"] == 1

    (figures,) = llmft.evaluate(checkpoint, {"eval_loader.dataset.rows": ROWS[:5]})["sets"].values()
    assert (figures["examples"], figures["trained"]["score"]) == (5, 1)
    overridden = llmft.evaluate(first, {"eval_metrics": list(second.in_memory.values())})
    assert overridden["sets"]["eval"]["trained"]["score"] == 0
    running.llmft("eval", "run1").refused("in_memory:score was given as an object in Python")


def test_one_lambda_does_not_replace_another_and_a_recipe_as_the_source_counts_as_it_is_now(tiny):
    keys = recipe(tiny(), "run", rows=ROWS, eval_fraction=0.25) | {"eval_max_new_tokens": 2}
    checkpoint = llmft.train(keys | {"eval_metrics": [lambda completions: [0.25] * len(completions)]})
    edited = keys | {"eval_metrics": [lambda completions: [0.75] * len(completions)]}
    assert llmft.evaluate(edited)["sets"]["eval"]["trained"]["lambda"] == 0.75
    assert llmft.evaluate(checkpoint)["sets"]["eval"]["trained"]["lambda"] == 0.25


def test_an_object_that_cannot_be_pickled_is_refused_for_ranks(tiny):
    lock = threading.Lock()
    keys = recipe(tiny(), "run", rows=ROWS, preprocessing_fn=lambda row: lock and row)
    with pytest.raises(llmft.RecipeError, match="in_memory:lambda cannot be sent to other processes"):
        llmft.train(keys, nproc=2)


def test_overrides_and_a_sweeps_grid_take_rows_in_place_of_a_path():
    keys = recipe("model", "run", path="train.jsonl")
    with_rows = llmft.load_recipe(keys, {"train_loader.dataset.rows": ROWS})
    assert with_rows.train_loader.dataset.path is None
    assert llmft.load_recipe(with_rows.written, ["train_loader.dataset.path=a.csv"]).train_loader.dataset.rows is None
    sweep = llmft.load_recipe(keys | {"sweep": {"grid": {"train_loader.dataset.rows": [ROWS, ROWS[:3]]}}})
    whole, part = (run.train_loader.dataset.rows for run in sweep.runs)
    assert whole == with_rows.train_loader.dataset.rows != part


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"rows": datasets.DatasetDict()}, r"dataset.rows is a DatasetDict.*splits\['train'\]"),
        ({"rows": []}, "dataset.rows is empty"),
        ({"rows": [ROWS[0], "text"]}, r"dataset.rows\[1\] is a str"),
        ({"rows": [{"prompt": object()}]}, r"rows\[0\]: a cell holds a object"),
        ({"rows": [*ROWS, {"prompt": "Why?"}]}, r"dataset.rows\[12\]"),
        ({"rows": ROWS, "path": "train.jsonl"}, "exactly one of rows, path"),
        ({"rows": "train.jsonl"}, "only Python can give rows"),
        ({"rows": "0" * 32 + ".jsonl"}, "not in this machine's cache"),
        ({"rows": ROWS, "system": print}, "dataset.system: a recipe cannot hold a builtin_function_or_method"),
    ],
)
def test_a_mistake_is_named(tiny, dataset, message):
    with pytest.raises(llmft.LlmftError, match=message):
        llmft.train(recipe(tiny(), "run", **dataset))
