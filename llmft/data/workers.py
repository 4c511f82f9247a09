"""Runs a function over batches on all cores.

Rendering a chat template is Python, so it takes processes and not threads. They are forked, as a DataLoader's workers
are, because a new interpreter would spend seconds importing transformers.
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
_function: Callable[[Any], Any]
"""Set in each worker. It gets there by the fork, and so need not be pickled."""


def usable_cores() -> int:
    """Forking is safe only on Linux. Elsewhere, the tokenizer's own threads use the other cores."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return len(os.sched_getaffinity(0)) if can_fork else 1


def map_in_order(function: Callable[[Item], Result], batches: Iterator[Item]) -> Generator[Result, None, None]:
    """Like `map`. It reads only a little ahead, so memory does not grow with the data."""
    cores = usable_cores()
    yield from map(function, islice(batches, _BATCHES_BEFORE_FORKING if cores > 1 else None))
    first = list(islice(batches, cores))
    if len(first) < 2:
        yield from map(function, first)
        return
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start, (function, os.getpid()))
    pending: deque[Future[Result]] = deque()
    try:
        for batch in chain(first, batches):
            # Python warns of a fork beside other threads. The workers use nothing that those threads lock.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pending.append(pool.submit(_call, batch))
            if len(pending) > 3 * cores:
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


def _start(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's thread pool does not survive a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """A parent that is killed outright must not leave workers that hold its locks on the cache and the run folder."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _call(batch: Any) -> Any:
    return _function(batch)
