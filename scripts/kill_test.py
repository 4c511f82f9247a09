#!/usr/bin/env python
"""Breaks training again and again, restarts it on another layout each time, and compares it with an unbroken run.

The faults are shared out among a run of its own, a job of two adapters, a sweep and a GRPO run.

Most starts fork their ranks from a process that has already imported torch, and join them as torchrun would. Every
eleventh goes through llmft's own launcher. It needs Linux, to fill a running process's disk by limiting its file size.
"""

import argparse
import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from llmft.checkpoint.reader import open_checkpoint
from tests.support.models import save_tiny_model
from tests.support.reference import saved_weights, text_rows
from tests.support.running import Job, command_line, llmft, read_metrics, read_samples, write_jsonl, write_yaml

WEIGHT_TOLERANCE = 1e-4
PIPELINE = "pp_config.pipeline_parallel_degree=2"
LAYOUTS = [("DDP", 2, []), ("FSDP", 2, ["fsdp_config={}"]), ("pipeline", 2, [PIPELINE])]
LAYOUTS += [("FSDP", 3, ["fsdp_config={}"]), ("one process", 1, [])]
RUN, PIPE, ARMED = Path("broken"), "output", Path("armed")
CODE = "tests.support.faulty_code"
POINTS = ["sums", "weight", "after_step", "state_dict", "sums_in_evaluation", "after_evaluation"]
GRPO = {"name": "grpo", "rewards": f"{CODE}:reward_that_fails_when_told", "samples_per_prompt": 2, "max_new_tokens": 3}
KINDS = ["run", "job", "sweep", "GRPO"]


