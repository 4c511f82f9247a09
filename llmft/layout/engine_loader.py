"""Loads an engine with its weights, for `train`, `eval` and `generate`, and sets up its head and its sampler."""

import math
from dataclasses import replace

import torch

from llmft.config.parallel import Layout
from llmft.distributed.topology import Degrees, Topology
from llmft.engine import Engine
from llmft.engine.runner import Runner
from llmft.engine.sampling import CacheUse, Sampler, Sizes
from llmft.errors import LayoutError
from llmft.io import console
from llmft.io.progress import waiting_for
from llmft.layout.blueprint import Blueprint, Machine, PreparedModel, prepare_model
from llmft.layout.data_fit import original_length_of
from llmft.layout.memory import KEPT_WIDTHS, key_value_widths
from llmft.layout.model_spec import ModelSpec
from llmft.layout.parallelism import load_weights, parallelize
from llmft.layout.placer import place
from llmft.layout.teacher import about_the_teacher
from llmft.layout.trials import keys_that_split_the_model, prove_cache, prove_layout
from llmft.model.forward.heads import DistillationHead, Head, ScoreHead, TokenHead
from llmft.objectives.base import Objective
from llmft.types.microbatch import PackingRules

_LOGIT_COPIES = 12  # in the graphs of a few sizes, and while top_p sorts them


def load_engine(
    blueprint: Blueprint, machine: Machine, rules: PackingRules, topology: Topology
) -> tuple[PreparedModel, Engine]:
    """Checks the layout, builds the model in it, and fills this rank's part of the weights. It is collective."""
    spec = blueprint.spec
    prove_layout(spec.tiny, spec.shortcuts, spec.head_cost, machine.layout.tp_config.sequence_parallel, topology)
    model = prepare_model(blueprint, machine, with_weights=True)
    for notice in model.notices:
        console.notice(notice)
    adapters = blueprint.joint.adapters if blueprint.joint else []
    solo_names = [adapter.solo_names for adapter in adapters]
    placement = place(model, machine)
    engine = parallelize(model.scorer, model.splits, placement, rules, topology, spec.blocks_return_tuples, solo_names)
    assert model.initial_values is not None
    with waiting_for("loading the weights"):
        load_weights(engine, model.initial_values, [adapter.initial_values for adapter in adapters])
    return model, engine


def load_teacher(spec: ModelSpec, machine: Machine, rules: PackingRules, topology: Topology) -> Runner:
    with about_the_teacher():
        _, engine = load_engine(Blueprint(spec), machine, rules, topology)
        return engine.runner


def head_for(objective: Objective, teacher: Runner | None) -> Head:
    if objective.head_labels:
        return ScoreHead()
    if teacher and objective.teaching:
        return DistillationHead(teacher.hidden_states, teacher.units.after_inference, objective.teaching.reverses)
    return TokenHead(objective.sampling.temperature if objective.sampling else 1.0)


def find_cache_use(spec: ModelSpec, layout: Layout, topology: Topology) -> CacheUse | str:
    """Returns how the sampler can use the model's cache in this layout, or else why it cannot. It is collective."""
    if keys := _keys_that_rule_out_a_cache(topology.degrees):
        return f"{' and '.join(keys)} is above 1"
    restarts_at = original_length_of(spec.base.config)
    return prove_cache(spec.tiny, spec.shortcuts, layout.tp_config.sequence_parallel, topology, restarts_at)


def require_a_layout_that_samples(objective: Objective, degrees: Degrees) -> None:
    """Refuses to sample under a layout that has no key-value cache, since that is far too slow to train on."""
    if objective.sampling and (keys := _keys_that_rule_out_a_cache(degrees)):
        raise LayoutError(
            f"{' and '.join(keys)}: only 1 works, since objective {objective.name} samples from the model. "
            "Use fsdp_config or tp_config instead."
        )


def _keys_that_rule_out_a_cache(degrees: Degrees) -> list[str]:
    return keys_that_split_the_model(replace(degrees, tensor=1))


def make_sampler(engine: Engine, spec: ModelSpec, use: CacheUse | None, compiles: bool = False) -> Sampler:
    config = spec.base.config.get_text_config()
    placement = engine.placement
    hidden_bytes = placement.hidden_size * placement.dtype.itemsize
    cached_widths = placement.block_count * key_value_widths(config) / placement.degrees.tensor
    sizes = Sizes(
        cached_token=max(math.ceil(cached_widths * hidden_bytes), 1),
        prompt_token=KEPT_WIDTHS * hidden_bytes,  # only one block's activations exist at a time
        logits=_LOGIT_COPIES * spec.vocab_size * torch.float32.itemsize,
    )
    return Sampler(engine, use, sizes, compiles)
