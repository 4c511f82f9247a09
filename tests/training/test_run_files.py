"""`recipe.yaml` and `console.log` in a run folder."""

import re
from pathlib import Path

from llmft import load_recipe
from llmft.config.yaml_parsing import as_file
from llmft.io import storage
from tests.support.reference import write_recipe
from tests.support.running import llmft, read_metrics

pytest_plugins = ["tests.support.s3"]


def logged_steps(text):
    return [int(step) for step in re.findall(r"^step (\d+)/", text, re.MULTILINE)]


def test_the_stored_recipe_trains_the_same_run_and_the_log_goes_on_after_a_resume(tiny, monkeypatch):
    monkeypatch.setenv("NAME", "a-private-name")
    write_recipe(tiny())
    overrides = ["optimizer.lr=3e-3", "save_folder=${oc.env:NAME}", "autoresume=true", "log_to_console=false"]
    assert not logged_steps(llmft("train", "recipe.yaml", *overrides, "max_duration=2ba").ok().stdout)
    llmft("train", "recipe.yaml", *overrides, "max_duration=3ba", ranks=2).ok()
    log = Path("a-private-name/console.log").read_text()
    assert logged_steps(log) == [1, 2, 3] and log.count("--- llmft") == 2
    assert "Resuming from ${oc.env:NAME}/" in log and "notice: the recipe differs" in log and "private" not in log

    stored = load_recipe("a-private-name/recipe.yaml")
    assert stored.written == load_recipe("recipe.yaml", [*overrides, "max_duration=3ba"]).written
    llmft("train", "a-private-name/recipe.yaml", "save_folder=again").ok()
    assert read_metrics("again")[0]["loss"] == read_metrics("a-private-name")[0]["loss"]


def test_the_log_has_the_error_that_ended_the_run(tiny):
    write_recipe(tiny())
    result = llmft("train", "recipe.yaml", "optimizer.lr=1e30")
    assert result.status == 1
    assert Path("run/console.log").read_text().splitlines()[-1] == result.stderr.splitlines()[-1]


def test_the_users_files_of_these_names_stay(tiny):
    recipe = write_recipe(tiny()).read_text()
    Path("console.log").write_text("mine")
    assert llmft("train", "recipe.yaml", "save_folder=.").ok().stderr.count("was not written by llmft") == 2
    assert (Path("recipe.yaml").read_text(), Path("console.log").read_text()) == (recipe, "mine")


def test_a_job_on_s3_has_one_log_and_a_recipe_for_each_adapter_which_another_run_continues(tiny, bucket):
    write_recipe(tiny())
    adapters = "adapters={a: {}, b: {optimizer.lr: 0.002}}"
    llmft("train", "recipe.yaml", adapters, "max_duration=2ba", f"save_folder={bucket}/job").ok()
    log = storage.read_bytes(f"{bucket}/job/console.log").decode()
    assert re.findall(r"^(\w)  step (\d)", log, re.MULTILINE) == [("a", "1"), ("b", "1"), ("a", "2"), ("b", "2")]
    Path("job.yaml").write_bytes(storage.read_bytes(f"{bucket}/job/recipe.yaml"))
    assert list(load_recipe("job.yaml").adapter_recipes) == ["a", "b"]
    Path("b.yaml").write_bytes(storage.read_bytes(f"{bucket}/job/b/recipe.yaml"))
    assert load_recipe("b.yaml").optimizer.lr == 0.002

    llmft("train", "recipe.yaml", f"model.pretrained_model_name_or_path={bucket}/job/b", "max_duration=1ba").ok()
    llmft("export-hf", "run", "merged").ok()
    assert not any(b"s3://" in path.read_bytes() for path in Path("merged").iterdir())


def test_a_sweeps_stored_recipe_is_that_sweep_without_its_secrets():
    sweep = {"grid": {"optimizer.lr": [1e-5, 0.002], "tokenizer.kwargs.key": ["a-secret"]}, "halve_at": "0.5dur"}
    keys = {"model": {"pretrained_model_name_or_path": "1e3", "lora": {}}, "train_loader": {"dataset": {"path": "no"}}}
    given = load_recipe(keys | {"sweep": sweep})
    Path("stored.yaml").write_text(as_file(given.written))
    stored = load_recipe("stored.yaml")
    assert [run.optimizer.lr for run in stored.runs] == [1e-5, 0.002] and stored.model == given.model
    assert stored.sweep.halve_at == given.sweep.halve_at and "a-secret" not in Path("stored.yaml").read_text()
