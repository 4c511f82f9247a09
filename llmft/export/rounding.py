"""Rounds trained weights to 16 bits without losing their update.

A fine-tune moves most weights by less than half the gap between two bf16 numbers, so rounding to the nearest gives the
base back. Stochastic rounding goes up or down at random, with odds by distance, and so keeps each update on average.
"""

import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK = 1 << 20  # Working in chunks keeps the temporaries small beside a tensor of gigabytes.
_SIGNS_IN_A_SEED = 32


def round_into(target: Tensor, value: Tensor) -> Tensor:
    """Copies `value` into the contiguous `target`, rounding stochastically if that is narrower, and returns `target`.

    The seed comes from the values. So an export is reproducible, and a tensor that is stored twice is rounded alike.
    It takes only a few of their signs, since another machine may merge with other last bits, and must round alike too.
    """
    if not target.is_floating_point() or target.dtype.itemsize >= value.dtype.itemsize:
        return target.copy_(value)
    for into, exact in zip(target.view(-1).split(_CHUNK), value.reshape(-1).split(_CHUNK), strict=True):
        signs = exact[:_SIGNS_IN_A_SEED].signbit()
        generator = torch.Generator().manual_seed(zlib.crc32(signs.numpy().data))
        nearest = exact.to(target.dtype)
        error = exact - nearest
        beyond = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error).to(target.dtype))
        odds = error / (beyond.float() - nearest.float())
        into.copy_(beyond.where(torch.rand(exact.shape, generator=generator, device="cpu") < odds, nearest))
    return target


@dataclass
class KeptUpdate:
    """Measures how much of the trained update survives rounding, by projecting the exported update onto it."""

    _dot_product: float = 0.0
    _squared_norm: float = 0.0

    def add(self, base: Tensor, trained: Tensor, exported: Tensor) -> None:
        parts = (tensor.reshape(-1).split(_CHUNK) for tensor in (base, trained, exported))
        for before, after, rounded in zip(*parts, strict=True):
            update = after.double() - before.double()
            self._dot_product += float(update @ (rounded.double() - before.double()))
            self._squared_norm += float(update @ update)

    @property
    def share(self) -> float | None:
        """The projection's length as a share of the trained update's, or None if there is no update."""
        return self._dot_product / self._squared_norm if self._squared_norm else None
