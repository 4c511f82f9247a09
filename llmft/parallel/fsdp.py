"""Applies a placement's FSDP2 units, in which each block's adapters are apart from its frozen weights.

Apart, the frozen base is never reduced and can stay gathered, while the adapters are gathered and reduced once a step.
"""

from collections.abc import Callable, Sequence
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

    FSDP gathers a unit when the unit is called. A list of the adapter layers themselves would miss those that are
    read rather than called (fused experts, embeddings, fused LoRA) or skipped (an expert with no tokens).
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, block_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return block_forward(*args, **kwargs)


@dataclass
class FsdpUnits:
    """The live units of this rank. Under DDP or in one process there are none."""

    policy: FsdpPolicy | None = None
    trainable: list[FSDPModule] = field(default_factory=list)
    frozen: list[FSDPModule] = field(default_factory=list)
    adapter_of: dict[FSDPModule, int] = field(default_factory=dict)
    """For the units that hold one of a job's several adapters."""
    adapters_in_use: tuple[int, ...] = ()

    def before_backward(self, is_last: bool) -> None:
        if self.policy is None:
            return
        for unit in self.trainable:
            if not self.is_in_use(unit):  # FSDP would reduce zeros for it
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
            own_units: list[Any] = [unit for unit, owner in self.adapter_of.items() if owner == adapter]
            parameters = [parameter for unit in own_units for parameter in unit.parameters()]
        for parameter in parameters:
            local(parameter).untyped_storage().resize_(0)

    def after_loading(self) -> None:
        """The shards have been overwritten, so every gathered copy is stale."""
        for unit in self.trainable + self.frozen:
            unit.reshard()

    def after_inference(self) -> None:
        """With no backward to free them, gathered copies would outlive the weights that they were made from."""
        keeps_base = self.policy is not None and self.policy.keeps_base_gathered
        for unit in self.trainable if keeps_base else self.trainable + self.frozen:
            unit.reshard()


def shard_model(scorer: Any, units: Sequence[FsdpUnit], policy: FsdpPolicy, topology: Topology) -> FsdpUnits:
    assert topology.mesh is not None
    mesh = topology.mesh["replicate", "shard"] if topology.degrees.replicate > 1 else topology.mesh["shard"]
    offload = CPUOffloadPolicy(devices.can_pin(topology.device)) if policy.offloads else OffloadPolicy()
    mixed = MixedPrecisionPolicy(policy.gather_dtype, policy.reduce_dtype, cast_forward_inputs=False)
    scalars = {parameter for parameter in scorer.parameters() if parameter.ndim == 0}  # FSDP cannot split these
    modules = dict(scorer.model.named_modules(remove_duplicate=False))
    embedding = scorer.transformer.get_input_embeddings()
    scorer.adapter_units = nn.ModuleList()
    live, in_adapter_units = FsdpUnits(policy), set[nn.Parameter]()
    for unit in units:
        module = scorer if unit.module is None else modules[unit.module]
        holders = [modules[name] for name in unit.holders]
        target = AdapterUnit(holders) if unit.holds_adapters else module
        with compat.sharding_integers(target, casts=unit.trains):
            sharded = fully_shard(
                target,
                mesh=mesh,
                reshard_after_forward=unit.reshards_after_forward,
                shard_placement_fn=lambda parameter: Shard(shard_dim(parameter, topology.degrees.shard)),
                mp_policy=mixed if unit.trains else MixedPrecisionPolicy(cast_forward_inputs=False),
                offload_policy=offload,
                ignored_params=in_adapter_units | scalars,
            )
        sharded.set_reshard_after_backward(not unit.stays_gathered, recurse=False)
        # The loss is already divided by the step's global count, so gradients are summed.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if unit.trains:  # an expert may get tokens on one rank and not on another
            compat.reduce_unused_parameters(target, holders)
        if target is embedding:  # it is frozen, so backward has no use for it
            sharded.set_unshard_in_backward(False)
        if unit.holds_adapters:
            in_adapter_units |= set(target.parameters())
            scorer.adapter_units.append(target)
            wrap_forward(module, target if unit.adapter is None else partial(_if_in_use, live, target))
        if unit.adapter is not None:
            live.adapter_of[sharded] = unit.adapter
        (live.trainable if unit.trains else live.frozen).append(sharded)
    return live


def _if_in_use(live: FsdpUnits, unit: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return unit(forward, *args, **kwargs) if live.is_in_use(unit) else forward(*args, **kwargs)


def shard_dim(parameter: nn.Parameter, shards: int) -> int:
    """There may be fewer fused experts than ranks, and FSDP pads the first dimension up to the ranks."""
    is_awkward = parameter.ndim > 2 and parameter.shape[0] % shards != 0
    return 1 if is_awkward and parameter.shape[1] % shards == 0 else 0
