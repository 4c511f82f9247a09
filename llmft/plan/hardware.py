"""The machines that a plan is for."""

from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh

from llmft.config.recipe import Recipe
from llmft.distributed import device as devices
from llmft.distributed.device import USABLE_SHARE
from llmft.distributed.topology import Degrees
from llmft.layout.blueprint import Machine

GIB = 1 << 30
HOST_BYTES_PER_GPU = 128 * GIB


@dataclass(frozen=True)
class Hardware:
    world_size: int = 1
    memory: int | None = None
    """Each GPU's memory in bytes, if known. A CPU has no memory of its own."""
    is_gpu: bool = True
    ranks_per_node: int = 8
    host_memory: int | None = None
    """A node's host memory in bytes, if known."""

    @property
    def local_ranks(self) -> int:
        return min(self.ranks_per_node, self.world_size)

    @property
    def host_bytes(self) -> int:
        return self.host_memory or HOST_BYTES_PER_GPU * self.local_ranks

    @property
    def usable_on_host(self) -> int:
        """The bytes of host memory that each rank may fill by offloading."""
        return int(USABLE_SHARE * self.host_bytes / self.local_ranks)

    @property
    def usable(self) -> int | None:
        return None if self.memory is None else int(USABLE_SHARE * self.memory)

    def degrees(self, recipe: Recipe) -> Degrees:
        return Degrees.of(recipe.layout, self.world_size, self.local_ranks)

    def dtype(self, recipe: Recipe) -> torch.dtype:
        """Returns the compute dtype, assuming that a GPU supports bf16."""
        return devices.compute_dtype(recipe.precision or ("amp_bf16" if self.is_gpu else None), torch.device("cpu"))

    def machine(self, recipe: Recipe, tensor_mesh: DeviceMesh | None) -> Machine:
        device = torch.device("cuda" if self.is_gpu else "cpu")
        return Machine(recipe.layout, self.degrees(recipe), device, self.dtype(recipe), self.memory, tensor_mesh)
