"""Runs one rank. When any rank fails, all end promptly with that failure, and each node reports it once."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from llmft import console
from llmft.config.recipe import Recipe
from llmft.device import is_out_of_memory
from llmft.errors import Failure, Interrupted, LayoutError
from llmft.launch.outcome import key, post_failure, posted_failure
from llmft.topology import Topology
from llmft.training import signals

LAUNCHER_REPORTS = "LLMFT_LAUNCHER_REPORTS"
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 3.0


def run_rank(function: Callable[[Recipe, Topology], Any], recipe: Recipe) -> Any:
    with signals.handled_by(_stop_before_training):
        topology = Topology.join(recipe)
        if topology.world_size == 1:
            with _advice_on_memory(recipe, topology):
                return function(recipe, topology)
        job = _Job(topology)
        try:
            with _advice_on_memory(recipe, topology):
                result = function(recipe, topology)
            job.finish(result)
        except Interrupted as stop:
            job.fail(stop, together=stop.is_saved)
        except Exception as error:
            job.fail(error)
        return result


def _stop_before_training(number: int) -> None:
    raise Interrupted(f"{signal.Signals(number).name} stopped the run while it was not training.", number, False)


@contextmanager
def _advice_on_memory(recipe: Recipe, topology: Topology) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        from llmft.plan.advice import out_of_memory_advice

        raise LayoutError(f"rank {topology.rank} ran out of memory. {out_of_memory_advice(recipe, topology)}") from None


class _Job:
    """Watches the job's store, since a rank that waits in a collective would not otherwise hear of a failure."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=30))
        self._ending = threading.Lock()
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="llmft-failures", daemon=True)
        self._watcher.start()

    def finish(self, result: Any) -> None:
        if self._topology.is_first:
            self._store.set(key("result"), json.dumps(result))
        self._end_together()
        dist.destroy_process_group()

    def fail(self, error: BaseException, together: bool = False) -> NoReturn:
        """Posts the error for the other ranks, and exits. `together` means that every rank is stopping here."""
        for number in signals.STOP_SIGNALS:  # the launcher ends the other ranks once one has exited
            with suppress(ValueError):
                signal.signal(number, signal.SIG_IGN)
        if together:
            with suppress(RuntimeError):
                self._end_together()
        failure = Failure.of(error, self._topology.rank)
        if _is_lost_contact(error):
            time.sleep(_GRACE_SECONDS)  # the cause is on another rank, which may yet post it
            cause = str(error).partition("\n")[0]
            failure = Failure(
                "TrainingError", f"rank {self._topology.rank} lost contact with another ({cause:.200})", 1
            )
        with suppress(RuntimeError):
            failure = post_failure(self._store, failure)
        self._exit(failure)

    def _end_together(self) -> None:
        self._topology.channel.barrier()
        self._is_over.set()
        self._watcher.join()
        self._topology.channel.barrier()  # the store may live in rank 0, so no one may still be polling it

    def _watch(self) -> None:
        with suppress(RuntimeError):  # the store has gone, and the next collective will say so
            while not self._is_over.wait(_POLL_SECONDS):
                if failure := posted_failure(self._store):
                    self._exit(failure)

    def _exit(self, failure: Failure) -> NoReturn:
        """Leaves without unwinding: other threads may be inside collectives that will never end."""
        self._ending.acquire()
        if self._topology.local_rank == 0 and LAUNCHER_REPORTS not in os.environ:
            console.report(failure.as_error())
        sys.stdout.flush()
        with suppress(RuntimeError):
            self._store.add(key("informed"), 1)
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._store.add(key("informed"), 0) < self._topology.world_size and time.monotonic() < deadline:
                time.sleep(0.05)
            if self._topology.is_first:  # the store may live in this process, and the others are still polling it
                time.sleep(0.15)
        os._exit(failure.status)


def _is_lost_contact(error: BaseException) -> bool:
    hints = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
    if not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistNetworkError) or any(hint in str(error) for hint in hints)
