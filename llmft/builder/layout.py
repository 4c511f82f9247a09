"""Applies the recipe's layout to a model, and proves on the model's twin that the layout keeps its results."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from llmft import device as devices
from llmft.config.recipe import Recipe
from llmft.errors import LayoutError
from llmft.microbatch import PackingRules
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.forward.speedups import attention_that_keeps_scores
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import block_list
from llmft.model.probing.tiny_model import TinyModel, quietly, twin_shortcuts
from llmft.parallel import blocks as each_block
from llmft.parallel import pipeline, tensor
from llmft.parallel.fsdp import Sharding, shard_model
from llmft.parallel.offloading import offload_activations
from llmft.parallel.parameters import LocalParameters
from llmft.parallel.passes import Passes
from llmft.parallel.wrapping import wrap_forward
from llmft.topology import Degrees, Topology


@dataclass(frozen=True)
class _Parts:
    blocks: list[torch.nn.Module]
    splits: dict[str, tensor.Split]
    stage: pipeline.Stage | None


def parallelize(
    scorer: Scorer, twin: TinyModel | None, head_cost: float, recipe: Recipe, topology: Topology, dtype: torch.dtype
) -> tuple[Passes, LocalParameters, each_block.Recomputation]:
    """Pipeline split, tensor parallelism, compilation, recomputation, offload and FSDP, in that order, all on meta.

    No block is recomputed yet: how many must be is found out once the weights are there.
    """
    fsdp = recipe.fsdp_config
    for layer in attention_that_keeps_scores(scorer.transformer, scorer.shortcuts, topology.device.type == "cuda"):
        each_block.recompute_in_backward(layer)
    parts = _split(scorer, twin, head_cost, recipe, topology)
    for block in parts.blocks if recipe.compile else ():
        each_block.compile_block(block)
    recomputation = each_block.Recomputation(parts.blocks, kept=len(parts.blocks))
    if fsdp and fsdp.activation_cpu_offload:
        offload_activations(parts.blocks)
    sharding = Sharding()
    if fsdp and (topology.degrees.shard > 1 or fsdp.cpu_offload):
        embedding = scorer.transformer.get_input_embeddings()
        sharding = shard_model(scorer, embedding, parts.blocks, fsdp, topology, dtype, recipe.model.uses_lora)

    shared = parts.stage.on_every_stage if parts.stage else set()
    parameters = LocalParameters(dict(scorer.model.named_parameters()), parts.splits, shared, topology)
    hidden_dtype = dtype if recipe.model.uses_lora else torch.float32
    return _passes(scorer, parts, topology, dtype, sharding, hidden_dtype), parameters, recomputation


def check_layout_is_possible(recipe: Recipe, base: Base, transformer: torch.nn.Module, degrees: Degrees) -> None:
    if degrees.tensor > 1:
        tensor.check_plan(transformer)
        tensor.check_heads(base.config, degrees.tensor)
    if degrees.pipeline > 1:
        pipeline.check_depth(len(block_list(transformer)), degrees.pipeline)
        if recipe.model.router_aux_loss_coef:
            raise LayoutError(f"{pipeline.KEY}: only 1 works with model.router_aux_loss_coef. Remove one of the two.")


def prove_layout(
    twin: TinyModel | None, shortcuts: Shortcuts, head_cost: float, recipe: Recipe, topology: Topology
) -> None:
    """Tensor and pipeline parallelism reach into the model, so the twin runs under them first. Collective."""
    degrees = topology.degrees
    keys = [key for key, degree in ((tensor.KEY, degrees.tensor), (pipeline.KEY, degrees.pipeline)) if degree > 1]
    if not keys:
        return
    refusal = f"{' and '.join(keys)}: only 1 works for this model, since a tiny copy of it"
    if twin is None:
        raise LayoutError(f"{refusal} could not be made to try the layout on. Use fsdp_config instead.")
    microbatch = twin.microbatch(PackingRules(packed=shortcuts.packs, length_multiple=8 * degrees.tensor))
    found: list[Tensor] = []
    try:
        with quietly(), devices.exact_fp32():
            scorer = twin.scorer(twin_shortcuts(twin, shortcuts)).to(topology.device)
            parts = _split(scorer, twin, head_cost, recipe, topology)
            passes = _passes(scorer, parts, topology, torch.float32, Sharding())
            passes.infer([microbatch], lambda _, scores: found.append(scores.log_probs.cpu()))
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, KeyError) as error:
        if isinstance(error, torch.distributed.DistError) or devices.is_out_of_memory(error):  # not the model's fault
            raise
        problem = str(error).partition("\n")[0]
        raise LayoutError(f"{refusal} fails when split ({problem:.150}). Use fsdp_config instead.") from error
    if not all(topology.channel.gather(all(twin.agrees(microbatch, log_probs) for log_probs in found))):
        raise LayoutError(f"{refusal} gives other results when split. Use fsdp_config instead.")


def _split(scorer: Scorer, twin: TinyModel | None, head_cost: float, recipe: Recipe, topology: Topology) -> _Parts:
    all_blocks = block_list(scorer.transformer)
    blocks, stage, splits = list(all_blocks), None, {}
    if topology.degrees.pipeline > 1:
        returns_tuple = bool(twin and twin.blocks_return_tuples)
        stage = pipeline.cut_stage(scorer.model, scorer.transformer, all_blocks, topology, returns_tuple, head_cost)
        wrap_forward(scorer, partial(pipeline.end_with_stage, stage))
        blocks = stage.blocks
    if topology.mesh is not None and topology.degrees.tensor > 1:
        mesh = topology.mesh["tensor"]
        shrunk = tensor.split_layers(scorer.transformer, blocks, mesh, recipe.tp_config.sequence_parallel)
        splits = {name: shrunk[parameter] for name, parameter in scorer.model.named_parameters() if parameter in shrunk}
        scorer.divide_rows = partial(tensor.divide_rows, mesh)
    return _Parts(blocks, splits, stage)


def _passes(
    scorer: Scorer,
    parts: _Parts,
    topology: Topology,
    dtype: torch.dtype,
    sharding: Sharding,
    hidden_dtype: torch.dtype = torch.float32,
) -> Passes:
    if parts.stage is None:
        return Passes(scorer, topology, dtype, sharding)
    return pipeline.PipelinePasses(scorer, topology, dtype, sharding, parts.stage, hidden_dtype)
