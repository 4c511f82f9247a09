"""Runs a workload's contenders in turn, prints their table, and checks that they all did the same work."""

import math
import sys
import time
from dataclasses import dataclass, field, replace
from itertools import pairwise

from benchmarks.fresh_process import OutOfMemory, ProcessFailed, in_fresh_process
from benchmarks.trainers import Run, Trl
from benchmarks.workloads import Contender, Workload

_COLUMNS = ("Tokens/s", "Against TRL's fastest", "Peak GiB", "Seconds to step 1", "Share of matmul rate", "First loss")


@dataclass
class Result:
    """A contender's runs, one for each round."""

    contender: Contender
    runs: list[Run] = field(default_factory=list)
    seconds_to_first_step: float = math.inf
    why_missing: str | None = None
    """What its row says instead of figures."""
    has_crashed: bool = False

    def tokens_per_second(self, warmup_steps: int) -> float:
        """Each step counts with its shortest time over the rounds."""
        rounds = [[end - start for start, end in pairwise([run.training_began, *run.step_ends])] for run in self.runs]
        seconds = [min(times) for times in zip(*rounds, strict=True)]
        skipped = min(warmup_steps, len(seconds) - 1)  # a run of one step still has a speed
        return sum(self.runs[0].step_tokens[skipped:]) / sum(seconds[skipped:])


def compare(workload: Workload, rounds: int, matmul_tokens_per_second: float) -> list[str]:
    """Prints the table, and returns the problems that should fail the command.

    Those are a crash, a difference in the work done, and llmft running out of memory at its default settings.
    """
    results = [Result(contender, why_missing=contender.trainer.why_unavailable()) for contender in workload.contenders]
    for _ in range(rounds):
        for result in results:
            if not result.why_missing and len(result.runs) != result.contender.max_rounds:
                _run_once(workload, result)
    _print_table(workload, results, matmul_tokens_per_second)
    problems = [
        f"{result.contender.name}: {result.why_missing}"
        for result in results
        if result.has_crashed or (result is results[0] and result.why_missing)
    ]
    return problems + _differences_in_work(results, workload.loss_tolerance)


def _run_once(workload: Workload, result: Result) -> None:
    contender, job = result.contender, workload.job
    if contender.max_steps:
        job = replace(job, rows=job.rows[: contender.max_steps * job.rows_per_step])
    started = time.time()
    try:
        run = in_fresh_process(contender.trainer.train, job)
    except OutOfMemory:
        result.why_missing = progress = "out of memory"
    except ProcessFailed as error:
        result.why_missing, result.has_crashed = "failed; its error is above", True
        progress = str(error)
    else:
        result.runs.append(run)
        result.seconds_to_first_step = min(result.seconds_to_first_step, run.step_ends[0] - started)
        progress = f"{Result(contender, [run]).tokens_per_second(workload.warmup_steps):,.0f} tokens/s"
    print(f"{contender.name}: {progress}", file=sys.stderr, flush=True)


def _print_table(workload: Workload, results: list[Result], matmul_tokens_per_second: float) -> None:
    trl_speeds = [
        result.tokens_per_second(workload.warmup_steps)
        for result in results
        if isinstance(result.contender.trainer, Trl) and not result.why_missing
    ]
    print(f"\n### {workload.title}\n")
    print(f"| | {' | '.join(_COLUMNS)} |")
    print("|---|" + "--:|" * len(_COLUMNS))
    for result in results:
        if result.why_missing:
            cells = [result.why_missing] + ["-"] * (len(_COLUMNS) - 1)
        else:
            speed = result.tokens_per_second(workload.warmup_steps)
            cells = [
                f"{speed:,.0f}",
                f"{speed / max(trl_speeds):.2f}x" if trl_speeds else "-",
                f"{max(run.peak_bytes for run in result.runs) / 2**30:.2f}",
                f"{result.seconds_to_first_step:.0f}",
                f"{speed / matmul_tokens_per_second:.0%}",
                f"{result.runs[0].first_loss:.5f}",
            ]
        print(f"| {result.contender.name} | {' | '.join(cells)} |", flush=True)


def _differences_in_work(results: list[Result], loss_tolerance: float) -> list[str]:
    """Holds each contender that finished against the first that did."""
    finished = [(result.contender.name, result.runs[0]) for result in results if result.runs]
    problems = []
    for name, run in finished[1:]:
        reference_name, reference = finished[0]
        opening = f"{name} did not do the same work as {reference_name}"
        if run.step_tokens != reference.step_tokens[: len(run.step_tokens)]:
            problems.append(f"{opening}: tokens {run.step_tokens} against {reference.step_tokens}")
        if not math.isclose(run.first_loss, reference.first_loss, rel_tol=loss_tolerance):
            problems.append(f"{opening}: first loss {run.first_loss:.5f} against {reference.first_loss:.5f}")
    return problems
