import json
from pathlib import Path

import pytest

from llmft import load_recipe, train
from llmft.checkpoint.reader import open_checkpoint
from tests.support.reference import write_recipe
from tests.support.running import llmft, read_metrics, write_jsonl


@pytest.fixture
def worsening(tiny):
    """Its eval rows have letters that training teaches the model never to write."""
    write_jsonl("held.jsonl", [{"prompt": "ab?", "response": "XYZ" * 9}])
    keys = {"eval_loader": {"dataset": {"path": "held.jsonl"}}, "eval_interval": "1ba"}
    return write_recipe(tiny(), None, **keys)


def test_the_best_checkpoint_is_named_and_can_be_taken(worsening):
    assert "run/ep0-ba1 (eval loss" in llmft("train", worsening, "save_interval=1ba").ok().stdout
    losses = [line["eval_loss"] for line in read_metrics("run", "eval_loss")]
    assert losses == sorted(losses)

    assert f"At step 1 the eval loss was {losses[0]:.4f}; --best" in llmft("export-hf", "run", "newest").ok().stderr
    assert "--best" not in llmft("export-hf", "run", "best", "--best").ok().stderr
    for arguments in (["run", "--best"], ["best", "eval_loader.dataset.path=held.jsonl"]):
        (found,) = json.loads(llmft("eval", *arguments, "--json").ok().stdout)["sets"].values()
        assert found["trained"]["loss"] == pytest.approx(losses[0], rel=1e-5)
    llmft("generate", "best", "ab?", "--best").refused("is an export")

    Path("run/metrics.jsonl").unlink()
    assert "run/ep0-ba1 " in llmft("export-hf", "run", "other", "--best").ok().stdout


def test_a_better_step_that_was_not_saved_is_mentioned(worsening):
    assert "at a step that has no checkpoint" in llmft("train", worsening).ok().stderr
    assert "at a step that has no checkpoint" in llmft("export-hf", "run", "out", "--best").ok().stderr


def test_early_stopping_saves_the_best_step_and_the_run_stands_for_it(worsening):
    stopping = ["callbacks.early_stopper.patience=1", "save_num_checkpoints_to_keep=1"]
    assert train(load_recipe(worsening, stopping)) == "run/ep0-ba1"
    assert [line["step"] for line in read_metrics("run")] == [1, 2]
    assert "of run/ep0-ba1 " in llmft("export-hf", "run", "out").ok().stdout
    assert "of run/ep0-ba2 " in llmft("export-hf", "run/ep0-ba2", "last").ok().stdout
    onward = ["load_path=run", "load_weights_only=true", "save_folder=next", "eval_first=true", "max_duration=1ba"]
    llmft("train", worsening, *onward).ok()
    assert read_metrics("next", "eval_loss")[0]["eval_loss"] == read_metrics("run", "eval_loss")[0]["eval_loss"]


def test_an_eval_loss_stays_with_its_step_after_a_resume_without_evaluation(worsening):
    llmft("train", worsening, "max_duration=1ba").ok()
    llmft("train", worsening, "autoresume=true", "eval_interval=0").ok()
    assert "whose eval loss" not in llmft("export-hf", "run", "out").ok().stderr
    assert "| Eval loss, step 1 |" in Path("out/README.md").read_text()
    assert "of run/ep0-ba1 " in llmft("export-hf", "run", "best", "--best").ok().stdout


def test_a_mixtures_best_goes_by_its_weights_and_the_card_labels_each_loss(tiny):
    write_jsonl("other.jsonl", [{"text": f"XYZ {number}"} for number in range(10)])
    mix = [{"path": "other.jsonl", "weight": 1}, {"path": "train.jsonl", "weight": 3}]
    llmft("train", write_recipe(tiny(), train_loader={"dataset": {"mix": mix, "eval_fraction": 0.2}})).ok()
    losses = {line["eval_label"]: line["eval_loss"] for line in read_metrics("run", "eval_loss")}
    assert open_checkpoint("run").progress.eval_loss == pytest.approx((losses["other"] + 3 * losses["train"]) / 4)
    llmft("export-hf", "run", "out").ok()
    for label, loss in losses.items():
        assert f"| Eval loss on {label}, step 3 | {loss:.4f} |" in Path("out/README.md").read_text()
