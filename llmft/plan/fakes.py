"""Tensors without data and ranks without peers. This file owns the internal torch APIs that a plan needs."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llmft.parallel.context import Ulysses


def without_data() -> FakeTensorMode:
    """In here, new tensors have a shape and a type, and take no memory."""
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def pretend_mesh(size: int, world_size: int) -> Iterator[DeviceMesh]:
    """A mesh whose collectives reach no one. Making it sends nothing either, even inside a live job."""
    with ExitStack() as cleanup:
        if not dist.is_initialized():
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
            cleanup.callback(dist.destroy_process_group)
        first = dist.get_rank() // size * size
        group = dist.new_group(list(range(first, first + size)), backend="fake", use_local_synchronization=True)
        cleanup.callback(dist.destroy_process_group, group)
        yield DeviceMesh.from_group(group, "cpu")


class Meter(TorchDispatchMode):
    """Counts the bytes of the tensors that are alive, and those that tensor and context parallelism would send."""

    def __init__(self, weights: Iterable[Tensor], ranks: int) -> None:
        super().__init__()
        self.live = self.sent = self.exchanged = 0
        self.gradients = 0
        """Finished gradients, which are freed at once and so are not in `live`."""
        self.peak = self.peak_with_gradients = 0
        self._known = {id(weight.untyped_storage()) for weight in weights}
        others = (ranks - 1) / ranks
        self._ring = {"all_reduce": 2 * others, "all_gather_into_tensor": ranks - 1, "reduce_scatter_tensor": others}

    def restart(self) -> None:
        self.sent = self.exchanged = self.gradients = 0
        self.peak = self.peak_with_gradients = self.live

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local tensors
        name = func.overloadpacket.__name__
        if name == "wait_tensor":
            return args[0]
        if name == "_local_scalar_dense" and is_fake(args[0]):  # as in "is any position past the limit?"
            return False if args[0].dtype == torch.bool else 0
        if name == "_grouped_mm":  # the real kernels take any float type, the fake one only bf16
            result = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **(kwargs or {})).to(args[0].dtype)
        else:
            result = func(*args, **(kwargs or {}))
        if name in self._ring:
            self.sent += round(self._ring[name] * args[0].nbytes)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._known:
            self._known.add(id(storage))
            weakref.finalize(storage, self._release, id(storage), storage.nbytes())
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            self.peak_with_gradients = max(self.peak_with_gradients, self.live + self.gradients)

    def _release(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size


@dataclass(frozen=True)
class PretendUlysses(Ulysses):
    meter: Meter

    def all_to_all(self, sent: Tensor) -> Tensor:
        self.meter.exchanged += sent.nbytes * (self.size - 1) // self.size
        return torch.empty_like(sent)

    def all_reduce(self, values: Tensor) -> None:
        self.meter.exchanged += 2 * values.nbytes * (self.size - 1) // self.size
