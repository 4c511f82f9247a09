"""A run outlives its terminal."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from llmft.checkpoint.reader import open_checkpoint
from llmft.launch import output
from tests.support.launching import ENDLESS, assert_saved_at_the_last_step, train_with, wait_for_a_step
from tests.support.reference import write_recipe
from tests.support.running import command_line, on_ranks, read_metrics


def test_ctrl_c_that_also_ends_tee_saves_and_exits_with_130(tiny):
    command = [sys.executable, "-m", "llmft", "train", write_recipe(tiny(), **ENDLESS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        try:
            wait_for_a_step(lambda: run.poll() is None)
            run.stdout.close()
            run.send_signal(signal.SIGINT)
            assert run.wait(120) == 130
        finally:
            run.kill()
    assert_saved_at_the_last_step()


def train_onto_a_full_disk():
    for descriptor in (1, 2):
        os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)
    command_line("train", "recipe.yaml")


def test_a_full_disk_under_the_log_does_not_end_the_run(tiny):
    write_recipe(tiny(), load_weights_only=True)  # which gives a notice before the run begins
    assert on_ranks(train_onto_a_full_disk, ranks=2).statuses == [0, 0]
    assert open_checkpoint("run").progress.step == 3


def train_for_a_reader_that_waits_for_the_end():
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    os.dup2(writer, 1)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115 - the old object believes that it can seek

    def read_once_saved():
        while not list(Path("run").glob("ep*/manifest.json")):
            time.sleep(0.05)
        while True:
            os.read(reader, 1 << 16)

    threading.Thread(target=read_once_saved, daemon=True).start()
    command_line("train", "recipe.yaml")


def test_training_does_not_wait_for_a_pager(tiny):
    write_recipe(tiny())
    on_ranks(train_for_a_reader_that_waits_for_the_end).ok()
    assert len(read_metrics("run")) == 3


def hang_up():
    signal.raise_signal(signal.SIGHUP)


def train_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    train_with(hang_up)


def test_a_hangup_saves_unless_it_is_ignored(tiny):
    write_recipe(tiny(), autoresume=True)
    on_ranks(train_under_nohup).ok()
    assert open_checkpoint("run").progress.step == 3
    shutil.rmtree("run")
    assert on_ranks(train_with, hang_up).status == 129
    assert_saved_at_the_last_step()


def test_a_logger_that_was_made_during_a_run_is_still_heard_after_it(capsys):
    with output.detached():
        kept = sys.stderr
        print("during", file=kept)
    print("after", file=kept)
    assert capsys.readouterr().err == "during\nafter\n"
