"""Runs the real command line, or any function, on real ranks.

The ranks are forked from a server that has already imported torch and transformers, which saves ten seconds a run.
They get the environment that torchrun would give them. Ranks that may see a GPU start afresh, as CUDA needs.
"""

import importlib
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import yaml

multiprocessing.set_forkserver_preload(["tests.support.preload"])
_TIMEOUT = 300


@dataclass
class Result:
    statuses: list[int]
    stdout: str
    stderr: str

    @property
    def status(self):
        return next((status for status in self.statuses if status), 0)

    def ok(self):
        assert self.status == 0, f"exit {self.statuses}\n{self.stdout}\n{self.stderr}"
        return self

    def refused(self, *fragments):
        """The user can fix it: exit 2, no traceback, and a message with these fragments."""
        assert self.status == 2, f"exit {self.statuses}\n{self.stdout}\n{self.stderr}"
        assert "Traceback" not in self.stderr, self.stderr
        assert self.stderr.count("error:") == 1, self.stderr
        for fragment in fragments:
            assert fragment in self.stderr, self.stderr
        return self


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Job:
    """`function(*args)` on `ranks` processes. The function must be defined at the top of a module."""

    def __init__(self, function, *args, ranks=1):
        self._logs = tempfile.TemporaryDirectory()
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        context = multiprocessing.get_context("forkserver" if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else "spawn")
        self.processes = []
        for rank in range(ranks):
            environment = {**os.environ, **({**job, "RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {})}
            process = context.Process(target=_rank, args=(function, args, environment, os.getcwd(), self._logs.name))
            process.start()
            self.processes.append(process)

    def wait(self):
        deadline = time.monotonic() + _TIMEOUT
        try:
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
            output = [Path(self._logs.name, name).read_text() for name in ("stdout", "stderr")]
            assert not any(process.is_alive() for process in self.processes), f"the job hangs\n{output}"
            return Result([process.exitcode for process in self.processes], *output)
        finally:
            self.kill()
            self._logs.cleanup()

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def _rank(function, args, environment, folder, logs):
    os.environ.clear()
    os.environ.update(environment)
    if "HF_ENDPOINT" in environment:  # the Hub's client has read the fork server's, and would go to the real Hub
        constants = importlib.reload(importlib.import_module("huggingface_hub.constants"))
        constants.HF_HUB_DISABLE_XET = True
    if "LLMFT_TEST_DRAWS" not in environment:  # a plot takes a fifth of a tiny run's time
        plots = importlib.import_module("llmft.training.hooks.loss_plot")
        plots.draw = plots.draw_together = lambda lines, title: f"a plot of {title}: {lines}".encode()
    importlib.import_module("llmft.io.progress").SECONDS_OF_SILENCE = _TIMEOUT  # a busy machine must not change stderr
    importlib.import_module("llmft.rollouts.concurrency").RETRY_SECONDS = (0.01,) * 4
    os.chdir(folder)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(logs, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    function(*args)


def command_line(*arguments):
    from llmft.cli.main import main

    sys.argv = ["llmft", *map(str, arguments)]
    main()


def on_ranks(function, *args, ranks=1):
    return Job(function, *args, ranks=ranks).wait()


def llmft(*arguments, ranks=1):
    return on_ranks(command_line, *arguments, ranks=ranks)


def fresh_llmft(*arguments, **options):
    """The same in a new interpreter: for the launcher, and for settings that libraries read as they are imported."""
    command = [sys.executable, "-m", "llmft", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT, **options)
    return Result([done.returncode], done.stdout, done.stderr)


def table_rows(stdout):
    """Each row of the table of `llmft eval`: its name, and the value of each model, without intervals or difference."""
    rows = re.findall(r"^([a-z ]+?)((?: +[\d.]+%?)+)(?: +[-+]\S+)? *$", re.sub(r"\[.*?\]", "", stdout), re.MULTILINE)
    return [(name, [float(value.rstrip("%")) for value in values.split()]) for name, values in rows]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def write_yaml(path, keys):
    Path(path).write_text(yaml.safe_dump(json.loads(json.dumps(keys, default=str))))
    return Path(path)


def read_metrics(folder, key="loss"):
    """The lines of a run's `metrics.jsonl` that have `key`."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def curve(folder):
    """The loss and the gradient norm of each step, in one flat list, which `pytest.approx` can compare."""
    return [value for line in read_metrics(folder) for value in (line["loss"], line["grad_norm"])]


def first_microbatches(task):
    return task.engine.batch({task.engine.adapter: task.feed.step(0).examples})


def read_samples(folder):
    """The lines of a run's `samples.jsonl`, by step."""
    lines = map(json.loads, Path(folder, "samples.jsonl").read_text().splitlines())
    return [list(own) for _, own in groupby(lines, key=lambda line: line["step"])]


@contextmanager
def build_tasks(recipe, topology):
    from llmft.builder.job import build_job

    with build_job(recipe, topology) as job:
        yield job.tasks


@contextmanager
def build_task(recipe, topology):
    """The one task of a solo run."""
    with build_tasks(recipe, topology) as tasks:
        yield tasks[0]
