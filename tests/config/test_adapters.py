import json

import pytest

from llmft.config.loader import recipe_from_keys
from llmft.config.recipe import Recipe
from llmft.errors import RecipeError

BASE = {
    "model": {"pretrained_model_name_or_path": "some/model", "lora": {"args": {"r": 4}}},
    "train_loader": {"dataset": {"path": "a.jsonl"}},
}


def job(*overrides, **keys):
    return recipe_from_keys(BASE | keys, overrides, "birds")


def test_an_adapter_is_the_recipe_with_its_overrides_as_on_the_command_line():
    adapters = {"plain": None, "wide": {"model.lora.args.r": 64, "optimizer": {"lr": 1e-5}, "max_seq_len": "${size}"}}
    found = job("adapters.wide.seed=3", adapters=adapters, size=99)
    solo = job("model.lora.args.r=64", "optimizer.lr=1e-5", "max_seq_len=99", "seed=3", "save_folder=runs/birds/wide")
    assert found.save_folder == "runs/birds"
    assert found.adapter_recipes["wide"].model_dump() == solo.model_dump()
    assert found.adapter_recipes["plain"].model_dump() == job("save_folder=runs/birds/plain").model_dump()
    for own in found.runs:  # as `llmft eval` reads it from a checkpoint
        assert recipe_from_keys(own.written).model_dump() == own.model_dump()
    sent = Recipe.from_message(json.loads(json.dumps(found.to_message())))
    assert [own.model_dump() for own in sent.runs] == [own.model_dump() for own in found.runs]
    assert list(job("adapters.wide=null", adapters=adapters).adapter_recipes) == ["plain"]
    assert not job("adapters=null", adapters=adapters).adapter_recipes


def test_what_every_adapter_gives_may_be_missing_from_the_recipe():
    adapters = {name: {"train_loader.dataset.path": f"{name}.jsonl"} for name in "ab"}
    found = recipe_from_keys({"model": BASE["model"], "adapters": adapters})
    assert [own.train_loader.dataset.path for own in found.runs] == [("a.jsonl",), ("b.jsonl",)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.quantization": "nf4"}, "adapters.b: model.quantization belongs to the base"),
        ({"model": {"revision": "old"}}, "adapters.b: model.revision belongs to the base"),
        ({"precision": "fp32"}, "adapters.b: precision belongs"),
        ({"fsdp_config": {}}, "adapters.b: fsdp_config belongs to the layout"),
        ({"tp_config.tensor_parallel_degree": 2}, "tp_config.tensor_parallel_degree belongs to the layout"),
        ({"save_folder": "elsewhere"}, "adapters.b: save_folder belongs to the job"),
        ({"variables.compile": True}, "compile belongs to the layout.* a and b give it different values"),
        ({"model.lora": None}, "adapter b: model.lora: a full fine-tune cannot share"),
        ({"model.lora.args.bias": "all"}, "adapter b: model.lora.args.bias"),
        ({"optimizer.lrr": 1}, "adapter b: optimizer.lrr: unknown key. Did you mean 'optimizer.lr'"),
        ("optimizer.lr=1", "adapters.b: expected overrides"),
    ],
)
def test_an_override_is_refused_by_name(overrides, message):
    with pytest.raises(RecipeError, match=message):
        job(adapters={"a": {}, "b": overrides}, variables={"compile": False}, compile="${variables.compile}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"adapters": {"../up": {}}}, "cannot name an adapter's folder"),
        ({"adapters": {"summary.json": {}}}, "cannot name an adapter's folder"),
        ({"adapters": {"a": {}, "A": {}}}, "two are named"),
        ({"adapters": {}}, "expected names"),
        ({"adapters": {"a": {}}, "sweep": {"grid": {"seed": [1]}}}, "remove one of the two"),
        ({"sweep": {"grid": {"seed": 1}}}, "sweep.grid.seed: expected a list"),
        ({"sweep": {"grid": {"seed": [1, 1]}}}, "seed has a value twice"),
        ({"sweep": {"grid": {"kernels": ["auto", "portable"]}}}, "sweep.grid: kernels belongs to the layout"),
        ({"sweep": {"grid": {"seed": [1]}, "halve_at": ["1dur"]}}, "not during the run"),
        ({"sweep": {"grid": {"seed": [1]}, "halve": ["1ba"]}}, "Did you mean 'sweep.halve_at'"),
        ({"sweep": {"grid": {key: list(range(99)) for key in "abcdef"}}}, "a job takes up to 64"),
    ],
)
def test_a_wrong_section_is_refused(keys, message):
    with pytest.raises(RecipeError, match=message):
        job(**keys)


def test_a_grid_names_its_adapters_by_their_values():
    grid = {"optimizer.lr": "${variables.rates}", "model.lora.args.target_modules": ["all-linear", ["q_proj"]]}
    found = job(sweep={"grid": grid, "halve_at": "0.5dur"}, variables={"rates": [1e-5, 1e-3]})
    assert list(found.adapter_recipes)[::2] == [f"lr-{lr}_target_modules-all-linear" for lr in ("1e-05", "0.001")]
    assert [own.optimizer.lr for own in found.runs] == [1e-5, 1e-5, 1e-3, 1e-3]
    assert found.runs[1].model.lora.args.target_modules == ("q_proj",)
    assert found.sweep.edges({"optimizer.lr": 1e-3}) == {"optimizer.lr": "highest"}
    wider = job("sweep.grid.optimizer.lr=[1e-5, 1e-3, 1e-2]", sweep={"grid": grid})
    assert set(found.adapter_recipes) < set(wider.adapter_recipes)
    assert wider.sweep.edges({"optimizer.lr": 1e-3}) == {}


def test_an_override_that_an_adapter_overrules_is_told():
    found = job("optimizer.lr=1", adapters={"a": {}, "b": {"optimizer.lr": 2}})
    assert found.notices == ("the override of optimizer.lr has no effect on b, which has a value of its own",)
