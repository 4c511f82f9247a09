"""Runs one rank. When any rank fails, all end promptly with that failure, and each node reports it once."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from llmft.config.recipe import Recipe
from llmft.distributed import signals
from llmft.distributed.device import is_out_of_memory
from llmft.distributed.topology import Topology
from llmft.errors import Failure, Interrupted, LayoutError, LlmftError
from llmft.io import console
from llmft.launch import output, startup
from llmft.launch.commands import Work
from llmft.launch.watchdog import Watchdog, key, post_failure, silence_of

LAUNCHER_REPORTS = "LLMFT_LAUNCHER_REPORTS"
_GRACE_SECONDS = 3.0
# These parts of error messages show why a collective failed.
_TIMED_OUT = ("Timed out waiting", "Application timeout caused pair closure")
_LOST_CONTACT = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


def run_rank(function: Callable[[Any, Topology], Any], work: Work) -> Any:
    startup.end()
    with output.detached(), signals.handled_by(_stop_before_training):
        topology = Topology.join(work.layout)
        if topology.world_size == 1:
            with advice_on_memory(work, topology):
                return function(work, topology)
        job = _Job(topology, work.layout.dist_timeout)
        try:
            with advice_on_memory(work, topology):
                result = function(work, topology)
            job.finish(result)
        except LlmftError as error:
            job.fail(error, together=error.is_orderly)
        except Exception as error:
            job.fail(error)
        return result


def _stop_before_training(number: int) -> None:
    raise Interrupted(f"{signal.Signals(number).name} stopped the run while it was not training.", number, False)


@contextmanager
def advice_on_memory(work: Work, topology: Topology) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        if not isinstance(work, Recipe):
            raise LayoutError(
                "the model does not fit on the devices. Split it over more GPUs with --nproc, or run on the CPU with "
                "CUDA_VISIBLE_DEVICES=''."
            ) from None
        from llmft.plan.advice import out_of_memory_advice

        raise LayoutError(f"rank {topology.rank} ran out of memory. {out_of_memory_advice(work, topology)}") from None


class _Job:
    """Gives all ranks the same outcome, by posting the result or the first failure in the job's store."""

    def __init__(self, topology: Topology, timeout: float) -> None:
        self._topology = topology
        self._timeout = timeout
        address = os.environ["MASTER_ADDR"]
        port = int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=30))
        self._store.set_timeout(timedelta(days=1))  # The watchdog decides when the store has been silent too long.
        self._ending = threading.Lock()
        self._watchdog = Watchdog(self._store, topology.rank, topology.world_size, timeout, self._exit)

    def finish(self, result: Any) -> None:
        if self._topology.is_first:
            self._store.set(key("result"), json.dumps(result))
        self._end_together()
        dist.destroy_process_group()

    def fail(self, error: BaseException, together: bool = False) -> NoReturn:
        """Posts the error for the other ranks, and exits. `together` means that every rank is stopping here."""
        for number in signals.STOP_SIGNALS:  # The launcher signals the other ranks as soon as one has exited.
            with suppress(ValueError):
                signal.signal(number, signal.SIG_IGN)
        if together:
            with suppress(RuntimeError):
                self._end_together()
        if _has_hint(error, _TIMED_OUT + _LOST_CONTACT) or isinstance(error, dist.DistNetworkError):
            self._exit(self._cause_on_another_rank(error))
        self._exit(Failure.of(error, self._topology.rank))

    def _cause_on_another_rank(self, error: BaseException) -> Failure:
        """Finds out why a collective failed here. If it timed out, the cause is the ranks that never reached it."""
        all_ranks = range(self._topology.world_size)
        with suppress(RuntimeError):
            self._store.set(key(f"waited/{self._topology.rank}"), "")
            if _has_hint(error, _TIMED_OUT):
                time.sleep(_GRACE_SECONDS)
                if silent := [rank for rank in all_ranks if not self._store.check([key(f"waited/{rank}")])]:
                    return silence_of(silent, self._timeout)
        time.sleep(_GRACE_SECONDS + 1)  # Another rank may yet post the cause.
        cause = str(error).partition("\n")[0]
        return Failure("TrainingError", f"rank {self._topology.rank} lost contact with another ({cause:.200})", 1)

    def _end_together(self) -> None:
        self._topology.channel.barrier()
        self._watchdog.stop()
        self._topology.channel.barrier()  # The store may live in rank 0, which must stay until no rank polls it.

    def _exit(self, failure: Failure) -> NoReturn:
        """Ends the process without unwinding, because other threads may be inside collectives that will never end."""
        self._ending.acquire()
        failure = _within_grace(lambda: post_failure(self._store, failure)) or failure
        # Unless the launcher reports the failure, the first rank of each node that is not hanging does.
        earlier_on_node = range(self._topology.rank - self._topology.local_rank, self._topology.rank)
        if LAUNCHER_REPORTS not in os.environ and all(rank in failure.silent_ranks for rank in earlier_on_node):
            console.report(failure.as_error())
        output.wait_until_written(_GRACE_SECONDS)
        _within_grace(lambda: self._wait_for_all_to_know(self._topology.world_size - len(failure.silent_ranks)))
        os._exit(failure.status)

    def _wait_for_all_to_know(self, ranks: int) -> None:
        self._store.add(key("informed"), 1)
        while self._store.add(key("informed"), 0) < ranks:
            time.sleep(0.05)
        if self._topology.is_first:  # The store may live in this process, and the other ranks are still polling it.
            time.sleep(0.15)


def _within_grace(ask_store: Callable[[], Any]) -> Any:
    """Returns the result of `ask_store`, or None if the store has gone or does not answer within the grace period."""
    answers = []

    def ask() -> None:
        with suppress(RuntimeError):
            answers.append(ask_store())

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_GRACE_SECONDS)
    return answers[0] if answers else None


def _has_hint(error: BaseException, hints: tuple[str, ...]) -> bool:
    """Searches the error's cause too, because torch's pipeline schedule wraps gloo's error in one of its own."""
    return isinstance(error, RuntimeError) and any(hint in f"{error} {error.__cause__}" for hint in hints)
