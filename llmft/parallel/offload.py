"""Keeps what blocks save for backward in host memory, and copies it while the neighbouring block computes.

Unlike torch's `save_on_cpu`, this leaves the weights where they are, and moves storages rather than tensors. So a
tensor comes back with its strides, which CUDA's attention insists on, and one that several layers save moves once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from llmft.distributed.device import can_pin
from llmft.parallel.blocks import wrap_forward

_MOST_PIECES = 4


def offload_activations(blocks: Sequence[nn.Module]) -> None:
    earlier: _Transfer | None = None

    def run(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal earlier
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        transfer = _Transfer(earlier if index else None)
        with torch.autograd.graph.saved_tensors_hooks(transfer.pack, lambda unpack: unpack()):
            output = forward(*args, **kwargs)
        if transfer.earlier:  # its copies have had this block's forward to finish in
            transfer.earlier.free_device()
        is_last = index == len(blocks) - 1
        if is_last:
            transfer.free_device()
        earlier = None if is_last else transfer
        return output

    for index, block in enumerate(blocks):
        wrap_forward(block, partial(run, index))


def piece_sizes(size: int) -> list[int]:
    """Pinned memory comes in powers of two, so 5 GiB in one piece would take 8. As 4 and 1, it takes 5."""
    pieces: list[int] = []
    while size.bit_count() > 1 and len(pieces) < _MOST_PIECES - 1:
        pieces.append(1 << (size.bit_length() - 1))
        size -= pieces[-1]
    return [*pieces, size]


@dataclass
class _Storage:
    """As flat bytes."""

    on_host: list[Tensor]
    """In pieces."""
    on_device: Tensor | None
    device: torch.device


class _Transfer:
    """The saved tensors of one block in one pass.

    Device memory is allocated and freed on the computing stream alone, and only after that stream has waited for the
    copies. So the allocator never hands out memory that a copy is still using.
    """

    def __init__(self, earlier: "_Transfer | None") -> None:
        self.earlier = earlier
        self._storages: dict[tuple[int, int], _Storage] = {}
        self._copied: Any = None
        """The event of the latest copy."""

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        if is_weight or not tensor.numel():
            detached = tensor.detach()  # the tensor itself would keep its own graph alive
            return lambda: detached
        key = (id(tensor.untyped_storage()), tensor._version)
        if key not in self._storages:
            flat = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            sizes, pins = piece_sizes(len(flat)), can_pin(tensor.device)
            on_host = [torch.empty(size, dtype=torch.uint8, pin_memory=pins) for size in sizes]
            self._storages[key] = _Storage(on_host, flat, tensor.device)
            for target, source in zip(on_host, flat.split(sizes), strict=True):
                self._copy(target, source, tensor.device)
        storage, dtype, view = (
            self._storages[key],
            tensor.dtype,
            (tensor.storage_offset(), tensor.shape, tensor.stride()),
        )

        def unpack() -> Tensor:
            self._request()
            self._wait(storage.device)
            if self.earlier:
                self.earlier._request()
            assert storage.on_device is not None
            return storage.on_device.new_empty(0, dtype=dtype).set_(storage.on_device.untyped_storage(), *view)

        return unpack

    def free_device(self) -> None:
        for storage in self._storages.values():
            self._wait(storage.device)
            storage.on_device = None

    def _request(self) -> None:
        """Start to bring everything back. From here on, a storage lives only as long as backward needs it."""
        storages, self._storages = self._storages, {}
        for storage in storages.values():
            sizes = list(map(len, storage.on_host))
            storage.on_device = torch.empty(sum(sizes), dtype=torch.uint8, device=storage.device)
            for target, source in zip(storage.on_device.split(sizes), storage.on_host, strict=True):
                self._copy(target, source, storage.device)

    def _copy(self, target: Tensor, source: Tensor, device: torch.device) -> None:
        if device.type != "cuda":
            target.copy_(source)
            return
        stream = _copying_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self, device: torch.device) -> None:
        if self._copied is not None and device.type == "cuda":
            torch.cuda.current_stream(device).wait_event(self._copied)
            self._copied = None


@cache
def _copying_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