def train_into_the_pipe(*arguments):
    pipe = os.open(PIPE, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(pipe, descriptor)
    # If this script's own output goes to a file, the inherited streams believe that they can seek.
    sys.stdout, sys.stderr = (open(descriptor, "w", closefd=False) for descriptor in (1, 2))  # noqa: SIM115
    command_line(*arguments)


class Run:
    """One start of the run, with its output in a pipe that this process reads."""

    def __init__(self, ranks, overrides, uses_launcher):
        self.output, self._reader = "", os.open(PIPE, os.O_RDONLY | os.O_NONBLOCK)
        arguments = ["train", "recipe.yaml", f"save_folder={RUN}", *overrides, "--nproc", str(ranks)]
        self.splits_weights = bool(overrides)
        self._launcher = self._job = None
        if uses_launcher:
            with open(PIPE, "w") as pipe:
                self._launcher = subprocess.Popen([sys.executable, "-m", "llmft", *arguments], stdout=pipe, stderr=pipe)
        else:
            self._job = Job(train_into_the_pipe, *arguments, ranks=ranks)
        self._roots = [psutil.Process(p.pid) for p in (self._job.processes if self._job else [self._launcher])]

    def wait_until(self, condition):
        while not condition():
            self.read()
            if not any(map(is_alive, self._roots)):
                sys.exit(f"the run ended by itself:\n{self.output}")
            time.sleep(0.001)

    def read(self):
        with suppress(BlockingIOError):
            while self._reader and (data := os.read(self._reader, 1 << 16)):
                self.output += data.decode()

    def close_pipe(self):
        if self._reader:
            os.close(self._reader)
            self._reader = None

    def processes(self):
        return [*self._roots, *(child for root in self._roots for child in root.children(recursive=True))]

    def statuses(self, processes):
        deadline = time.monotonic() + 120
        while any(map(is_alive, processes)):
            if time.monotonic() > deadline:
                send(processes, signal.SIGKILL)
                sys.exit(f"the run hangs:\n{self.output}")
            self.read()
            time.sleep(0.01)
        self.read()
        self.close_pipe()
        return set(self._job.wait().statuses if self._job else [self._launcher.wait()])


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def run_folders(root=RUN):
    """It does not look inside checkpoints, which the run may be removing."""
    return sorted(folder for folder in (Path(root), *Path(root).glob("*")) if (folder / "metrics.jsonl").exists())


def unfinished_saves():
    return {path for folder in run_folders() for path in folder.glob("ep*") if not (path / "manifest.json").exists()}


def steps_logged(folder):
    return (folder / "metrics.jsonl").read_bytes().count(b'"target_tokens"')


def all_steps_logged():
    return sum(map(steps_logged, run_folders()))


def stepping(run):
    """For each step that it has printed, the adapter's name, or nothing."""
    return re.findall(r"(?m)^(?:(\S+)  )?step \d+/", run.output)


def kill(run, victims, rng):
    if rng.random() < 0.5:
        earlier = unfinished_saves()
        run.wait_until(lambda: unfinished_saves() - earlier)
    send(victims, signal.SIGKILL)


def close_the_pipe(run, victims, rng):
    run.close_pipe()
    goal = all_steps_logged() + 2
    run.wait_until(lambda: all_steps_logged() >= goal)
    send(victims, signal.SIGINT)


def fill_the_disk(run, victims, rng):
    # One process alone must be one that writes: never the launcher, nor a replica of the first rank.
    processes = run.processes()[-len(victims) :] if run.splits_weights else run.processes()
    for process in processes:
        process.rlimit(resource.RLIMIT_FSIZE, (rng.randrange(4096), resource.RLIM_INFINITY))


def fail_in_the_users_code(run, victims, rng):
    adapter = stepping(run)[-1]
    ARMED.write_text(f"{rng.choice(POINTS)} in {RUN / adapter}")
    if adapter:  # any others go on, and a sweep may even stop this one before it gets to that point
        goal = len(stepping(run)) + 40
        run.wait_until(lambda: "Any other adapters go on" in run.output or len(stepping(run)) > goal)
        send(victims[:1], signal.SIGTERM)


# Each fault's action, the exit statuses that it may lead to in a run and in a job, and whether it saves the last step.
FAULTS = {
    "SIGKILL": (kill, None, None, False),
    "SIGTERM": (lambda run, victims, rng: send(victims, signal.SIGTERM), {143}, {143}, True),
    "SIGHUP": (lambda run, victims, rng: send(victims, signal.SIGHUP), {129}, {129}, True),
    "closed pipe": (close_the_pipe, {130}, {130}, True),
    "full disk": (fill_the_disk, {2}, {1, 2}, False),
    "the user's code": (fail_in_the_users_code, {1}, {1, 143}, True),
}


def break_once(fault, run, rng):
    act, in_a_run, in_a_job, saves = FAULTS[fault]
    steps = rng.randint(3, 5)  # by the third, a checkpoint of this start is whole
    run.wait_until(lambda: steps in Counter(stepping(run)).values() or len(stepping(run)) > 4 * steps)
    processes, allowed = run.processes(), in_a_job if stepping(run)[0] else in_a_run
    time.sleep(rng.uniform(0, 0.03))
    # To the launcher and to a rank at once, Ctrl-C would count twice.
    act(run, processes if fault != "closed pipe" and rng.random() < 0.5 else [rng.choice(processes)], rng)
    statuses = run.statuses(processes)
    ARMED.unlink(missing_ok=True)
    # A job whose last adapter has failed ends by itself, and may get the signal while it does.
    was_ending = fault == "the user's code" and "Any other adapters go on" in run.output
    if "Traceback" in run.output or (allowed and not was_ending and not (len(statuses) == 1 and statuses <= allowed)):
        sys.exit(f"after {fault}, the run exited with {statuses}:\n{run.output}")
    for folder in run_folders() if saves else ():
        if open_checkpoint(folder).progress.step != steps_logged(folder):
            sys.exit(f"after {fault}, the last step of {folder} was not saved:\n{run.output}")


def write_files(kind, faults):
    save_tiny_model("model")
    write_jsonl("train.jsonl", text_rows(47))
    write_jsonl("held.jsonl", text_rows(4, seed=1))
    os.mkfifo(PIPE)
    lora = {"args": {"r": 8, "target_modules": "all-linear"}}
    recipe = {
        "model": {"pretrained_model_name_or_path": "./model", "lora": lora},
        "objective": GRPO if kind == "GRPO" else {"name": f"{CODE}:FaultyWhenTold"},
        "train_loader": {"dataset": {"path": "train.jsonl"}},
        "eval_loader": {"dataset": {"path": "held.jsonl"}},
        "eval_interval": "4ba",
        "optimizer": {"lr": 1e-3, "eps": 1e-3},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "5ba", "t_max": f"{10 * faults + 20}ba"},
        "global_train_batch_size": 5,
        "max_duration": "1000000ba",
        "precision": "fp32",
        "save_interval": "1ba",
        "save_num_checkpoints_to_keep": 1,
        "autoresume": True,
    }
    if kind == "job":
        recipe["adapters"] = {"a": {}, "b": {"seed": 1, "model.lora.args.r": 4, "global_train_batch_size": 3}}
    elif kind == "sweep":
        halvings = [f"{2 * faults}ba", f"{4 * faults}ba"]
        recipe["sweep"] = {"grid": {"optimizer.lr": [1e-5, 3e-5, 1e-4, 1e-3]}, "halve_at": halvings}
    write_yaml("recipe.yaml", recipe)


