"""Marks work that other ranks wait for with no time limit, such as a write, so that the watchdog sees if it hangs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Work:
    description: str
    seconds: float = 0.0
    """How long the work has taken so far. The watchdog keeps this count."""


_under_way: set[Work] = set()


@contextmanager
def watched(description: str) -> Iterator[None]:
    """The block must end within `dist_timeout`, and must not wait for another rank."""
    work = Work(description)
    _under_way.add(work)
    try:
        yield
    finally:
        _under_way.remove(work)


def under_way() -> set[Work]:
    return _under_way.copy()
