import json
import random
import signal
from pathlib import Path

import pytest

from llmft import load_recipe
from llmft.builder.job import build_job
from llmft.distributed.topology import Topology
from llmft.errors import Interrupted
from llmft.training.halving import best_first
from llmft.training.task import Hook
from tests.support.adapters import assert_like_solo_runs
from tests.support.reference import write_recipe
from tests.support.running import llmft, on_ranks, read_metrics, write_jsonl
from tests.support.wandb_files import records

RATES = [0.0001, 0.02, 0.001, 0.005]
STEPS = {"lr-0.02": 6, "lr-0.005": 4, "lr-0.001": 2, "lr-0.0001": 2}


@pytest.fixture
def recipe(tiny):
    keys = {"eval_loader": {"dataset": {"path": "train.jsonl"}}, "eval_interval": "1dur", "autoresume": True}
    sweep = {"grid": {"optimizer.lr": RATES}, "halve_at": ["2ba", "0.7dur"]}
    return write_recipe(tiny(), max_duration="6ba", sweep=sweep, **keys)


def summary():
    return json.loads(Path("run/summary.json").read_text())


def steps():
    return {row["name"]: row["steps"] for row in summary()}


@pytest.mark.draws
def test_the_worse_half_stops_and_the_winner_is_its_solo_run(recipe):
    result = llmft("train", recipe, "loggers.wandb.project=birds").ok()
    assert list(steps().items()) == list(STEPS.items())
    assert summary()[0] == {
        "name": "lr-0.02",
        "overrides": {"optimizer.lr": 0.02},
        "steps": 6,
        "eval_loss": read_metrics("run/lr-0.02", "eval_loss")[-1]["eval_loss"],
    }
    assert [line["step"] for line in read_metrics("run/lr-0.02", "eval_loss")] == [2, 4, 6]
    assert "llmft export-hf run/lr-0.02 recipe-hf" in result.stdout
    assert "optimizer.lr, 0.02, is the highest in the grid" in result.stderr
    assert Path("run/loss.png").exists() and Path("run/lr-0.001/ep0-ba2/manifest.json").exists()
    assert_like_solo_runs({"lr-0.02": {"optimizer.lr": 0.02}})

    files = Path("run").glob("*/wandb/offline-run-*/run-*.wandb")
    runs = [record.run for path in files for record in records(path) if record.HasField("run")]
    assert {(run.display_name, run.run_group) for run in runs} == {(f"recipe-{name}", "recipe") for name in STEPS}
    assert len({run.run_id for run in runs}) == 4

    wider = llmft("train", recipe, f"sweep.grid.optimizer.lr={[*RATES, 0, 0.03]}").ok()
    assert steps() == STEPS | {"lr-0": 2, "lr-0.03": 6}
    assert "lr-0.02  step" not in wider.stdout


class SignalAt(Hook):
    def after_step(self, task, metrics):
        if task.progress.step == 1:
            signal.raise_signal(signal.SIGTERM)


def train_until_a_signal():
    with build_job(load_recipe("recipe.yaml"), Topology()) as job, pytest.raises(Interrupted):
        job.tasks[0].hooks.append(SignalAt())
        job.run()


def test_the_decisions_are_the_same_on_another_layout_after_a_stop_and_a_kill(recipe):
    on_ranks(train_until_a_signal).ok()  # at the first halving, before its verdicts
    assert not Path("run/sweep.json").exists()
    Path("run/lr-0.005/ep0-ba2/manifest.json").unlink()
    llmft("train", recipe, "fsdp_config={}", ranks=2).ok()
    assert steps() == STEPS
    before = summary()
    Path("run/lr-0.001/ep0-ba2/manifest.json").unlink()  # judged, but killed before it was saved
    llmft("train", recipe).ok()
    assert summary() == [row | {"eval_loss": pytest.approx(row["eval_loss"], rel=2e-6)} for row in before]
    assert [line["step"] for line in read_metrics("run/lr-0.02", "eval_loss")] == [2, 4, 6]


def test_a_loser_never_outranks_one_that_went_on(recipe):
    write_jsonl("held.jsonl", [{"prompt": "ab?", "response": "XYZ" * 9}])  # which training only makes less likely
    keys = ["eval_loader.dataset.path=held.jsonl", "sweep.grid.optimizer.lr=[0.02, 0.021]", "sweep.halve_at=[1ba]"]
    llmft("train", recipe, *keys, "model.lora.args.modules_to_save=[lm_head]").ok()
    first, second = summary()
    assert (first["steps"], second["steps"]) == (6, 1) and first["eval_loss"] > second["eval_loss"]


def test_it_needs_an_eval_set_and_spares_other_programs_files(recipe):
    llmft("train", recipe, "eval_loader=null").refused("sweep", "eval_fraction")
    Path("run").mkdir()
    Path("run/summary.json").write_text('{"accuracy": 1}')
    llmft("train", recipe).refused("summary.json was not written by llmft")


def test_rounding_never_changes_the_ranking():
    rng = random.Random(0)
    for _ in range(200):
        losses = [rng.choice([1.0, 1.001, 2.0, None, float("nan")]) for _ in range(8)]
        rounded = [loss and loss * (1 + rng.uniform(-2e-6, 2e-6)) for loss in losses]
        assert best_first(rounded) == best_first(losses)
    assert best_first([None, 2.0, 1.0, 1.0]) == [2, 3, 1, 0]
