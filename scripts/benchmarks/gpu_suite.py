"""Everything that should be run on a GPU machine, in parts that each have a time limit and need no network."""

import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import psutil

from benchmarks.fresh_process import SCRIPTS, child_environment
from benchmarks.hardware import has_gpu
from benchmarks.workloads import LLAMA_WORKLOAD, SMALL_WORKLOAD

PART_SECONDS = 8 * 60
# The parts that call the benchmark itself. Each writes the weights if they are missing, but on a slow disk that would
# use up the time of `speed`, so `weights` comes first.
_BENCHMARK_FLAGS = {
    "weights": ["--weights-only"],
    "speed": ["--trl-microbatches", "1", "2"],  # the activations of four rows would not fit in 80 GB
    "small": ["--work", SMALL_WORKLOAD, "--trl-microbatches", "4", "8"],
    "sampling": ["--work", SMALL_WORKLOAD, "--grpo", "--trl-microbatches", "16"],
    "ablations": ["--ablations", "--no-trl"],
    "profile": ["--profile"],
}
PARTS = ("doctor", "tests", *_BENCHMARK_FLAGS)
_MOST_TEST_WORKERS = 8
_PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider"]


def run_suite(options: Namespace) -> bool:
    """Runs the named parts, or all of them, whatever becomes of each. Returns whether all passed."""
    summary, all_passed = [], True
    for part in options.gpu_suite or PARTS:
        print(f"\n## {part}\n", flush=True)
        started = time.monotonic()
        try:
            passed = _run_part(part, options, deadline=started + options.part_seconds)
            outcome = "passed" if passed else "FAILED"
        except subprocess.TimeoutExpired:
            passed, outcome = False, f"STOPPED at the limit of {options.part_seconds:g} seconds"
        print(f"{part}: {outcome}", flush=True)
        summary.append(f"| {part} | {outcome} | {time.monotonic() - started:.0f} |")
        all_passed = all_passed and passed
    print("\n## Summary\n", "| Part | Outcome | Seconds |", "|---|---|--:|", *summary, sep="\n")
    return all_passed


def _run_part(part: str, options: Namespace, deadline: float) -> bool:
    if part == "tests":
        if not (has_gpu() or options.tiny):
            print("There is no GPU, so every test would be skipped.")
            return False
        return _run_gpu_tests(deadline)
    command = [sys.executable, "-m", "llmft", "doctor"] if part == "doctor" else _benchmark_command(part, options)
    with _running(command) as process:
        return _succeeds(process, deadline)


def _benchmark_command(part: str, options: Namespace) -> list[str]:
    command = [sys.executable, str(SCRIPTS / "benchmark.py"), "--work", LLAMA_WORKLOAD, *_BENCHMARK_FLAGS[part]]
    command += ["--folder", str(options.folder.resolve()), "--rounds", str(options.rounds)]
    if options.tiny:
        command.append("--tiny")
    if options.steps:
        command += ["--steps", str(options.steps)]
    if options.set:
        command += ["--set", *options.set]
    return command


def _run_gpu_tests(deadline: float) -> bool:
    """Deals the tests out to several pytest processes, without needing pytest-xdist.

    Their models are tiny and most of their time goes into starting interpreters, so they can share one GPU.
    """
    tests = _collect_gpu_tests(deadline)
    if not tests:
        return False
    workers = min(len(tests), _MOST_TEST_WORKERS, _cores())
    print(f"{len(tests)} tests on {workers} processes", flush=True)
    with ExitStack() as stack:
        processes = []
        for worker in range(workers):
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            stack.callback(_print_log, log)  # also at the time limit, when -v shows which test was running
            processes.append(stack.enter_context(_running([*_PYTEST, "-v", *tests[worker::workers]], log)))
        outcomes = [_succeeds(process, deadline) for process in processes]
    return all(outcomes)


def _collect_gpu_tests(deadline: float) -> list[str]:
    """The ids of the tests, or none if pytest fails to list them."""
    # pytest imports each file that it is given, and the others need packages that a GPU machine may lack.
    test_files = sorted((SCRIPTS.parent / "tests").rglob("test_*.py"))
    gpu_files = [str(path) for path in test_files if "mark.gpu" in path.read_text(encoding="utf-8")]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with _running([*_PYTEST, "--collect-only", "-q", *gpu_files], log) as process:
            if not _succeeds(process, deadline):
                _print_log(log)
                return []
        log.seek(0)
        return [line for line in log.read().splitlines() if line.startswith("tests/") and "::" in line]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _print_log(log: IO[str]) -> None:
    log.seek(0)
    print(log.read(), flush=True)


def _succeeds(process: subprocess.Popen, deadline: float) -> bool:
    return process.wait(timeout=max(deadline - time.monotonic(), 0)) == 0


@contextmanager
def _running(command: list[str], log: IO[str] | None = None) -> Iterator[subprocess.Popen]:
    """On leaving, kills the process and its descendants if it is still running, so the next part has the GPU."""
    environment = child_environment() | {"PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(command, cwd=SCRIPTS.parent, env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        if process.poll() is None:
            # Killing a process group would miss ranks, which torch's launcher puts in groups of their own.
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            process.wait()
            psutil.wait_procs(descendants, timeout=5)