def differences_from_an_unbroken_run(kind):
    """Finishes the broken one. Returns its steps, whether the two logged the same, and the largest differences."""
    steps = max(map(steps_logged, run_folders())) + 3
    llmft("train", "recipe.yaml", f"save_folder={RUN}", f"max_duration={steps}ba").ok()
    llmft("train", "recipe.yaml", "save_folder=unbroken", f"max_duration={steps}ba", "save_interval=0").ok()
    is_same, loss_gap, weight_gap = True, 0.0, 0.0
    for broken, unbroken in zip(run_folders(), run_folders("unbroken"), strict=True):
        # While a better adapter is down, a sweep keeps one more in its place. None may stop sooner than it would have.
        last = steps_logged(unbroken)
        is_same &= steps_logged(broken) == last or (kind == "sweep" and steps_logged(broken) > last)
        for loss, exact in (("loss", ("step", "tokens", "lr")), ("eval_loss", ("step", "eval_examples"))):
            found, expected = (
                [line for line in read_metrics(run, loss) if line["step"] <= last] for run in (broken, unbroken)
            )
            is_same &= [[line[key] for key in exact] for line in found] == [
                [line[key] for key in exact] for line in expected
            ]
            loss_gap = max([loss_gap, *(abs(a[loss] - b[loss]) for a, b in zip(found, expected, strict=False))])
        if steps_logged(broken) == last:
            weights, wanted = saved_weights(broken), saved_weights(unbroken)
            weight_gap = max(weight_gap, *((weights[name] - wanted[name]).abs().max().item() for name in wanted))
        if kind == "GRPO":
            is_same &= read_samples(broken) == read_samples(unbroken)
    if kind == "sweep":
        is_same &= len({json.loads(Path(run, "summary.json").read_text())[0]["name"] for run in (RUN, "unbroken")}) == 1
    return all_steps_logged(), is_same, loss_gap, weight_gap


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=24)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    rng, faults, layouts, has_passed = random.Random(options.seed), Counter(), Counter(), True
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    )

    for place, kind in enumerate(options.kinds):
        count, torn = len(range(place, options.faults, len(options.kinds))), 0
        possible = [layout for layout in LAYOUTS if kind != "GRPO" or PIPELINE not in layout[2]]
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ["LLMFT_CACHE"] = folder
            write_files(kind, count)
            for index in range(faults.total(), faults.total() + count):
                fault, (layout, ranks, overrides) = list(FAULTS)[index % len(FAULTS)], rng.choice(possible)
                break_once(fault, Run(ranks, overrides, uses_launcher=index % 11 == 10), rng)
                faults[fault] += 1
                layouts[layout] += 1
                torn += bool(unfinished_saves())
            steps, is_same, loss_gap, weight_gap = differences_from_an_unbroken_run(kind)
        has_passed &= is_same and weight_gap < WEIGHT_TOLERANCE
        print(f"{kind}: {count} faults over {steps} steps; {torn} left a checkpoint half written or half removed")
        print(f"  each step and evaluation logged once, as in the unbroken run: {'yes' if is_same else 'NO'}")
        print(f"  largest difference from it: loss {loss_gap:.1e}, final weights {weight_gap:.1e}", flush=True)
    print(f"faults: {dict(faults)}\nlayouts: {dict(layouts)}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    # Under nohup, or in the background of a script, the runs would inherit that these signals are ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.exit(main())
