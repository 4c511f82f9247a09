"""Applies a placement to a model, which gives an engine, and loads this rank's part of the weights into it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from llmft.distributed.placement import Placement
from llmft.distributed.topology import Topology
from llmft.engine import Engine
from llmft.engine.pipeline_runner import PipelineRunner
from llmft.engine.runner import Runner
from llmft.model.adapters.multi_lora import adapter_in
from llmft.model.forward.scorer import Scorer
from llmft.model.loading.initial_values import InitialValues
from llmft.model.loading.structure import block_list
from llmft.parallel import pipeline, tensor
from llmft.parallel.blocks import Recomputation, compile_block
from llmft.parallel.context import Ulysses
from llmft.parallel.fsdp import FsdpUnits, shard_model
from llmft.parallel.offload import offload_activations
from llmft.parallel.parameters import LocalParameters, local
from llmft.types.microbatch import PackingRules


def split_layers(scorer: Scorer, mesh: DeviceMesh | None, sequence_parallel: bool) -> dict[str, tensor.Split]:
    """Applies tensor parallelism. This comes before the placement, which depends on the sizes that a rank holds."""
    if mesh is None:
        return {}
    blocks = list(block_list(scorer.transformer))
    splits = tensor.split_layers(scorer.transformer, blocks, scorer.shortcuts.mixers, mesh, sequence_parallel)
    scorer.divide_rows = partial(tensor.divide_rows, mesh)
    return {name: splits[parameter] for name, parameter in scorer.model.named_parameters() if parameter in splits}


def parallelize(
    scorer: Scorer,
    splits: dict[str, tensor.Split],
    placement: Placement,
    rules: PackingRules,
    topology: Topology,
    blocks_return_tuples: bool,
    solo_names: Sequence[dict[str, str]] = (),
) -> Engine:
    """Applies the pipeline split, sequence parallelism, compilation, recomputation, offloading and FSDP, in that order.

    Each wraps the ones before it. In a job, `solo_names` has the names of each adapter's parameters in its checkpoints.
    """
    stage = placement.stages[topology.index("pipeline")]
    all_blocks = block_list(scorer.transformer)
    blocks: list[nn.Module] = [all_blocks[index] for index in stage.blocks]
    if topology.context_group:
        scorer.context_ranks = Ulysses(topology.context_group, topology.context_rank, topology.degrees.context)
    stage_input = None
    if len(placement.stages) > 1:
        stage_input = pipeline.cut_to_stage(scorer, all_blocks, stage, blocks_return_tuples)
    if placement.sequence_parallel and topology.mesh is not None:
        tensor.split_sequence_through(blocks, topology.mesh["tensor"])
        if scorer.switch:
            scorer.switch.sequence_part = topology.index("tensor"), topology.degrees.tensor
    if placement.compiles:
        for block in blocks:
            compile_block(block)
    recomputation = Recomputation(blocks, len(placement.recomputed_blocks(stage)))
    if placement.offloads_activations:
        offload_activations(blocks)
    units = shard_model(scorer, stage.units, placement.fsdp, topology) if placement.fsdp else FsdpUnits()

    runner = Runner(scorer, topology, placement.dtype, units)
    if stage_input:
        runner = PipelineRunner(scorer, topology, placement, units, stage_input)
    runner.compiles_blocks = placement.compiles
    parameters = LocalParameters(dict(scorer.model.named_parameters()), splits, set(placement.on_every_stage), topology)
    by_adapter = tuple(map(parameters.renamed, solo_names))
    return Engine(scorer, runner, parameters, placement, rules, recomputation, by_adapter)


def unsplit_engine(scorer: Scorer, rules: PackingRules, device: torch.device) -> Engine:
    """Makes an engine that scores with a whole, already loaded model, in this process and in the model's dtype."""
    topology = Topology(device=device)
    parameters = LocalParameters(dict(scorer.model.named_parameters()), {}, set(), topology)
    runner = Runner(scorer, topology, torch.float32, FsdpUnits())
    return Engine(scorer, runner, parameters, Placement(topology.degrees, stages=()), rules)


def load_weights(engine: Engine, values: InitialValues, by_adapter: Sequence[InitialValues | None]) -> None:
    """Allocates and fills this rank's part of the weights. It is collective.

    With several adapters, `values` fills only the base, and `by_adapter` starts each adapter as in its solo run.
    """
    parameters = engine.parameters
    model = engine.scorer.model
    device = engine.topology.device
    parameters.allocate(offloads=bool(engine.placement.fsdp and engine.placement.fsdp.offloads))
    values.fill({name: parameters.shard(name) for name in parameters.by_name if adapter_in(name) is None}, device)
    for adapter, adapter_values in zip(engine.by_adapter, by_adapter, strict=False):
        assert adapter_values is not None
        adapter_values.fill({name: adapter.shard(name) for name in adapter.by_name}, device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    unfilled = [name for name, value in (*model.named_parameters(), *model.named_buffers()) if local(value).is_meta]
    assert not unfilled, f"still on meta: {unfilled}"
    # Ranks download and read at different speeds. They wait here, so that the delay is not taken for a hung step.
    engine.topology.channel.barrier()
