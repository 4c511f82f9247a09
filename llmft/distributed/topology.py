"""This process's rank, device and place in the mesh. A single process uses the same types, with every degree 1."""

import json
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from llmft.config.parallel import Layout
from llmft.distributed import device as devices
from llmft.errors import LayoutError, TrainingError, first_line

AXES = ("pipeline", "replicate", "shard", "tensor")
# The other ranks may wait this long while one downloads, tokenises or exports. The watchdog notices a frozen rank.
_CHANNEL_TIMEOUT = timedelta(days=1)
# Collectives wait a little longer than the watchdog does, since only it can name the rank that has frozen.
_WATCHDOG_LEAD = timedelta(seconds=5)


@dataclass(frozen=True)
class Degrees:
    """How many ranks lie along each axis of the mesh. The last axis varies fastest, so its ranks are neighbours."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    context: int = 1
    """This is not a mesh axis. Groups of this many neighbouring replicas or shards split the same sequences."""

    @property
    def data(self) -> int:
        """The data-parallel degree: the number of groups of ranks that each train on different examples."""
        return self.replicate * self.shard // self.context

    @property
    def head_splits(self) -> int:
        """The number of ranks over which the attention heads are split."""
        return self.tensor * self.context

    @property
    def world_size(self) -> int:
        return self.pipeline * self.replicate * self.shard * self.tensor

    @classmethod
    def of(cls, layout: Layout, world_size: int, ranks_per_node: int | None = None) -> "Degrees":
        """Works out the degrees that the layout leaves open, and checks that all of them fit the number of ranks."""
        tensor = layout.tp_config.tensor_parallel_degree
        pipeline = layout.pp_config.pipeline_parallel_degree
        _require_divisor("tp_config.tensor_parallel_degree", tensor, world_size)
        _require_divisor("pp_config.pipeline_parallel_degree", pipeline, world_size // tensor)
        context = layout.cp_config.context_parallel_degree
        _require_divisor("cp_config.context_parallel_degree", context, world_size // (tensor * pipeline))
        data = world_size // (tensor * pipeline * context)
        fsdp = layout.fsdp_config
        if fsdp is None or fsdp.sharding_strategy == "NO_SHARD":
            return cls(pipeline, data * context, 1, tensor, context)
        shard = fsdp.data_parallel_shard_degree
        replicate = fsdp.data_parallel_replicate_degree
        if shard > 0:
            _require_divisor("fsdp_config.data_parallel_shard_degree", shard, data)
            if replicate and replicate > 0 and replicate * shard != data:
                raise LayoutError(
                    f"fsdp_config.data_parallel_replicate_degree: {replicate} copies of {shard} shards need "
                    f"{replicate * shard} ranks, but there are {data}. Set it to {data // shard}, or change --nproc."
                )
        elif replicate and replicate > 0:
            _require_divisor("fsdp_config.data_parallel_replicate_degree", replicate, data)
            shard = data // replicate
        elif "HYBRID" in fsdp.sharding_strategy:
            # Shard within a node, where communication is fast, and replicate across nodes.
            shard = math.gcd(data, max((ranks_per_node or world_size) // (tensor * context), 1))
        else:
            shard = data
        return cls(pipeline, data // shard, shard * context, tensor, context)


def listed_divisors(number: int) -> str:
    """Lists the degrees that would work, for a message that refuses another.

    >>> listed_divisors(6)
    '1, 2, 3, 6'
    """
    return ", ".join(str(n) for n in range(1, number + 1) if number % n == 0)


def _require_divisor(key: str, degree: int, ranks: int) -> None:
    if ranks % degree:
        noun = "ranks" if ranks > 1 else "rank"
        raise LayoutError(
            f"{key}: {degree} does not divide the {ranks} available {noun}. "
            f"Values that work: {listed_divisors(ranks)}. Or start a multiple of {degree} with --nproc."
        )


@dataclass(frozen=True)
class Channel:
    """Carries small JSON messages between all ranks, on the CPU. All must make the same calls in the same order."""

    rank: int = 0
    group: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    def gather(self, value: Any) -> list[Any]:
        """Gives every rank the list of all ranks' values, in the order of their ranks."""
        text = json.dumps(value).encode()
        if self.group is None:
            return [json.loads(text)]
        sizes = [torch.zeros(1, dtype=torch.int64) for _ in range(self.group.size())]
        dist.all_gather(sizes, torch.tensor([len(text)]), group=self.group)
        longest = int(max(sizes))
        texts = [torch.empty(longest, dtype=torch.uint8) for _ in sizes]
        dist.all_gather(texts, torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8), group=self.group)
        return [json.loads(padded.numpy().tobytes()) for padded in texts]

    def from_first(self, compute: Callable[[], Any]) -> Any:
        """Runs `compute` on rank 0 only, and gives every rank its result."""
        return self.gather(compute() if self.rank == 0 else None)[0]

    def barrier(self) -> None:
        self.gather(None)

    def do_all_come(self, seconds: float) -> bool:
        """A barrier that returns whether all ranks arrived in time. After a timeout, the channel cannot be used."""
        if self.group is None:
            return True
        with suppress(RuntimeError):  # raised when another rank has exited
            work = dist.all_reduce(torch.zeros(1), group=self.group, async_op=True)
            deadline = time.monotonic() + seconds
            while not work.is_completed() and time.monotonic() < deadline:
                time.sleep(0.01)
            return bool(work.is_completed() and work.wait())
        return False


