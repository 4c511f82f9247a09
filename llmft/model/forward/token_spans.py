"""Tells the layers inside a mixer, or inside a tiled MLP, which of the microbatch's tokens they are running on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Excerpt:
    """The part of a microbatch's tokens that one call of a layer gets."""

    shape: tuple[int, int]
    """The (rows, tokens) shape in which the layer gets the tokens."""
    places: Sequence[int] | NDArray[np.int64]
    """Each token's index in the microbatch's flattened rows."""


_CURRENT: ContextVar[Excerpt | None] = ContextVar("excerpt", default=None)


@contextmanager
def running_on(excerpt: Excerpt) -> Iterator[None]:
    token = _CURRENT.set(excerpt)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current_excerpt() -> Excerpt | None:
    """Returns None while a layer runs on the whole microbatch."""
    return _CURRENT.get()
