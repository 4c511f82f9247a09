"""Tries each shortcut, and the layout, on a tiny copy of the model against that copy's own forward."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from llmft import device as devices
from llmft.builder.parallelizing import parallelize, split_layers, unsplit_engine
from llmft.builder.stages import place_stages
from llmft.engine.packing import pack
from llmft.errors import LayoutError
from llmft.microbatch import PackingRules
from llmft.model.forward.attention import PACKED
from llmft.model.forward.scorer import Shortcuts
from llmft.model.forward.tiles import MlpTiles
from llmft.model.loading.structure import block_list
from llmft.model.probing.head_transform import measure_head
from llmft.model.probing.tiny_model import TinyModel, quietly
from llmft.parallel import context, pipeline, tensor
from llmft.topology import Degrees, Topology


def prove_shortcuts(config: PreTrainedConfig, tiny: TinyModel | None) -> tuple[Shortcuts, list[str]]:
    """The shortcuts that hold, and a notice for each one that does not."""
    kind = config.model_type
    if tiny is None:
        notice = f"no shortcut could be tried on this {kind} model: it runs padded, with full logits"
        return Shortcuts("eager"), [notice]
    # The head's scale may depend on the sizes that shrinking changes, so the real model's is measured too.
    head = measure_head(config, tiny)
    tiny_head = measure_head(tiny.config, tiny) if head else None
    mixers, attentions = tiny.observed.mixers, tiny.observed.attentions
    found = Shortcuts(PACKED, tiny_head, replaces_layers=True, mixers=mixers)
    if not _matches(tiny, found):  # add them one by one
        fastest_first = [
            Shortcuts(PACKED, mixers=mixers),
            # An attention layer may go by a token's place in the row, as Llama 4's does, or have a convolution inside.
            Shortcuts(PACKED, mixers=mixers | attentions),
            Shortcuts("sdpa", mixers=mixers),
        ]
        tried = dict.fromkeys(fastest_first)
        found = next((shortcuts for shortcuts in tried if _matches(tiny, shortcuts)), Shortcuts("eager", mixers=mixers))
        if tiny_head and _matches(tiny, replace(found, head=tiny_head)):
            found = replace(found, head=tiny_head)
        if _matches(tiny, replace(found, replaces_layers=True)):
            found = replace(found, replaces_layers=True)
    notices = []
    if not found.packs:
        notices.append(f"this {kind} model cannot keep packed examples apart, so it runs on padded rows")
    if not found.head:
        notices.append(f"this {kind} model's output head cannot run in chunks, so its full logits take memory")
    if not found.replaces_layers:
        notices.append(f"this {kind} model's layers run as transformers has them, without fused kernels")
    return replace(found, head=head if found.head else None), notices


def _matches(tiny: TinyModel, shortcuts: Shortcuts) -> bool:
    rules = PackingRules(packed=shortcuts.packs, length_multiple=8)
    try:
        with quietly():
            engine = unsplit_engine(tiny.scorer(shortcuts), rules, torch.device("cpu"))
            return tiny.matches(engine.score([tiny.example]))
    except Exception:  # the model's code does not take this path
        return False


def prove_tiles(tiny: TinyModel | None, shortcuts: Shortcuts) -> bool:
    """Whether the model has MLPs that can run on a part of the tokens at a time."""
    if tiny is None:
        return False
    try:
        with quietly():
            scorer = tiny.scorer(replace(shortcuts, head=None))
            tiles = MlpTiles(scorer.transformer)
            tiles.count = 3
            engine = unsplit_engine(scorer, PackingRules(packed=shortcuts.packs), torch.device("cpu"))
            return bool(tiles.layers) and tiny.matches(engine.score([tiny.example]))
    except Exception:  # the model's code does not take this path
        return False


def keys_that_split_the_model(degrees: Degrees) -> list[str]:
    by_key = {tensor.KEY: degrees.tensor, pipeline.KEY: degrees.pipeline, context.KEY: degrees.context}
    return [key for key, degree in by_key.items() if degree > 1]


def prove_layout(
    tiny: TinyModel | None, shortcuts: Shortcuts, head_cost: float, sequence_parallel: bool, topology: Topology
) -> None:
    """Some layouts reach into the model, so its tiny copy runs under them first. Collective."""
    degrees = topology.degrees
    if not (keys := keys_that_split_the_model(degrees)):
        return
    refusal = f"{' and '.join(keys)}: only 1 works for this model, since a tiny copy of it"
    if tiny is None:
        raise LayoutError(f"{refusal} could not be made to try the layout on. Use fsdp_config instead.")
    rules = PackingRules(packed=shortcuts.packs, length_multiple=8 * degrees.head_splits)
    fix = (
        "Try it without tp_config.sequence_parallel, or use fsdp_config."
        if sequence_parallel
        else "Use fsdp_config instead."
    )
    own_shortcuts = replace(shortcuts, head=measure_head(tiny.config, tiny) if shortcuts.head else None)
    if degrees.pipeline > 1:
        own_problem = _problem_of_stage(tiny, own_shortcuts, rules, head_cost, topology)
        if problem := next(filter(None, topology.channel.gather(own_problem)), None):
            raise LayoutError(f"{refusal} fails when split ({problem:.150}). Use fsdp_config instead.")
    try:
        with quietly(), devices.exact_fp32():
            scorer = tiny.scorer(own_shortcuts).to(topology.device)
            splits = split_layers(scorer, topology.tensor_mesh, sequence_parallel)
            placement = place_stages(scorer, degrees, head_cost, sequence_parallel)
            engine = parallelize(scorer, splits, placement, rules, topology, tiny.observed.blocks_return_tuples)
            scores = engine.score([tiny.example])
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError, KeyError) as error:
        if isinstance(error, torch.distributed.DistError) or devices.is_out_of_memory(error):  # not the model's fault
            raise
        problem = str(error).partition("\n")[0]
        raise LayoutError(f"{refusal} fails when split ({problem:.150}). {fix}") from error
    if not tiny.matches(scores):
        raise LayoutError(f"{refusal} gives other results when split. {fix}")


def _problem_of_stage(
    tiny: TinyModel, shortcuts: Shortcuts, rules: PackingRules, head_cost: float, topology: Topology
) -> str | None:
    """Runs this rank's stage alone. If it first failed inside the pipeline, the other stages would wait for it."""
    microbatch = pack([tiny.example.sequences], [0], rules)
    try:
        with quietly(), torch.no_grad():
            scorer = tiny.scorer(shortcuts)
            placement = place_stages(scorer, topology.degrees, head_cost, sequence_parallel=False)
            stage, blocks = placement.stages[topology.index("pipeline")], block_list(scorer.transformer)
            stage_input = pipeline.cut_to_stage(scorer, blocks, stage, tiny.observed.blocks_return_tuples)
            stage_input.hidden = received = torch.ones(*microbatch.input_ids.shape, placement.hidden_size)
            output = scorer(microbatch)
    except Exception as error:
        return f"a stage needs more from the one before than its hidden states: {type(error).__name__}"
    is_wider = isinstance(output, torch.Tensor) and output.shape != received.shape
    return "its blocks pass on several streams of hidden states" if is_wider else None
