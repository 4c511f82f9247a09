"""`scripts/benchmark.py` at tiny size, through its command line."""

import math
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.support.running import Result, on_ranks, write_jsonl

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "benchmark.py"


def fresh_benchmark(*arguments):
    """With llmft on a relative `PYTHONPATH`, as on a machine where it is not installed."""
    paths = [os.path.relpath(ROOT), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return Result([done.returncode], done.stdout, done.stderr)


def in_forked_process(function, *arguments):
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, fork, os.chdir, (folder,)) as process:
        return process.submit(function, *arguments).result()


def run_with_forks(*arguments):
    sys.path.insert(0, str(SCRIPT.parent))
    from benchmarks import fresh_process
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True  # the script sets the variable, but the client has read it already
    fresh_process.in_fresh_process = in_forked_process
    sys.argv = [str(SCRIPT), *map(str, arguments)]
    runpy.run_path(str(SCRIPT), run_name="__main__")


def benchmark(*arguments):
    """Its processes are forked, since each new interpreter would spend ten seconds on imports."""
    return on_ranks(run_with_forks, *arguments)


def read_table(output):
    """The Markdown table, as `{first cell: {column: cell}}`."""
    lines = [line for line in output.splitlines() if line.startswith("| ")]
    header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def speed(row):
    return float(row["Tokens/s"].replace(",", ""))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that the weights are written once. That is done in a new interpreter, as all of a user's run is."""
    folder = tmp_path_factory.mktemp("weights")
    fresh_benchmark("--tiny", "--weights-only", "--folder", folder).ok()
    return folder


def test_llmft_and_trl_do_the_same_work_on_the_random_llama(folder):
    done = benchmark("--tiny", "--steps", 4, "--folder", folder)
    assert done.status == 0, done.stderr
    table = read_table(done.stdout)
    assert list(table) == ["llmft", "TRL, microbatch 1", "TRL with Liger, microbatch 1"]
    ours, theirs, liger = table.values()

    assert liger["Tokens/s"] == "Liger needs a GPU"
    assert theirs["Against TRL's fastest"] == "1.00x"
    ratio = float(ours["Against TRL's fastest"].removesuffix("x"))
    assert ratio == pytest.approx(speed(ours) / speed(theirs), rel=0.02, abs=0.01)
    assert float(ours["First loss"]) == pytest.approx(float(theirs["First loss"]), rel=1e-3)
    # Random logits of deviation s over V tokens cost ln(V) + s^2 / 2. Here s is 0.16 * sqrt(64).
    assert float(ours["First loss"]) == pytest.approx(math.log(4096) + 1.28**2 / 2, abs=0.2)


def test_other_work_than_trls_fails_the_command_after_the_table(folder):
    done = benchmark("--tiny", "--steps", 4, "--folder", folder, "--set", "max_seq_len=16")
    assert done.status == 1
    assert speed(read_table(done.stdout)["llmft"]) > 0
    assert "same work as llmft: tokens [512, 512, 512, 512] against [64, 64, 64, 64]" in done.stderr
    assert "same work as llmft: first loss" in done.stderr


def test_the_suite_stops_a_part_at_its_time_limit_and_goes_on(tmp_path):
    done = fresh_benchmark("--gpu-suite", "speed", "profile", "--tiny", "--part-seconds", 1, "--folder", tmp_path)
    assert done.status == 1
    outcomes = {part: row["Outcome"] for part, row in read_table(done.stdout).items()}
    assert outcomes == dict.fromkeys(["speed", "profile"], "STOPPED at the limit of 1 seconds")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--work", "chat"], "needs --data"),
        (["--tiny", "--steps", 3], "3 warm-up steps"),
        ([], "needs a GPU"),
    ],
)
def test_a_run_that_cannot_be_measured_is_refused(arguments, message):
    done = benchmark(*arguments)
    assert done.status == 2
    assert message in done.stderr.splitlines()[-1]


def test_counting_needs_no_gpu_and_says_that_it_measured_nothing():
    done = benchmark("--count", "--tiny")
    assert done.status == 0, done.stderr
    assert "Counted, not measured" in done.stdout
    plain, shipped, recomputing = read_table(done.stdout).values()
    assert [row["Blocks recomputed"] for row in (plain, shipped, recomputing)] == ["0", "0", "2"]
    assert all(kind in plain["Where the ms go"] for kind in ("fused kernels", "attention", "matmuls"))
    speeds = [float(row["Counted tokens/s"].replace(",", "")) for row in (plain, shipped, recomputing)]
    assert speeds[0] == speeds[1] > speeds[2]


def test_the_modes_for_adapters_and_grpo_run(tiny):
    data = write_jsonl(
        "data.jsonl", [{"question": f"What is {n} plus {n}? " * 3, "answer": str(2 * n)} for n in range(99)]
    )
    common = ["--data", data, "--model", tiny(), "--steps", 2, "--no-trl"]
    assert "  one adapter" in benchmark(*common, "--adapters", "speed").ok().stdout
    assert re.search(r"llmft .* 1.0x  samples of \d", benchmark(*common, "--grpo").ok().stdout)


@pytest.mark.extended
def test_the_mode_for_images_runs(vlm):
    assert (
        "Four questions for each image" in benchmark("--images", vlm("SmolVLM"), "--steps", 2, "--no-trl").ok().stdout
    )
