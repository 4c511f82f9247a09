"""This rank's parameters as plain local tensors, with where each lies in the whole, and their gradients' reduction."""

from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from llmft.parallel.tensor import Split
from llmft.shards import Piece, Shard, box_at, overlap, whole, within
from llmft.topology import Topology

_BUCKET_ELEMENTS = 1 << 24


def local(tensor: Tensor) -> Tensor:
    """Look this up anew each time: FSDP may move a shard to padded storage."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


@dataclass(frozen=True)
class LocalParameters:
    by_name: dict[str, nn.Parameter]
    splits: dict[str, Split]
    on_every_stage: set[str]
    topology: Topology

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.by_name.items() if parameter.requires_grad}

    @property
    def weights(self) -> dict[str, Tensor]:
        """The local parts of the trainable parameters."""
        return {name: local(parameter) for name, parameter in self.trainable.items()}

    def norm_of_weights(self) -> float:
        """Collective."""
        return self.topology.sum(self.squared_norm(self.weights).double()).sqrt().item()

    def allocate(self, offloads: bool) -> None:
        """Give the meta parameters storage. They stay the same objects, so ties hold, and buffers are not touched."""
        for parameter in self.by_name.values():
            on_host = offloads and isinstance(parameter, DTensor)
            empty = torch.empty_like(parameter, device="cpu" if on_host else self.topology.device)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))

    def shard(self, name: str, data: Tensor | None = None) -> Shard:
        """The parameter's local part, or `data` of the same shape (an optimizer's moment), placed in the whole."""
        parameter = self.by_name[name]
        data = local(parameter) if data is None else data
        shape, offset = list(parameter.shape), [0] * parameter.ndim
        if isinstance(parameter, DTensor):
            dim = parameter.placements[-1].dim  # type: ignore[attr-defined]
            offset[dim] = -(-shape[dim] // self.topology.degrees.shard) * self.topology.index("shard")
        held = box_at(tuple(offset), tuple(data.shape))
        is_owner = all(self.topology.index(axis) == 0 for axis in self._copies_along(name, as_stored=True))
        if (split := self.splits.get(name)) is None:
            return Shard(tuple(shape), (Piece(held, data),) if data.numel() else (), is_owner)

        ranks, size = self.topology.degrees.tensor, shape[split.dim] // split.groups
        pieces = []
        for group in range(split.groups):
            span = list(whole(tuple(shape)))
            span[split.dim] = slice(group * size, (group + 1) * size)
            if box := overlap(tuple(span), held):
                shift = size * (group * (ranks - 1) + self.topology.index("tensor"))
                moved = tuple(
                    slice(s.start + shift, s.stop + shift) if d == split.dim else s for d, s in enumerate(box)
                )
                pieces.append(Piece(moved, data[within(held, box)]))
        shape[split.dim] *= ranks
        return Shard(tuple(shape), tuple(pieces), is_owner)

    def reduce_gradients(self) -> dict[str, Tensor]:
        """Sum what FSDP has not summed, once a step: this is all of DDP. Returns the local gradients."""
        by_axis = defaultdict(list)
        gradients = {}
        for name, parameter in self.trainable.items():
            # A parameter that no token reached has a zero gradient, on any layout.
            gradient = torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad)
            gradients[name], parameter.grad = gradient.contiguous(), None
            for axis in self._copies_along(name, as_stored=False):
                by_axis[axis].append(gradients[name])
        for axis, tensors in sorted(by_axis.items()):
            _sum_in_buckets(tensors, self.topology.group(axis))
        return gradients

    def squared_norm(self, tensors: dict[str, Tensor]) -> Tensor:
        """This rank's share: summed over all ranks, each element counts once."""
        owned = [
            tensor
            for name, tensor in tensors.items()
            if tensor.numel()
            and all(self.topology.index(axis) == 0 for axis in self._copies_along(name, as_stored=True))
        ]
        norms = [norm.to(self.topology.device) for norm in torch._foreach_norm(owned)] if owned else []
        return torch.stack(norms).double().square().sum() if norms else torch.zeros((), device=self.topology.device)

    def _copies_along(self, name: str, as_stored: bool) -> list[str]:
        """The axes along which ranks hold the same part. Unless `as_stored`, only those that FSDP does not reduce."""
        is_sharded = isinstance(self.by_name[name], DTensor)
        is_copied = {
            "pipeline": name in self.on_every_stage,
            "replicate": as_stored or not is_sharded,
            "shard": not is_sharded,
            "tensor": name not in self.splits,
        }
        return [axis for axis, copied in is_copied.items() if copied and getattr(self.topology.degrees, axis) > 1]


def _sum_in_buckets(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    buckets: list[list[Tensor]] = []
    filled = 0
    for tensor in tensors:
        if not buckets or filled + tensor.numel() > _BUCKET_ELEMENTS or tensor.device != buckets[-1][0].device:
            buckets.append([])
            filled = 0
        buckets[-1].append(tensor.view(-1))
        filled += tensor.numel()
    for bucket in buckets:
        flat = bucket[0] if len(bucket) == 1 else torch.cat(bucket)
        dist.all_reduce(flat, group=group)
        if len(bucket) > 1:
            torch._foreach_copy_(bucket, flat.split([tensor.numel() for tensor in bucket]))
