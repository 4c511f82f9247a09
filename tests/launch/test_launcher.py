"""The real launcher, torchrun and signals, in fresh interpreters."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from llmft import load_recipe, train
from llmft.checkpoint.reader import open_checkpoint
from scripts import kill_test
from tests.support.launching import ENDLESS, assert_saved_at_the_last_step, train_with, wait_for_a_step
from tests.support.reference import Trajectory, write_recipe
from tests.support.running import Job, command_line, free_port, fresh_llmft, llmft, on_ranks, read_metrics


def test_a_signal_to_the_launcher_saves_and_leaves_no_process_and_no_secret(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    recipe, token = write_recipe(tiny(), **ENDLESS), "model.use_auth_token=hunter2"
    command = [sys.executable, "-m", "llmft", "train", recipe, token, "log_to_console=false", "--nproc", "2"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_for_a_step(lambda: launcher.poll() is None)
            ranks = psutil.Process(launcher.pid).children(recursive=True)
            left_by_a_kill = [path.read_bytes() for path in tmp_path.glob("llmft-*/**/*") if path.is_file()]
            launcher.send_signal(signal.SIGHUP)
            errors = launcher.communicate(timeout=120)[1]
        finally:
            launcher.kill()
    assert launcher.returncode == 129, errors
    assert (errors.count("stopped:"), "Traceback" in errors) == (1, False), errors
    assert len(ranks) == 2
    assert not any(process.is_running() for process in ranks)
    assert not any(b"hunter2" in content for content in left_by_a_kill)
    assert_saved_at_the_last_step()


def test_the_launcher_names_a_frozen_rank_and_ends_it(tiny):
    command = [sys.executable, "-m", "llmft", "train", write_recipe(tiny(), **ENDLESS), "dist_timeout=5", "--nproc=2"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_for_a_step(lambda: launcher.poll() is None)
            ranks = sorted(psutil.Process(launcher.pid).children(), key=lambda process: process.environ()["RANK"])
            ranks[0].suspend()
            errors = launcher.communicate(timeout=120)[1]
        finally:
            launcher.kill()
    assert (launcher.returncode, errors.count("error:"), "Traceback" in errors) == (1, 1, False), errors
    assert "rank 0 has not answered for 5 s" in errors
    assert not any(process.is_running() for process in ranks)


def test_a_signal_to_one_rank_stops_all_and_a_second_run_cannot_take_the_folder(tiny):
    job = Job(command_line, "train", write_recipe(tiny(), **ENDLESS), ranks=2)
    try:
        wait_for_a_step(job.processes[0].is_alive)
        llmft("train", "recipe.yaml", "autoresume=true").refused("run")
    finally:
        os.kill(job.processes[1].pid, signal.SIGTERM)
        result = job.wait()
    assert result.statuses == [143, 143]
    assert_saved_at_the_last_step()


def press_ctrl_c_twice():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


def crash():
    raise ZeroDivisionError("planted")


def test_a_second_ctrl_c_stops_at_once(tiny):
    write_recipe(tiny())
    assert on_ranks(train_with, press_ctrl_c_twice).status == 130
    assert (len(read_metrics("run")), list(Path("run").glob("ep*"))) == (1, [])


def send_sigterm():
    signal.raise_signal(signal.SIGTERM)


def test_a_signal_before_an_evaluation_loses_neither_the_step_nor_its_eval_line(tiny):
    write_recipe(tiny(), eval_loader={"dataset": {"path": "train.jsonl"}}, eval_interval="2ba")
    assert on_ranks(train_with, send_sigterm, ranks=2).statuses == [143, 143]
    (line,) = read_metrics("run", "eval_loss")
    assert (open_checkpoint("run").progress.step, open_checkpoint("run").progress.eval_loss) == (2, line["eval_loss"])


def test_one_ranks_crash_ends_all_with_that_error(tiny):
    write_recipe(tiny(), fsdp_config={})
    result = on_ranks(train_with, crash, ranks=3)
    assert result.statuses == [1, 1, 1]
    assert result.stderr.count("Traceback") == result.stderr.count("ZeroDivisionError: planted") == 1
    assert "rank 1 crashed" in result.stderr


def test_a_mistake_that_the_ranks_find_is_printed_once_by_the_launcher(tiny):
    fresh_llmft("train", write_recipe(tiny()), "model.lora.args.target_modules=[nope]", "--nproc", 2).refused("'nope'")


@pytest.mark.long
def test_two_nodes_resume_what_the_python_api_began(tiny):
    recipe = write_recipe(tiny(), fsdp_config={}, autoresume=True)
    train(load_recipe(recipe, ["save_folder=alone"]))
    assert train(load_recipe(recipe, ["max_duration=1ba"]), nproc=2) == "run/ep0-ba1"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=1",
        "--master-addr=127.0.0.1",
    ]
    torchrun += [f"--master-port={free_port()}"]
    agents = [subprocess.Popen([*torchrun, f"--node-rank={node}", "-m", "llmft", "train", recipe]) for node in (0, 1)]
    try:
        assert [agent.wait(timeout=240) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    Trajectory.of_run().assert_matches(Trajectory.of_run("alone"))
    llmft("export-hf", "run", "merged").ok()


def train_in_a_folder_of_its_own():
    command_line("train", "recipe.yaml", f"save_folder=node{os.environ['RANK']}")


def test_nodes_that_do_not_share_the_folder_are_told_before_step_1(tiny):
    write_recipe(tiny())
    assert "step 1" not in on_ranks(train_in_a_folder_of_its_own, ranks=2).refused("save_folder").stdout


def train_on_a_terminal():
    reader, terminal = pty.openpty()
    os.dup2(terminal, 1)
    os.environ |= {"TERM": "xterm", "COLUMNS": "100"}
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    train("recipe.yaml")
    os.set_blocking(reader, False)
    Path("screen").write_bytes(os.read(reader, 1 << 16))


def test_a_terminal_gets_a_progress_bar(tiny):
    write_recipe(tiny())
    on_ranks(train_on_a_terminal).ok()
    screen = Path("screen").read_text()
    assert "━" in screen and "tokens/s" in screen and "left" in screen
    assert "step 1/3  loss" not in screen


def test_each_kind_of_fault_at_a_random_moment_loses_nothing(capsys):
    with patch.dict(os.environ):
        assert kill_test.main(["--faults", "6", "--kinds", "job", "--seed", "1"]) == 0
    assert "job: 6 faults" in capsys.readouterr().out
