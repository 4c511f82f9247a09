"""Offloads the activations that blocks save for backward to host memory, copying while a neighbouring block computes.

Unlike torch's `save_on_cpu`, this leaves the weights where they are, and moves storages rather than tensors. So a
tensor comes back with its strides, which CUDA's attention requires, and one that several layers save moves only once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from llmft.distributed.device import can_pin
from llmft.parallel.blocks import wrap_forward

_PIECE_BYTES = 16 << 20  # a power of two, since torch rounds a pinned buffer up to one


def offload_activations(blocks: Sequence[nn.Module]) -> None:
    earlier: _Transfer | None = None

    def run(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal earlier
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        transfer = _Transfer(earlier if index else None)
        with torch.autograd.graph.saved_tensors_hooks(transfer.pack, lambda unpack: unpack()):
            output = forward(*args, **kwargs)
        if transfer.earlier:  # the earlier block's copies have had time to finish during this block's forward
            transfer.earlier.free_device()
        is_last = index == len(blocks) - 1
        if is_last:
            transfer.free_device()
        earlier = None if is_last else transfer
        return output

    for index, block in enumerate(blocks):
        wrap_forward(block, partial(run, index))


def piece_sizes(size: int) -> list[int]:
    """Splits a size in bytes. torch keeps pinned buffers for reuse, and pieces of one size suit rows of any length."""
    whole_pieces, rest = divmod(size, _PIECE_BYTES)
    return [_PIECE_BYTES] * whole_pieces + [rest] * bool(rest)


@dataclass
class _Storage:
    """The bytes of one saved storage. The host's copy is split as `piece_sizes` says."""

    on_host: list[Tensor]
    on_device: Tensor | None
    device: torch.device


class _Transfer:
    """The saved tensors of one block in one pass.

    Device memory is allocated and freed only on the compute stream, and only after that stream has waited for the
    copies. So the allocator never hands out memory that a copy is still using.
    """

    def __init__(self, earlier: "_Transfer | None") -> None:
        self.earlier = earlier
        self._storages: dict[tuple[int, int], _Storage] = {}
        self._last_copy_event: Any = None

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts to copy a saved tensor to the host, and returns the function that brings it back in backward."""
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        if is_weight or not tensor.numel():
            detached = tensor.detach()  # the tensor itself would keep its own graph alive
            return lambda: detached
        key = (id(tensor.untyped_storage()), tensor._version)
        if key not in self._storages:
            flat = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            sizes = piece_sizes(len(flat))
            pin_memory = can_pin(tensor.device)
            on_host = [torch.empty(size, dtype=torch.uint8, pin_memory=pin_memory) for size in sizes]
            self._storages[key] = _Storage(on_host, flat, tensor.device)
            self._copy(on_host, flat.split(sizes), tensor.device)
        # `unpack` must not refer to `tensor`, or it would keep the tensor's device memory alive.
        storage = self._storages[key]
        dtype = tensor.dtype
        view = (tensor.storage_offset(), tensor.shape, tensor.stride())

        def unpack() -> Tensor:
            self._prefetch()
            self._wait(storage.device)
            if self.earlier:  # backward reaches that block next
                self.earlier._prefetch()
            assert storage.on_device is not None
            return storage.on_device.new_empty(0, dtype=dtype).set_(storage.on_device.untyped_storage(), *view)

        return unpack

    def free_device(self) -> None:
        for storage in self._storages.values():
            self._wait(storage.device)
            storage.on_device = None

    def _prefetch(self) -> None:
        """Starts to copy everything back to the device. From here on, a storage lives only while backward needs it."""
        storages = self._storages
        self._storages = {}
        for storage in storages.values():
            sizes = list(map(len, storage.on_host))
            storage.on_device = torch.empty(sum(sizes), dtype=torch.uint8, device=storage.device)
            self._copy(storage.on_device.split(sizes), storage.on_host, storage.device)

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], device: torch.device) -> None:
        if device.type != "cuda":
            torch._foreach_copy_(list(targets), list(sources))
            return
        stream = _copying_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._last_copy_event = stream.record_event()

    def _wait(self, device: torch.device) -> None:
        if self._last_copy_event is not None and device.type == "cuda":
            torch.cuda.current_stream(device).wait_event(self._last_copy_event)
            self._last_copy_event = None


@cache
def _copying_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
