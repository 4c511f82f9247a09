"""FSDP2, with each block's adapters in a unit of their own.

Apart, the frozen base is never reduced and can stay gathered, while the adapters are gathered and reduced once a step.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from llmft import compat
from llmft import device as devices
from llmft.config.parallel import Fsdp, MixedPrecision
from llmft.parallel.wrapping import wrap_forward
from llmft.topology import Topology

_BASE_SHARE = 0.3  # of a GPU, for the gathered base to count as clearly fitting
_TRAINABLE_SHARE = 0.1  # of a GPU, for whole trainable weights and gradients to be kept through a step
_TRAINABLE_BYTES_ON_CPU = 256 << 20


class AdapterUnit(nn.Module):
    """Holds the adapters that already sit inside a block, and runs around that block.

    FSDP gathers a unit when the unit is called. A list of the adapter layers themselves would miss those that are
    read rather than called (fused experts, embeddings, the fused product) or skipped (an expert with no tokens).
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, block_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return block_forward(*args, **kwargs)


@dataclass
class Sharding:
    """With no units, this is DDP or a single process."""

    trainable_units: list[FSDPModule] = field(default_factory=list)
    frozen_units: list[FSDPModule] = field(default_factory=list)
    keeps_base_gathered: bool = False
    reduces_once: bool = False
    """Whole gradients add up through a step, and are reduced after its last microbatch."""
    sums_replicas_once: bool = False
    """Each microbatch's gradients are reduced over the shards, but only the step's sum over the replicas."""

    def before_backward(self, is_last: bool) -> None:
        for unit in self.trainable_units:
            if self.reduces_once:
                unit.set_requires_gradient_sync(is_last, recurse=False)
                unit.set_reshard_after_backward(is_last, recurse=False)
            elif self.sums_replicas_once:
                unit.set_requires_all_reduce(is_last, recurse=False)

    def after_loading(self) -> None:
        """The shards have been overwritten, so every gathered copy is stale."""
        for unit in self.trainable_units + self.frozen_units:
            unit.reshard()

    def after_inference(self) -> None:
        """With no backward to free them, gathered copies would outlive the weights that they were made from."""
        for unit in self.trainable_units + ([] if self.keeps_base_gathered else self.frozen_units):
            unit.reshard()


def shard_model(
    root: nn.Module,
    embedding: nn.Module,
    blocks: list[nn.Module],
    config: Fsdp,
    topology: Topology,
    dtype: torch.dtype,
    has_adapters: bool,
) -> Sharding:
    assert topology.mesh is not None
    mesh = topology.mesh["replicate", "shard"] if topology.degrees.replicate > 1 else topology.mesh["shard"]
    offload = CPUOffloadPolicy(devices.can_pin(topology.device)) if config.cpu_offload else OffloadPolicy()
    reshards = config.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD")
    sharding = choose_sharding(root, config, devices.dedicated_memory(topology.device), dtype, has_adapters)
    scalars = {parameter for parameter in root.parameters() if parameter.ndim == 0}  # FSDP cannot split these

    def make_unit(module: nn.Module, holders: list[nn.Module], elsewhere: set[nn.Parameter], is_outer: bool) -> None:
        """`holders` are the modules whose own parameters go in the unit."""
        trains = any(parameter.requires_grad for parameter in _own_parameters(holders))
        stays = sharding.keeps_base_gathered and not trains
        is_held = stays or (trains and sharding.reduces_once and isinstance(module, AdapterUnit))
        unit = fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=reshards and not is_outer and not is_held,
            shard_placement_fn=lambda parameter: placement(parameter, topology.degrees.shard),
            mp_policy=precision_policy(config, dtype, has_adapters)
            if trains
            else MixedPrecisionPolicy(cast_forward_inputs=False),
            offload_policy=offload,
            ignored_params=elsewhere | scalars,
        )
        unit.set_reshard_after_backward(not stays, recurse=False)
        # The loss is already divided by the step's global count, so gradients are summed.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if trains:  # an expert may get tokens on one rank and not on another
            compat.reduce_unused_parameters(module, holders)
        (sharding.trainable_units if trains else sharding.frozen_units).append(unit)

    apart = [embedding] if stands_apart(embedding, root) else []
    own_blocks = apart + _sharing_nothing(root, blocks)
    in_blocks = {module for block in own_blocks for module in block.modules()}
    outside = [module for module in root.modules() if module not in in_blocks]
    root.adapter_units = nn.ModuleList()
    for module, members in [*((block, list(block.modules())) for block in own_blocks), (root, outside)]:
        layers = [member for member in members if is_trainable_leaf(member)] if has_adapters else []
        adapters = AdapterUnit(layers)
        if layers:
            make_unit(adapters, layers, set(), is_outer=module is root)
            root.adapter_units.append(adapters)
            wrap_forward(module, adapters)
        elsewhere = set(adapters.parameters())
        holders = [member for member in members if elsewhere.isdisjoint(member.parameters(recurse=False))]
        make_unit(module, holders, elsewhere, module is root)
    for module in apart:
        cast(FSDPModule, module).set_unshard_in_backward(False)
    return sharding