@dataclass(frozen=True)
class Topology:
    degrees: Degrees = Degrees()
    rank: int = 0
    local_rank: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    mesh: DeviceMesh | None = None
    channel: Channel = Channel()
    context_group: dist.ProcessGroup | None = None

    @classmethod
    def join(cls, layout: Layout) -> "Topology":
        """Joins the job that the launcher's environment variables describe."""
        rank = int(os.environ.get("RANK", 0))
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        degrees = Degrees.of(layout, world_size, int(os.environ.get("LOCAL_WORLD_SIZE", world_size)))
        device = devices.claim_device(local_rank)
        needs_mesh = world_size > 1 or bool(layout.fsdp_config and layout.fsdp_config.cpu_offload)
        if not needs_mesh:
            return cls(device=device)
        if degrees.shard > 1:
            devices.return_freed_memory(device)
        timeout = timedelta(seconds=layout.dist_timeout) + _WATCHDOG_LEAD
        try:
            if not dist.is_initialized():
                store = dist.HashStore() if world_size == 1 else None
                backend = devices.backend_for(device)
                dist.init_process_group(backend, rank=rank, world_size=world_size, timeout=timeout, store=store)
            mesh = init_device_mesh(device.type, tuple(getattr(degrees, axis) for axis in AXES), mesh_dim_names=AXES)
            channel = _open_channel(rank, world_size)
            context_group = _context_group(degrees, timeout)
        except RuntimeError as error:
            raise TrainingError(
                f"rank {rank} could not reach all {world_size} ranks ({first_line(error):.200}). Check that "
                "every node has started, and set GLOO_SOCKET_IFNAME to the network interface that they share."
            ) from None
        for group in mesh.get_all_groups():
            group.set_timeout(timeout)
        return cls(degrees, rank, local_rank, device, mesh, channel, context_group)

    @property
    def world_size(self) -> int:
        return self.degrees.world_size

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        return (self.index("replicate") * self.degrees.shard + self.index("shard")) // self.degrees.context

    @property
    def context_rank(self) -> int:
        return self.rank // self.degrees.tensor % self.degrees.context

    @property
    def tensor_mesh(self) -> DeviceMesh | None:
        return self.mesh["tensor"] if self.mesh is not None and self.degrees.tensor > 1 else None

    def index(self, axis: str) -> int:
        """This rank's coordinate along one axis of the mesh.

        >>> topology = Topology(Degrees(shard=4, tensor=2), rank=5)
        >>> topology.index("shard"), topology.index("tensor")
        (2, 1)
        """
        stride = math.prod(getattr(self.degrees, name) for name in AXES[AXES.index(axis) + 1 :])
        return self.rank // stride % getattr(self.degrees, axis)

    def group(self, axis: str) -> dist.ProcessGroup:
        assert self.mesh is not None
        return self.mesh.get_group(axis)

    def use_device(self) -> None:
        """Call this in each new thread, which would otherwise create a CUDA context on the first GPU."""
        devices.make_current(self.device)

    def new_channel(self) -> Channel:
        """Opens a channel for a background thread, so that its messages do not mix with the main thread's."""
        return _open_channel(self.rank, self.world_size)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the sum of `values` over all ranks, on this rank's device."""
        values = values.to(self.device)
        if self.world_size > 1:
            dist.all_reduce(values)
        return values


def _context_group(degrees: Degrees, timeout: timedelta) -> dist.ProcessGroup | None:
    if degrees.context == 1:
        return None
    # Each row lists the ranks of one group. The tensor axis varies fastest, so they lie `degrees.tensor` apart.
    ranks = torch.arange(degrees.world_size).view(-1, degrees.context, degrees.tensor).mT.reshape(-1, degrees.context)
    return dist.new_subgroups_by_enumeration(ranks.tolist(), timeout)[0]


def _open_channel(rank: int, world_size: int) -> Channel:
    if world_size == 1:
        return Channel(rank)
    return Channel(rank, dist.new_group(backend="gloo", timeout=_CHANNEL_TIMEOUT))
