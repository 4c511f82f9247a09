"""Runs a function over batches on all cores, in a process pool of `concurrent.futures`.

Rendering a chat template is Python, so it takes processes and not threads. They are forked, because a new interpreter
would spend seconds importing transformers. torch's `DataLoader` forks too, but it rewrites a worker's error messages,
and reports a killed worker from a signal handler, wherever the main process happens to be.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from llmft.errors import DataError

Item = TypeVar("Item")
Result = TypeVar("Result")

_BATCHES_BEFORE_FORKING = 3
"""Small data is done before workers would have started. These also fill the caches that the workers inherit."""
_BATCHES_AHEAD_PER_CORE = 3
_worker_function: Callable[[Any], Any]
"""This is set in each worker. It gets there by the fork, and so need not be pickled."""


def usable_cores() -> int:
    """Returns how many workers to fork. That is safe only on Linux; elsewhere the tokenizer's threads use the cores."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return len(os.sched_getaffinity(0)) if can_fork else 1


def map_in_order(function: Callable[[Item], Result], batches: Iterator[Item]) -> Generator[Result, None, None]:
    """Yields `function(batch)` for each batch, in order. It reads only a little ahead, so memory stays flat."""
    cores = usable_cores()
    yield from map(function, islice(batches, _BATCHES_BEFORE_FORKING if cores > 1 else None))
    next_batches = list(islice(batches, cores))  # Looking ahead avoids forking more workers than there are batches.
    if len(next_batches) < 2:
        yield from map(function, next_batches)
        return
    pool = ProcessPoolExecutor(
        max_workers=len(next_batches),
        mp_context=multiprocessing.get_context("fork"),
        initializer=_start_worker,
        initargs=(function, os.getpid()),
    )
    # `pool.map` would read all batches at once. Its `buffersize` needs Python 3.14.
    pending: deque[Future[Result]] = deque()
    try:
        for batch in chain(next_batches, batches):
            # Python warns of a fork beside other threads. The workers use nothing that those threads lock.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pending.append(pool.submit(_run_in_worker, batch))
            if len(pending) > _BATCHES_AHEAD_PER_CORE * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise DataError(
            "a process that tokenised the data was killed, most likely for lack of memory. Free some, or use fewer "
            "cores, as in `taskset -c 0-3 llmft ...`."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any], parent_pid: int) -> None:
    global _worker_function
    _worker_function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The parent's thread pool does not survive a fork.
    if torch := sys.modules.get("torch"):  # Nor does torch's, which an image processor may use.
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A worker must not run a handler that it inherited.
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Ends this worker when its parent is gone.

    The pool's workers outlive a parent that is killed outright, and would hold its locks on the cache and run folder.
    """
    while os.getppid() == parent_pid:
        time.sleep(0.1)
    os._exit(1)


def _run_in_worker(batch: Any) -> Any:
    return _worker_function(batch)