def stands_apart(embedding: nn.Module, root: nn.Module) -> bool:
    """A frozen, untied embedding is needed for one look-up, so it need not stay gathered with the head."""
    parameters = list(embedding.parameters())
    return bool(parameters and _sharing_nothing(root, [embedding])) and not any(p.requires_grad for p in parameters)


def choose_sharding(
    root: nn.Module, config: Fsdp, memory: int | None, dtype: torch.dtype, has_adapters: bool
) -> Sharding:
    """From sizes alone, never from the memory that happens to be free, so that a resumed run chooses the same."""
    frozen = sum(parameter.nbytes for parameter in root.parameters() if not parameter.requires_grad)
    trainable = sum(parameter.nbytes for parameter in root.parameters() if parameter.requires_grad)
    clearly_fits = memory is not None and frozen <= _BASE_SHARE * memory and not config.cpu_offload
    keeps = clearly_fits if config.keep_base_gathered == "auto" else config.keep_base_gathered
    budget = _TRAINABLE_SHARE * memory if memory else _TRAINABLE_BYTES_ON_CPU
    policy = precision_policy(config, dtype, has_adapters)
    # Gradients that wait for the step's end add up in the type of the reduction, and 16 bits would lose small terms.
    may_wait = policy.reduce_dtype == torch.float32
    # FSDP cannot reduce gradients that it has accumulated in one type together with an unused weight's in another.
    reduces_once = may_wait and policy.param_dtype == policy.reduce_dtype and 2 * trainable <= budget
    return Sharding(
        keeps_base_gathered=bool(keeps) and has_adapters, reduces_once=reduces_once, sums_replicas_once=may_wait
    )


def _sharing_nothing(root: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """A parameter belongs to one unit, so blocks that share weights with other parts stay in the root's."""
    uses = Counter(parameter for _, parameter in root.named_parameters(remove_duplicate=False))
    return [block for block in blocks if all(uses[parameter] == 1 for parameter in block.parameters())]


def _own_parameters(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return [parameter for module in modules for parameter in module.parameters(recurse=False)]


def is_trainable_leaf(module: nn.Module) -> bool:
    own = _own_parameters([module])
    return bool(own) and len(own) == len(list(module.parameters())) and all(p.requires_grad for p in own)


def placement(parameter: nn.Parameter, shards: int) -> Shard:
    """There may be fewer fused experts than ranks, and FSDP pads the first dimension up to the ranks."""
    is_awkward = parameter.ndim > 2 and parameter.shape[0] % shards != 0
    return Shard(1) if is_awkward and parameter.shape[1] % shards == 0 else Shard(0)


def precision_policy(config: Fsdp, dtype: torch.dtype, has_adapters: bool) -> MixedPrecisionPolicy:
    """Adapters are small, so they are gathered in the type of their gradients' sum, which lets it wait for the step."""
    mode = config.mixed_precision
    if isinstance(mode, MixedPrecision):
        gathered, reduced = (devices.DTYPES[name or "fp32"] for name in (mode.param_dtype, mode.reduce_dtype))
    else:
        gathered, reduced = torch.float32 if mode == "FULL" else dtype, dtype if mode == "PURE" else torch.float32
    return MixedPrecisionPolicy(reduced if has_adapters else gathered, reduced, cast_forward_inputs=False)
