"""Starts runs that go on until a test ends them."""

import os
import time
from pathlib import Path

from llmft.training.updater import Updater
from tests.support.running import command_line, read_metrics

ENDLESS = {"max_duration": "100000ba", "fsdp_config": {}}


def wait_for_a_step(is_alive):
    metrics = Path("run/metrics.jsonl")
    while not (metrics.exists() and metrics.stat().st_size):
        assert is_alive()
        time.sleep(0.05)


def assert_saved_at_the_last_step():
    (checkpoint,) = Path("run").glob("ep*/manifest.json")
    assert checkpoint.parent.name.endswith(f"-ba{read_metrics('run')[-1]['step']}")


def train_with(fault):
    """`fault` runs on the last rank, in its second step."""
    loss = Updater.loss

    def faulty(self, examples, progress):
        if progress.step == 1 and os.environ.get("RANK", "1") == "1":
            Updater.loss = loss  # a step asks twice
            fault()
        return loss(self, examples, progress)

    Updater.loss = faulty
    command_line("train", "recipe.yaml")
