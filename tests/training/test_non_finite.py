"""One row whose loss is NaN."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.reference import (
    LORA,
    Trajectory,
    initial_weights,
    plain_model,
    plain_training,
    saved_weights,
    text_rows,
    write_recipe,
)
from tests.support.running import llmft, read_metrics, write_jsonl


@pytest.fixture
def rows(tiny):
    """The embedding of `Z` is NaN, and only line 7 has one."""
    weights = load_file(Path(shutil.copytree(tiny(), "base"), "model.safetensors"))
    weights["model.embed_tokens.weight"][AutoTokenizer.from_pretrained("base").get_vocab()["Z"]] = torch.nan
    save_file(weights, "base/model.safetensors")
    rows = text_rows()
    rows[6]["prompt"] += "Z"
    write_recipe("base", rows=rows, save_interval="1ba", autoresume=True)
    return rows


def test_it_is_named_and_can_be_skipped_on_any_layout_and_across_a_resume(rows):
    start = initial_weights("recipe.yaml", "autoresume=false")
    failed = llmft("train", "recipe.yaml", "save_interval=0", ranks=2)
    assert failed.status == 1 and "Traceback" not in failed.stderr
    assert "The cause is train.jsonl, line 7. " in failed.stderr
    assert "rows are train.jsonl, line 6, line 7, line 8, line 9, line 10." in failed.stderr
    assert "skip_non_finite_steps to 1" in failed.stderr
    assert "saved in run/ep0-ba1" in failed.stderr and Path("run/ep0-ba1/manifest.json").exists()

    llmft("train", "recipe.yaml", "skip_non_finite_steps=1", "max_duration=2ba", "fsdp_config={}", ranks=2).ok()
    llmft("train", "recipe.yaml", "skip_non_finite_steps=1").ok()
    first, skipped, last = read_metrics("run")
    assert (skipped["loss"], skipped["skipped"], skipped["rows"][1]) == (None, True, "train.jsonl, line 7")
    found = Trajectory([first["loss"], last["loss"]], [first["grad_norm"], last["grad_norm"]], saved_weights("run"))
    assert (
        "skip_non_finite_steps to 2"
        in llmft("train", "recipe.yaml", "skip_non_finite_steps=1", "max_duration=2ep").stderr
    )

    write_jsonl("train.jsonl", rows[:5] + rows[10:])
    found.assert_matches(plain_training(plain_model("base", LORA, start), "base", steps=2))


def test_in_the_eval_set_it_is_named_and_is_never_the_best(rows):
    evaluating = ["eval_loader.dataset.path=train.jsonl", "save_best=true", "max_duration=1ba"]
    result = llmft("train", "recipe.yaml", *evaluating).ok()
    assert "the eval loss is not finite at step 1, because of train.jsonl, line 7\n" in result.stderr
    assert '"best_step": null' in Path("run/ep0-ba1/run_state.json").read_text()
