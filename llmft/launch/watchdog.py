"""Tells a rank when its job has failed or hangs, which it would not notice while it waits in a collective.

The ranks and the launcher communicate through the job's key-value store. A rank that fails posts its failure there, and
every rank increments a heartbeat. One thread talks to the store and another keeps the time, since the store may itself
live in the process that has frozen.
"""

import json
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict

from torch.distributed import Store

from llmft.errors import Failure
from llmft.io import stalls

RESUME = "autoresume=true continues from the last checkpoint."
_TICK_SECONDS = 0.25
_SHORTEST_PATIENCE = 5.0  # A healthy process can hold the GIL for seconds.


def key(name: str) -> str:
    """Returns a key in the store. torchrun keeps its store when it restarts the ranks, so each attempt has its own."""
    return f"llmft/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def posted_failure(store: Store) -> Failure | None:
    return Failure(**json.loads(store.get(key("failure")))) if store.check([key("failure")]) else None


def post_failure(store: Store, failure: Failure) -> Failure:
    """Posts a failure, and returns the first one posted. That is the job's, since later ones are its consequences."""
    return Failure(**json.loads(store.compare_set(key("failure"), "", json.dumps(asdict(failure)))))


def silence_of(ranks: Sequence[int], seconds: float) -> Failure:
    who = f"rank {ranks[0]} has" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))} have"
    message = f"{who} not answered for {seconds:g} s (dist_timeout). Check that process and its machine. {RESUME}"
    return Failure("TrainingError", message, 1, tuple(ranks))


class Watchdog:
    def __init__(self, store: Store, rank: int, world_size: int, timeout: float, end: Callable[[Failure], None]):
        """`end` is called from another thread, with the job's failure."""
        self._store = store
        self._rank = rank
        self._end = end
        self._patience = max(timeout, _SHORTEST_PATIENCE)
        self._beat_keys = [key(f"heartbeat/{other}") for other in range(world_size)]
        self._silent_seconds = [0.0] * world_size
        self._is_store_in_first_rank = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._is_over = threading.Event()
        self._listener = threading.Thread(target=self._listen, name="llmft-heartbeat", daemon=True)
        self._listener.start()
        threading.Thread(target=self._keep_time, name="llmft-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._is_over.set()
        self._listener.join()

    def _listen(self) -> None:
        with suppress(RuntimeError):  # If the store has gone, the other thread sees that as its silence.
            last_beats = [str(self._store.add(name, 0)).encode() for name in self._beat_keys]
            while not self._is_over.wait(_TICK_SECONDS):
                self._store.add(self._beat_keys[self._rank], 1)
                if failure := posted_failure(self._store):
                    self._end(failure)
                beats = self._store.multi_get(self._beat_keys)
                # If this rank could not reach the store for a while, neither could the others, so none is to blame.
                was_cut_off = self._silent_seconds[self._rank] > _SHORTEST_PATIENCE
                self._silent_seconds = [
                    0.0 if was_cut_off or beat != before else seconds
                    for beat, before, seconds in zip(beats, last_beats, self._silent_seconds, strict=True)
                ]
                last_beats = beats

    def _keep_time(self) -> None:
        # This counts ticks instead of reading a clock, so that a job that was suspended as a whole just goes on.
        while not self._is_over.wait(_TICK_SECONDS):
            silences = self._silent_seconds  # The listener may replace that list meanwhile.
            for rank in range(len(silences)):
                silences[rank] += _TICK_SECONDS
            for work in stalls.under_way():
                work.seconds += _TICK_SECONDS
                if work.seconds > self._patience:
                    what = f"rank {self._rank} has not finished {work.description} after {self._patience:g} s"
                    self._end(Failure("TrainingError", f"{what} (dist_timeout). Check its disk. {RESUME}", 1))
            if silent := self._silent_ranks():
                self._end(silence_of(silent, self._patience))

    def _silent_ranks(self) -> list[int]:
        silences = self._silent_seconds
        store_silence = silences[self._rank]  # A rank hears its own heartbeat unless the store is silent.
        if store_silence > self._patience:
            # A launcher that was suspended, as by Ctrl-Z, is no reason to stop the ranks.
            return [0] if self._is_store_in_first_rank and self._rank else []
        if max(silences) - store_silence <= self._patience:
            return []
        # Ranks that froze together are noticed a moment apart, hence the margin of one second.
        return [rank for rank, seconds in enumerate(silences) if seconds - store_silence > self._patience - 1]
