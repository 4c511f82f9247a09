"""This rank's parameters as plain local tensors: where each lies in its whole tensor, and how gradients are summed."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from llmft.distributed.topology import Topology
from llmft.parallel.tensor import Split
from llmft.types.shards import Piece, Shard, box_at, overlap, whole, within

BUCKET_ELEMENTS = 1 << 24


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds. Do not cache it: FSDP may move a shard to padded storage."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


@dataclass(frozen=True)
class LocalParameters:
    by_name: dict[str, nn.Parameter]
    splits: dict[str, Split]
    """The parameters that tensor parallelism has split."""
    on_every_stage: set[str]
    """The parameters of which every pipeline stage has a copy."""
    topology: Topology

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.by_name.items() if parameter.requires_grad}

    @property
    def weights(self) -> dict[str, Tensor]:
        """The local parts of the trainable parameters."""
        return {name: local(parameter) for name, parameter in self.trainable.items()}

    def renamed(self, new_names: dict[str, str]) -> "LocalParameters":
        """Returns only the parameters that `new_names` lists, under their new names."""
        by_name = {new_names[name]: parameter for name, parameter in self.by_name.items() if name in new_names}
        splits = {new_names[name]: split for name, split in self.splits.items() if name in new_names}
        on_every_stage = {new_names[name] for name in self.on_every_stage if name in new_names}
        return LocalParameters(by_name, splits, on_every_stage, self.topology)

    def allocate(self, offloads: bool) -> None:
        """Gives the meta parameters storage. They stay the same objects, so ties hold. Buffers are not touched."""
        for parameter in self.by_name.values():
            on_host = offloads and isinstance(parameter, DTensor)
            empty = torch.empty_like(parameter, device="cpu" if on_host else self.topology.device)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))

    def shard(self, name: str, data: Tensor | None = None) -> Shard:
        """Describes where the parameter's local part lies in the whole tensor.

        `data` replaces the local part with a tensor that is split in the same way, such as an optimizer's moment.

        Tensor parallelism splits first, and FSDP shards what that leaves. Take a fused weight of 8 rows, with the gate
        in rows 0:4 and the up projection in rows 4:8, on two tensor-parallel ranks:

            tensor rank 1, without FSDP:          two pieces, rows 2:4 and 6:8
            tensor rank 1, FSDP shard 1 of 2:     one piece, rows 6:8
        """
        parameter = self.by_name[name]
        data = local(parameter) if data is None else data
        shape = list(parameter.shape)
        offset = [0] * parameter.ndim
        if isinstance(parameter, DTensor):
            dim = parameter.placements[-1].dim  # type: ignore[attr-defined]
            shard_size = -(-shape[dim] // self.topology.degrees.shard)  # rounded up, as FSDP does
            offset[dim] = shard_size * self.topology.index("shard")
        held = box_at(tuple(offset), tuple(data.shape))
        is_owner = self._is_owner(name)
        if (split := self.splits.get(name)) is None:
            return Shard(tuple(shape), (Piece(held, data),) if data.numel() else (), is_owner)

        ranks = self.topology.degrees.tensor
        group_size = shape[split.dim] // split.groups
        pieces = []
        for group in range(split.groups):
            group_box = list(whole(tuple(shape)))
            group_box[split.dim] = slice(group * group_size, (group + 1) * group_size)
            if box := overlap(tuple(group_box), held):
                # This rank has one slice of each group. In the whole tensor, each group has the slices of all ranks.
                start_in_whole = (group * ranks + self.topology.index("tensor")) * group_size
                shift = start_in_whole - group * group_size
                box_in_whole = list(box)
                box_in_whole[split.dim] = slice(box[split.dim].start + shift, box[split.dim].stop + shift)
                pieces.append(Piece(tuple(box_in_whole), data[within(held, box)]))
        shape[split.dim] *= ranks
        return Shard(tuple(shape), tuple(pieces), is_owner)

    def whole_weights(self) -> dict[str, Tensor]:
        """Returns every trainable weight in one piece, on the CPU. Collective, and not for a pipeline."""
        shards = {name: self.shard(name) for name in self.trainable}
        sizes = [math.prod(shard.shape) for shard in shards.values()]
        flat = torch.zeros(sum(sizes), device=self.topology.device)
        for shard, part in zip(shards.values(), flat.split(sizes), strict=True):
            for piece in shard.pieces if shard.is_owner else ():
                part.view(shard.shape)[piece.box] = piece.data.detach()
        parts = self.topology.sum(flat).cpu().split(sizes)
        return {name: part.view(shard.shape).clone() for (name, shard), part in zip(shards.items(), parts, strict=True)}

    def reduce_gradients(self) -> dict[str, Tensor]:
        """All-reduces the gradients that FSDP has not reduced, and returns the local ones.

        This runs once a step, and takes the place of torch's DDP wrapper.
        """
        by_axis = defaultdict(list)
        gradients = {}
        for name, parameter in self.trainable.items():
            # A parameter that no token reached has a zero gradient, on any layout.
            gradient = torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad)
            gradients[name] = gradient.contiguous()
            parameter.grad = None
            for axis in self._copies_along(name, with_fsdp_replicas=False):
                by_axis[axis].append(gradients[name])
        for axis, tensors in sorted(by_axis.items()):
            _sum_in_buckets(tensors, self.topology.group(axis))
        return gradients

    def squared_norm(self, tensors: dict[str, Tensor]) -> Tensor:
        """This rank's share of the squared norm. Summed over all ranks, the shares count each element once."""
        owned = [tensor for name, tensor in tensors.items() if tensor.numel() and self._is_owner(name)]
        norms = list(torch._foreach_norm(owned)) if owned else []
        if len({norm.device for norm in norms}) > 1:  # FSDP has offloaded some of them
            norms = [norm.to(self.topology.device) for norm in norms]
        total = torch.stack(norms).double().square().sum() if norms else torch.zeros(())
        return total.to(self.topology.device)

    def _is_owner(self, name: str) -> bool:
        """Whether this is the first of the ranks that hold the same part of a parameter."""
        return all(self.topology.index(axis) == 0 for axis in self._copies_along(name, with_fsdp_replicas=True))

    def _copies_along(self, name: str, with_fsdp_replicas: bool) -> list[str]:
        """The mesh axes along which ranks hold the same part of a parameter.

        FSDP reduces gradients over its own replicas, so the caller that sums gradients leaves those out.
        """
        if self.topology.world_size == 1:
            return []
        is_sharded = isinstance(self.by_name[name], DTensor)
        axes = []
        if name in self.on_every_stage:
            axes.append("pipeline")
        if with_fsdp_replicas or not is_sharded:
            axes.append("replicate")
        if not is_sharded:
            axes.append("shard")
        if name not in self.splits:
            axes.append("tensor")
        return [axis for axis in axes if getattr(self.topology.degrees, axis) > 1]


def _sum_in_buckets(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    """All-reduces the tensors in place, joining small ones so that there are few collectives."""
    buckets: list[list[Tensor]] = []
    filled = 0
    for tensor in tensors:
        if not buckets or filled + tensor.numel() > BUCKET_ELEMENTS or tensor.device != buckets[-1][0].device:
            buckets.append([])
            filled = 0
        buckets[-1].append(tensor.view(-1))
        filled += tensor.numel()
    for bucket in buckets:
        flat = bucket[0] if len(bucket) == 1 else torch.cat(bucket)
        dist.all_reduce(flat, group=group)
        if len(bucket) > 1:
            torch._foreach_copy_(bucket, flat.split([tensor.numel() for tensor in bucket]))
