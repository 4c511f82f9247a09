"""Shards a model into the FSDP2 units that its placement lists.

A block's adapters and its frozen weights are in separate units. That way the frozen base is never reduced and can stay
gathered, while the adapters are gathered and reduced once a step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from llmft.distributed import compat
from llmft.distributed import device as devices
from llmft.distributed.placement import FsdpPolicy, FsdpUnit
from llmft.distributed.topology import Topology
from llmft.parallel.blocks import wrap_forward
from llmft.parallel.parameters import local


class AdapterUnit(nn.Module):
    """Holds the adapters that already sit inside a block, and runs around that block.

    FSDP gathers a unit when the unit is called. If the adapter layers themselves were the unit, it would miss layers
    that are read but not called (fused experts, embeddings, fused LoRA) or are skipped (an expert with no tokens).
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, block_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return block_forward(*args, **kwargs)


@dataclass
class FsdpUnits:
    """This rank's sharded modules. Under DDP or in a single process there are none."""

    policy: FsdpPolicy | None = None
    trainable: list[FSDPModule] = field(default_factory=list)
    frozen: list[FSDPModule] = field(default_factory=list)
    adapter_of: dict[FSDPModule, int] = field(default_factory=dict)
    """In a job of several adapters, the adapter that each adapter unit belongs to."""
    adapters_in_use: tuple[int, ...] = ()
    resharding: list[FSDPModule] = field(default_factory=list)
    """The units that free their gathered weights after each forward."""
    gathered_bytes: dict[FSDPModule, int] = field(default_factory=dict)
    """The size of each unit's gathered weights, unless the unit stays gathered for the whole run."""

    def bytes_to_gather(self) -> int:
        return sum(size for unit, size in self.gathered_bytes.items() if self.is_in_use(unit))

    @contextmanager
    def staying_gathered(self) -> Iterator[None]:
        """Keeps the weights that a forward pass gathers, until `after_inference`."""
        for unit in self.resharding:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in self.resharding:
                unit.set_reshard_after_forward(True, recurse=False)

    def before_backward(self, is_last: bool) -> None:
        """Tells each unit whether to reduce in this backward pass. `is_last` marks the step's last microbatch."""
        if self.policy is None:
            return
        for unit in self.trainable:
            if not self.is_in_use(unit):  # FSDP would otherwise reduce zeros for it
                unit.set_requires_gradient_sync(False, recurse=False)
            elif self.policy.reduces_once:
                unit.set_requires_gradient_sync(is_last, recurse=False)
                unit.set_reshard_after_backward(is_last, recurse=False)
            else:
                unit.set_requires_gradient_sync(True, recurse=False)
                unit.set_requires_all_reduce(is_last or not self.policy.sums_replicas_once, recurse=False)

    def is_in_use(self, unit: FSDPModule) -> bool:
        return unit not in self.adapter_of or self.adapter_of[unit] in self.adapters_in_use

    def retire(self, adapter: int, parameters: list[nn.Parameter]) -> None:
        """Frees the weights of an adapter that has finished, except those in a unit that others still gather."""
        if self.policy:
            adapter_units: list[Any] = [unit for unit, owner in self.adapter_of.items() if owner == adapter]
            parameters = [parameter for unit in adapter_units for parameter in unit.parameters()]
        for parameter in parameters:
            local(parameter).untyped_storage().resize_(0)

    def after_loading(self) -> None:
        """Drops the gathered copies, which are stale once the shards have been overwritten."""
        for unit in self.trainable + self.frozen:
            unit.reshard()

    def after_inference(self) -> None:
        """Drops the gathered copies. With no backward pass to free them, they would outlast the next weight update."""
        keeps_base = self.policy is not None and self.policy.keeps_base_gathered
        for unit in self.trainable if keeps_base else self.trainable + self.frozen:
            unit.reshard()


def shard_model(scorer: Any, units: Sequence[FsdpUnit], policy: FsdpPolicy, topology: Topology) -> FsdpUnits:
    assert topology.mesh is not None
    mesh = topology.mesh["replicate", "shard"] if topology.degrees.replicate > 1 else topology.mesh["shard"]
    offload = CPUOffloadPolicy(devices.can_pin(topology.device)) if policy.offloads else OffloadPolicy()
    mixed_precision = MixedPrecisionPolicy(policy.gather_dtype, policy.reduce_dtype, cast_forward_inputs=False)
    scalars = {parameter for parameter in scorer.parameters() if parameter.ndim == 0}  # FSDP cannot split these
    in_tower = set(scorer.vision.tower.parameters.values()) if scorer.vision else set()
    modules = dict(scorer.model.named_modules(remove_duplicate=False))
    embedding = scorer.transformer.get_input_embeddings()
    scorer.adapter_units = nn.ModuleList()
    live_units = FsdpUnits(policy)
    in_adapter_units: set[nn.Parameter] = set()
    for unit in units:
        module = scorer if unit.module is None else modules[unit.module]
        holders = [modules[name] for name in unit.holders]
        target = AdapterUnit(holders) if unit.holds_adapters else module
        held = {parameter for holder in holders for parameter in holder.parameters(recurse=False)}
        size = sum(p.numel() * (policy.gather_dtype if p.requires_grad else p.dtype).itemsize for p in held)
        with compat.sharding_integers(target, casts=unit.trains):
            sharded = fully_shard(
                target,
                mesh=mesh,
                reshard_after_forward=unit.reshards_after_forward,
                shard_placement_fn=lambda parameter: Shard(shard_dim(parameter, topology.degrees.shard)),
                mp_policy=mixed_precision if unit.trains else MixedPrecisionPolicy(cast_forward_inputs=False),
                offload_policy=offload,
                ignored_params=in_adapter_units | scalars | in_tower,
            )
        sharded.set_reshard_after_backward(not unit.stays_gathered, recurse=False)
        # The loss is already divided by the step's global count, so gradients are summed instead of averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if unit.trains:  # an expert may get tokens on one rank and not on another
            compat.reduce_unused_parameters(target, holders)
        if target is embedding:  # an embedding that has its own unit is frozen, so backward does not need it
            sharded.set_unshard_in_backward(False)
        if unit.holds_adapters:
            in_adapter_units |= set(target.parameters())
            scorer.adapter_units.append(target)
            wrap_forward(module, target if unit.adapter is None else partial(_if_in_use, live_units, target))
        if unit.reshards_after_forward:
            live_units.resharding.append(sharded)
        if not unit.stays_gathered:
            live_units.gathered_bytes[sharded] = size
        if unit.adapter is not None:
            live_units.adapter_of[sharded] = unit.adapter
        if unit.trains:
            live_units.trainable.append(sharded)
        else:
            live_units.frozen.append(sharded)
    return live_units


def _if_in_use(live_units: FsdpUnits, unit: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return unit(forward, *args, **kwargs) if live_units.is_in_use(unit) else forward(*args, **kwargs)


def shard_dim(parameter: nn.Parameter, shards: int) -> int:
    """The dimension to shard. FSDP pads dimension 0, which wastes memory if there are fewer experts than ranks."""
    has_uneven_experts = parameter.ndim > 2 and parameter.shape[0] % shards != 0
    return 1 if has_uneven_experts and parameter.shape[1] % shards == 0 else 0
