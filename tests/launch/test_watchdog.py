"""However a rank hangs, the job ends and names it."""

import os
import signal
import time

import pytest

from llmft.io import storage
from llmft.training.updater import Updater
from tests.support.reference import write_recipe
from tests.support.running import Job, command_line


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def block():
    time.sleep(1000)


def train_until(hang, rank, moment):
    write, loss = storage.write_bytes, Updater.loss

    def hanging_write(path, data):
        return hang() if "model-rank" in path else write(path, data)

    def hanging_step(self, examples, progress):
        return hang() if progress.step == 1 else loss(self, examples, progress)

    if os.environ["RANK"] == str(rank) and moment == "save":
        storage.write_bytes = hanging_write
    elif os.environ["RANK"] == str(rank):
        Updater.loss = hanging_step
    command_line("train", "recipe.yaml")


@pytest.mark.parametrize(
    ("hang", "rank", "moment", "message"),
    [
        (freeze, 1, "save", "rank 1 has not answered for 5 s"),
        (freeze, 0, "step", "rank 0 has not answered for 5 s"),  # which holds the store
        (block, 1, "save", "rank 1 has not finished writing run/ep1-ba3/model-rank00001"),
        (block, 1, "step", "rank 1 has not answered for 1 s"),
    ],
)
def test_a_hang_ends_the_job(tiny, hang, rank, moment, message):
    write_recipe(tiny(), fsdp_config={}, dist_timeout=1)
    job = Job(train_until, hang, rank, moment, ranks=2)
    job.processes[1 - rank].join(120)
    job.processes[rank].kill()
    result = job.wait()
    assert (result.statuses[1 - rank], result.stderr.count("error:")) == (1, 1), result.stderr
    assert message in result.stderr and "Traceback" not in result.stderr
