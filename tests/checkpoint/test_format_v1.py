"""Every release must resume and export this checkpoint. Never regenerate it: a new format gets a folder of its own.

It is step 2 of `format_v1/recipe.yaml` on two FSDP ranks, with the base's recorded folder changed to one that does not
exist. `expected.json` has the losses of that unbroken run, and logits from stock PEFT with the saved weights.

Beside it are three more recipes, each with its run's checkpoint of step 2 and the metrics of the whole run. `full` ran
on two FSDP ranks, and the others on one process.
"""

import fcntl
import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

from llmft.export.exporter import export_hf
from tests.export.reference import load_as_the_card_says, load_merged
from tests.support.running import Job, llmft, read_metrics

PROJECT = Path(__file__).parent / "format_v1"
EXPECTED = json.loads((PROJECT / "expected.json").read_text())


def test_it_resumes():
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True)
    assert "Resuming from run/ep0-ba2" in llmft("train", "recipe.yaml").ok().stdout
    assert [line["loss"] for line in read_metrics("run")] == pytest.approx(EXPECTED["losses"], rel=2e-6)


@pytest.mark.parametrize(
    ("name", "overrides", "ranks"),
    [
        ("early-stopping", ["fsdp_config={}"], 2),
        ("dpo", ["fsdp_config={}"], 3),
        ("full", [], 3),
    ],
)
def test_other_kinds_of_run_resume_on_another_layout(name, overrides, ranks):
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True)
    unbroken = {key: [line[key] for line in read_metrics(name, key)] for key in ("loss", "eval_loss")}
    assert f"Resuming from {name}/ep0-ba2" in llmft("train", f"{name}.yaml", *overrides, ranks=ranks).ok().stdout
    assert len(unbroken["loss"]) == (4 if name == "early-stopping" else 6)
    for key, expected in unbroken.items():
        assert [line[key] for line in read_metrics(name, key)] == pytest.approx(expected, rel=2e-6)


def hold_as_version_0_1_does(folder):
    """Its lock, spelt out so that it stays the same: `flock` on the folder, and this record inside."""
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    record = {
        "token": "5ed48b068f26600768a040fce98887b5",
        "folder": os.path.realpath(folder),
        "host": "old-container",
        "boot": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "pid_namespace": "pid:[1]",
        "pid": 1,
        "started": 1041.38,
        "beat": time.time(),
    }
    Path(folder, ".llmft-lock.json").write_text(json.dumps(record))
    Path("held").touch()
    time.sleep(300)


@pytest.mark.skipif(sys.platform != "linux", reason="the record holds Linux's boot id")
def test_its_lock_holds_while_the_run_lives_and_costs_no_wait_once_it_is_killed():
    shutil.copytree(PROJECT, ".", dirs_exist_ok=True)
    old_run = Job(hold_as_version_0_1_does, "run")
    try:
        while not os.path.exists("held"):
            assert old_run.processes[0].is_alive()
            time.sleep(0.05)
        llmft("train", "recipe.yaml").refused("in use by another run (process 1 on old-container)")
    finally:
        old_run.kill()
    assert os.path.exists("run/.llmft-lock.json")
    result = llmft("train", "recipe.yaml").ok()
    assert "Resuming from run/ep0-ba2" in result.stdout and "waiting" not in result.stderr
    assert [line["loss"] for line in read_metrics("run")] == pytest.approx(EXPECTED["losses"], rel=2e-6)
    assert not os.path.exists("run/.llmft-lock.json")


@pytest.mark.parametrize("adapter", [False, True])
def test_it_exports(adapter):
    out = export_hf(PROJECT / "run", "out", adapter=adapter)
    model = load_as_the_card_says(out, PROJECT / "base") if adapter else load_merged(out)
    logits = model(input_ids=torch.tensor([[0, 20, 30, 40]])).logits[0, -1, :8]
    assert logits.tolist() == pytest.approx(EXPECTED["logits_at_step_2"], abs=1e-5)
