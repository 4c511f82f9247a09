"""Decides a model's placement: pipeline stages, FSDP's units, and when those are gathered and reduced.

All of it follows from sizes, never from the memory that happens to be free, so that a resumed run decides the same.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import torch
from torch import nn

from llmft.config.parallel import Fsdp, MixedPrecision
from llmft.distributed import device as devices
from llmft.distributed.placement import FsdpPolicy, FsdpUnit, Placement, Stage
from llmft.layout.blueprint import Machine, PreparedModel
from llmft.layout.stages import embedding_and_head, modules_of, place_stages
from llmft.model.adapters.multi_lora import adapter_in
from llmft.model.forward.scorer import Scorer
from llmft.model.loading.structure import block_list, is_within

_BASE_SHARE = 0.3  # of a GPU; a frozen base that takes no more clearly fits, and stays gathered
_TRAINABLE_SHARE = 0.1  # of a GPU; unsharded trainable weights and gradients that take no more are kept through a step
_TRAINABLE_BYTES_ON_CPU = 256 << 20


def place(model: PreparedModel, machine: Machine) -> Placement:
    """Decides everything that does not depend on the data. `memory.fit_to_memory` adds the rest."""
    layout = machine.layout
    config = layout.fsdp_config
    has_frozen_base = model.spec.lora is not None or not model.trainable_shapes
    placement = replace(
        place_stages(model.scorer, machine.degrees, model.spec.head_cost, layout.tp_config.sequence_parallel),
        dtype=machine.dtype,
        hidden_dtype=machine.dtype if has_frozen_base else torch.float32,  # the dtype of the embedding's output
        fuses_kernels=model.fuses_kernels,
        compiles=layout.compile,
        offloads_activations=bool(config and config.activation_cpu_offload),
    )
    if not (config and (machine.degrees.shard > 1 or config.cpu_offload)):
        return placement

    by_name = dict(model.scorer.model.named_parameters(remove_duplicate=False))
    by_stage = [[by_name[name] for name in stage.parameters] for stage in placement.stages]
    policy = _fsdp_policy(config, by_stage, machine, has_frozen_base)
    if machine.forced and machine.forced.fsdp:
        policy = replace(machine.forced.fsdp, gather_dtype=policy.gather_dtype, reduce_dtype=policy.reduce_dtype)
    reshards = config.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD")
    stages = [
        replace(stage, units=_fsdp_units(model.scorer, stage, policy, reshards, has_frozen_base))
        for stage in placement.stages
    ]
    return replace(placement, fsdp=policy, stages=tuple(stages))


def keeps_base_gathered(config: Fsdp, frozen_bytes: float, memory: int | None) -> bool:
    if config.keep_base_gathered != "auto":
        return config.keep_base_gathered
    return memory is not None and frozen_bytes <= _BASE_SHARE * memory and not config.cpu_offload


def _fsdp_policy(
    config: Fsdp, by_stage: list[list[nn.Parameter]], machine: Machine, has_frozen_base: bool
) -> FsdpPolicy:
    mode = config.mixed_precision
    if isinstance(mode, MixedPrecision):
        gather, reduce = (devices.DTYPES[name or "fp32"] for name in (mode.param_dtype, mode.reduce_dtype))
    else:
        gather = torch.float32 if mode == "FULL" else machine.dtype
        reduce = machine.dtype if mode == "PURE" else torch.float32
    # Adapters are small, so they are gathered in the reduction's dtype, which lets the reduction wait.
    if has_frozen_base:
        gather = reduce

    frozen_bytes = max(sum(p.nbytes for p in parameters if not p.requires_grad) for parameters in by_stage)
    trainable_bytes = max(sum(p.nbytes for p in parameters if p.requires_grad) for parameters in by_stage)
    budget = _TRAINABLE_SHARE * machine.memory if machine.memory else _TRAINABLE_BYTES_ON_CPU
    # Gradients that wait for the step's end accumulate in the reduction's dtype, and 16 bits would lose small terms.
    may_wait = reduce == torch.float32
    return FsdpPolicy(
        gather_dtype=gather,
        reduce_dtype=reduce,
        offloads=config.cpu_offload,
        keeps_base_gathered=has_frozen_base and keeps_base_gathered(config, frozen_bytes, machine.memory),
        # FSDP cannot reduce gradients that it has accumulated in one dtype together with an unused weight's in another.
        reduces_once=may_wait and gather == reduce and 2 * trainable_bytes <= budget,
        sums_replicas_once=may_wait,
    )


def _fsdp_units(
    scorer: Scorer, stage: Stage, policy: FsdpPolicy, reshards: bool, has_frozen_base: bool
) -> tuple[FsdpUnit, ...]:
    """Each block, and then the rest of the model, gets one unit for each adapter and one for its other weights."""
    in_tower = scorer.vision.tower.parts.modules if scorer.vision else ()  # it is never sharded
    modules = {name: module for name, module in modules_of(scorer, stage).items() if not is_within(name, in_tower)}
    names = {module: name for name, module in reversed(modules.items())}
    uses = Counter(parameter for module in modules.values() for parameter in module.parameters(recurse=False))

    def units_of(outer: nn.Module | None, members: list[nn.Module]) -> list[FsdpUnit]:
        holders = [member for member in members if any(True for _ in member.parameters(recurse=False))]
        adapters = [holder for holder in holders if has_frozen_base and _is_trainable_leaf(holder)]
        others = [holder for holder in holders if holder not in adapters]
        by_adapter = defaultdict(list)
        for holder in adapters:
            by_adapter[adapter_in(names[holder])].append(holder)
        adapter_units = [unit(outer, group, holds_adapters=True) for group in by_adapter.values()]
        return [*adapter_units, unit(outer, others, holds_adapters=False)]

    def unit(outer: nn.Module | None, holders: list[nn.Module], holds_adapters: bool) -> FsdpUnit:
        trains = any(p.requires_grad for holder in holders for p in holder.parameters(recurse=False))
        stays_gathered = policy.keeps_base_gathered and not trains
        is_held = stays_gathered or (holds_adapters and policy.reduces_once)
        return FsdpUnit(
            module=None if outer is None else names[outer],
            holders=tuple(names[holder] for holder in holders),
            holds_adapters=holds_adapters,
            trains=trains,
            # The outermost unit holds the head, where backward starts, so it is not resharded after forward.
            reshards_after_forward=reshards and outer is not None and not is_held,
            stays_gathered=stays_gathered,
            adapter=adapter_in(names[holders[0]]) if holds_adapters else None,
        )

    blocks = block_list(scorer.transformer)
    embedding, _ = embedding_and_head(scorer)
    candidates = [blocks[index] for index in stage.blocks]
    # A frozen embedding is needed for one look-up, so it need not stay gathered with the head.
    if stage.holds_embedding and not any(parameter.requires_grad for parameter in embedding.parameters()):
        candidates.insert(0, embedding)
    # A parameter belongs to one unit, so whatever shares weights with another part stays with the rest.
    separate = [module for module in candidates if all(uses[parameter] == 1 for parameter in module.parameters())]
    in_separate_units = {member for module in separate for member in module.modules()}
    rest = [module for module in dict.fromkeys(modules.values()) if module not in in_separate_units]
    units = []
    for module in separate:
        units += units_of(module, list(module.modules()))
    return (*units, *units_of(None, rest))


def _is_trainable_leaf(module: nn.Module) -> bool:
    direct = list(module.parameters(recurse=False))
    return len(direct) == len(list(module.parameters())) and all(parameter.requires_grad for parameter in direct)
