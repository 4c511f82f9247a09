#!/usr/bin/env python
"""Breaks one run again and again, restarts it on another layout each time, and compares it with an unbroken run.

Most starts fork their ranks from a process that has already imported torch, and join them as torchrun would. Every
eleventh goes through llmft's own launcher. It needs Linux, to fill a running process's disk by limiting its file size.
"""

import argparse
import os
import random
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
from llmft.checkpoint.opening import open_checkpoint
from tests.support.models import save_tiny_model
from tests.support.reference import saved_weights, text_rows
from tests.support.running import Job, command_line, llmft, read_metrics, write_jsonl, write_yaml

WEIGHT_TOLERANCE = 1e-4
PIPELINE = "pp_config.pipeline_parallel_degree=2"
LAYOUTS = [("DDP", 2, []), ("FSDP", 2, ["fsdp_config={}"]), ("pipeline", 2, [PIPELINE])]
LAYOUTS += [("FSDP", 3, ["fsdp_config={}"]), ("one process", 1, [])]
RUN, PIPE = Path("broken"), "output"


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


def unfinished_saves():
    return {path for path in RUN.glob("ep*") if not (path / "manifest.json").exists()}


def steps_logged():
    return (RUN / "metrics.jsonl").read_bytes().count(b"\n")


def kill(run, victims, rng):
    if rng.random() < 0.5:
        earlier = unfinished_saves()
        run.wait_until(lambda: unfinished_saves() - earlier)
    send(victims, signal.SIGKILL)


def close_the_pipe(run, victims, rng):
    run.close_pipe()
    goal = steps_logged() + 2
    run.wait_until(lambda: steps_logged() >= goal)
    send(victims, signal.SIGINT)


def fill_the_disk(run, victims, rng):
    # One process alone must be one that writes: never the launcher, nor a replica of the first rank.
    processes = run.processes()[-len(victims) :] if run.splits_weights else run.processes()
    for process in processes:
        process.rlimit(resource.RLIMIT_FSIZE, (rng.randrange(4096), resource.RLIM_INFINITY))


# Each fault's action, and the exit status that it must lead to. With 128 and above, the last step must be saved.
FAULTS = {
    "SIGKILL": (kill, None),
    "SIGTERM": (lambda run, victims, rng: send(victims, signal.SIGTERM), 143),
    "SIGHUP": (lambda run, victims, rng: send(victims, signal.SIGHUP), 129),
    "closed pipe": (close_the_pipe, 130),
    "full disk": (fill_the_disk, 2),
}


def break_once(fault, run, rng):
    act, status = FAULTS[fault]
    steps = rng.randint(3, 5)  # by the third, a checkpoint of this start is whole
    run.wait_until(lambda: run.output.count("\nstep ") >= steps)
    processes = run.processes()
    time.sleep(rng.uniform(0, 0.03))
    # To the launcher and to a rank at once, Ctrl-C would count twice.
    act(run, processes if fault != "closed pipe" and rng.random() < 0.5 else [rng.choice(processes)], rng)
    statuses = run.statuses(processes)
    if "Traceback" in run.output or (status and statuses != {status}):
        sys.exit(f"after {fault}, the run exited with {statuses}:\n{run.output}")
    if status and status > 128 and open_checkpoint(RUN).progress.step != steps_logged():
        sys.exit(f"after {fault}, the last step was not saved:\n{run.output}")


def write_files(faults):
    save_tiny_model("model")
    write_jsonl("train.jsonl", text_rows(47))
    os.mkfifo(PIPE)
    lora = {"args": {"r": 8, "target_modules": "all-linear"}}
    recipe = {
        "model": {"pretrained_model_name_or_path": "./model", "lora": lora},
        "train_loader": {"dataset": {"path": "train.jsonl"}},
        "optimizer": {"lr": 1e-3, "eps": 1e-3},
        "scheduler": {"name": "cosine_with_warmup", "t_warmup": "5ba", "t_max": f"{10 * faults + 20}ba"},
        "global_train_batch_size": 5,
        "max_duration": "1000000ba",
        "precision": "fp32",
        "save_interval": "1ba",
        "save_num_checkpoints_to_keep": 1,
        "autoresume": True,
    }
    write_yaml("recipe.yaml", recipe)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    rng, faults, layouts, torn = random.Random(options.seed), Counter(), Counter(), 0
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["LLMFT_CACHE"] = folder
        write_files(options.faults)
        for index in range(options.faults):
            fault, (layout, ranks, overrides) = list(FAULTS)[index % len(FAULTS)], rng.choice(LAYOUTS)
            break_once(fault, Run(ranks, overrides, uses_launcher=index % 11 == 10), rng)
            faults[fault] += 1
            layouts[layout] += 1
            torn += bool(unfinished_saves())
        steps = steps_logged() + 3
        llmft("train", "recipe.yaml", f"save_folder={RUN}", f"max_duration={steps}ba").ok()
        in_one_go = ["save_folder=unbroken", f"max_duration={steps}ba", "save_interval=0"]
        llmft("train", "recipe.yaml", *in_one_go).ok()
        found, expected = (read_metrics(run) for run in (RUN, "unbroken"))
        weights, wanted = (saved_weights(run) for run in (RUN, "unbroken"))

    is_same_data = [[line[key] for key in ("step", "tokens", "lr")] for line in found] == [
        [line[key] for key in ("step", "tokens", "lr")] for line in expected
    ]
    gap = max((weights[name] - wanted[name]).abs().max().item() for name in wanted)
    loss_gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(found, expected, strict=False))
    print(f"{options.faults} faults over {steps} steps; {torn} left a checkpoint half written or half removed")
    print(f"faults: {dict(faults)}\nlayouts: {dict(layouts)}")
    print(f"each step logged once, with the unbroken run's tokens and learning rate: {'yes' if is_same_data else 'NO'}")
    print(f"largest difference from the unbroken run: loss {loss_gap:.1e}, final weights {gap:.1e}")
    return 0 if is_same_data and gap < WEIGHT_TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
