"""Runs from recipes that state next to nothing, which every release must resume to the same losses, and export.

Never regenerate them. Each folder has a run's checkpoint of step 2 and the metrics of its unbroken four steps. Those in
`format_v1_defaults` are named after the commit that wrote them. `format_v2/lora` ran on two FSDP ranks. All were
trained on `format_v1/base`, whose recorded folder was changed to one that does not exist.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from llmft.checkpoint.reader import open_checkpoint
from llmft.checkpoint.upgrade import upgraded
from llmft.config.loader import recipe_from_keys
from llmft.config.settings import with_settings
from tests.support.running import llmft, read_metrics

HERE = Path(__file__).parent
RECIPES = [
    recipe for folder in ("format_v1_defaults", "format_v2") for recipe in sorted((HERE / folder).glob("*.yaml"))
]


def copy_project(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    shutil.copytree(HERE / "format_v1/base", "base")


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_it_exports_and_resumes_with_the_defaults_that_it_began_with(recipe):
    copy_project(recipe.parent)
    run = recipe.stem
    unbroken = {key: [line[key] for line in read_metrics(run, key)] for key in ("loss", "lr", "tokens", "eval_loss")}
    llmft("export-hf", run, "out").ok()
    assert f"learning rate {unbroken['lr'][0]:g}" in Path("out/README.md").read_text()
    result = llmft("train", recipe.name).ok()
    assert "Resuming from" in result.stdout
    assert re.findall(r"(?m)^  (\S+): ", result.stderr) in ([], ["fsdp_config"])  # no other key is said to differ
    assert ("no clipping" in result.stdout) == (recipe.parent.name == "format_v1_defaults")
    for key, expected in unbroken.items():
        assert [line[key] for line in read_metrics(run, key)] == pytest.approx(expected, rel=2e-6)


def test_eval_draws_the_rows_that_an_old_run_held_out():
    copy_project(HERE / "format_v1_defaults")
    assert open_checkpoint("072a212-lora").progress.eval_step == 2
    (found,) = json.loads(llmft("eval", "072a212-lora", "--json").ok().stdout)["sets"].values()
    assert found["trained"]["loss"] == pytest.approx(
        read_metrics("072a212-lora", "eval_loss")[0]["eval_loss"], rel=1e-5
    )


def test_a_helper_that_has_the_name_of_a_job_key_still_resolves():
    state = json.loads((HERE / "format_v1/run/ep0-ba2/run_state.json").read_text())
    state["recipe"] |= {"sweep": "tuesday", "run_name": "${sweep}-1"}
    assert recipe_from_keys(upgraded(state, 1, "run/ep0-ba2")["recipe"]).run_name == "tuesday-1"


@pytest.mark.parametrize(
    ("keys", "rate"),
    [({"optimizer": None, "algorithms": None}, 2e-4), ({"optimizer": {"name": "${oc.env:UNSET,adamw}"}}, 1e-3)],
)
def test_empty_sections_and_names_from_the_environment_keep_their_old_defaults(keys, rate):
    state = json.loads((HERE / "format_v1_defaults/2e90dc9-dpo/ep0-ba2/run_state.json").read_text())
    written = state["recipe"] = state["recipe"] | keys
    recipe = with_settings(recipe_from_keys(written), upgraded(state, 1, "run")["identity"]["settings"], written)
    assert (recipe.optimizer.lr, recipe.algorithms.gradient_clipping) == (rate, None)


def test_the_weights_of_an_old_bare_adapter_start_a_new_run_on_todays_defaults():
    copy_project(HERE / "format_v1_defaults")
    onward = ["load_path=2e90dc9-lora", "load_weights_only=true", "save_folder=next", "max_duration=1ba"]
    summary = llmft("train", "2e90dc9-lora.yaml", *onward).ok().stdout
    assert "LoRA r=8" in summary
    assert "clipping by norm" in summary
