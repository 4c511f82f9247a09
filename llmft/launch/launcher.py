"""Starts one node's ranks through torch's elastic launcher, passes signals on to them, and raises their failure."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, RunProcsResult, start_processes

from llmft.distributed import signals
from llmft.errors import Interrupted, TrainingError
from llmft.io.user_code import pack_objects
from llmft.launch.commands import Work
from llmft.launch.rank import LAUNCHER_REPORTS
from llmft.launch.watchdog import RESUME, key, posted_failure

_LOOPBACK = "127.0.0.1"


def launch(function: str, work: Work, nproc: int) -> Any:
    """Runs `function` on `nproc` new processes, and returns rank 0's result."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    received_signals: list[int] = []
    pids: list[int] = []

    def forward_signal(number: int) -> None:
        received_signals.append(number)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    with tempfile.TemporaryDirectory(prefix="llmft-") as folder, signals.handled_by(forward_signal):
        work_type = f"{type(work).__module__}:{type(work).__name__}"
        job = json.dumps({"function": function, "type": work_type, "work": work.to_message(), "code": pack_objects()})
        pipes = [_send_through_pipe(job, Path(folder, str(rank))) for rank in range(nproc)]
        # torch's own signal handlers would give the ranks no time to save, and would undo nohup.
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ""
        ranks = start_processes(
            name="llmft",
            entrypoint=sys.executable,
            args={rank: ("-u", "-m", "llmft.launch.worker", pipes[rank], str(os.getpid())) for rank in range(nproc)},
            envs={rank: _environment(rank, nproc, port) for rank in range(nproc)},
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        try:
            pids += ranks.pids().values()
            for number in list(received_signals):  # These arrived while the ranks were starting.
                forward_signal(number)
            result = _wait(ranks, store)
        finally:
            ranks.close(signal.SIGKILL)

    posted = posted_failure(store)
    if result is None:
        assert posted
        raise posted.as_error()
    if not result.is_failed():
        return json.loads(store.get(key("result")))
    rank, failure = next(iter(result.failures.items()))  # The launcher itself may have killed the later ones.
    if not posted and (received_signals or failure.exitcode == 128 + signal.SIGINT):
        number = received_signals[0] if received_signals else signal.SIGINT
        raise Interrupted(f"{signal.Signals(number).name} stopped the run at once; earlier checkpoints stand.", number)
    if posted and (failure.exitcode >= 0 or posted.status != 1):
        raise posted.as_error()
    raise TrainingError(f"rank {rank} {_describe_exit(failure.exitcode)}. {RESUME}")


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with {exit_code}"
    ending = f"was ended by {signal.Signals(-exit_code).name}"
    if exit_code == -signal.SIGKILL:
        ending += ", which usually means that the machine ran out of memory (see `llmft plan`)"
    if exit_code == -signal.SIGABRT:
        ending += ", which is also how NCCL ends a rank that has waited for another for longer than dist_timeout"
    return ending


def _send_through_pipe(job: str, pipe: Path) -> str:
    """Hands the job to a rank through a named pipe. The resolved recipe may hold secrets, so it stays off the disk."""
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=(job,), daemon=True).start()
    return str(pipe)


def _wait(ranks: PContext, store: TCPStore) -> RunProcsResult | None:
    """Returns how the ranks ended, or None as soon as a rank is known to hang, since that rank would never end."""
    while not ((posted := posted_failure(store)) and posted.silent_ranks):
        if result := ranks.wait(timeout=0):
            return result
        time.sleep(0.1)
    return None


def _environment(rank: int, nproc: int, port: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": max(cores // nproc, 1),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": nproc, "LOCAL_WORLD_SIZE": nproc}
    job |= {"MASTER_PORT": port, LAUNCHER_REPORTS: 1}
    store = {"MASTER_ADDR": _LOOPBACK, "TORCHELASTIC_USE_AGENT_STORE": True}
    return {name: str(value) for name, value in {**defaults, **os.environ, **job, **store}.items()}
