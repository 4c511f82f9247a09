import json
from pathlib import Path

import pytest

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
    llmft("export-hf", "run", "other", "--best").refused("save_best")


def test_a_better_step_that_was_not_saved_is_mentioned(worsening):
    assert "at a step that has no checkpoint" in llmft("train", worsening).ok().stderr
    assert "at a step that has no checkpoint" in llmft("export-hf", "run", "out", "--best").ok().stderr
