"""Parity checks: each optimisation and each layout runs on a tiny copy of the model, and must match its plain forward.

An optimisation that fails its check is left out. A layout that fails is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from transformers import LlamaConfig, PreTrainedConfig

from llmft.distributed import device as devices
from llmft.distributed.topology import Degrees, Topology
from llmft.engine import Engine
from llmft.engine.packing import pack
from llmft.engine.sampling import CacheUse, Decoding, KeptCache, Request, Sampler, Sizes
from llmft.errors import LayoutError, ModelError
from llmft.io import console
from llmft.layout.parallelism import parallelize, split_layers, unsplit_engine
from llmft.layout.stages import place_stages
from llmft.model.forward.attention import PACKED
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.forward.tiles import MlpTiles
from llmft.model.loading.structure import block_list
from llmft.model.probing.head_transform import measure_head
from llmft.model.probing.tiny_model import TinyModel, quietly
from llmft.parallel import context, pipeline, tensor
from llmft.types.examples import Tokens
from llmft.types.microbatch import PackingRules

_CPU = torch.device("cpu")

Trial = Callable[[TinyModel], bool]
"""One parity check. It runs on a tiny model, and returns whether the results match that model's plain forward."""


@dataclass(frozen=True)
class Outcome:
    problem: str | None
    """Why the check failed, or None if it passed."""

    def __bool__(self) -> bool:
        return self.problem is None


def run_trial(subject: str, trial: Trial, tiny: TinyModel) -> Outcome:
    """Runs a parity check, which `subject` names in messages. This is collective if the check is.

    A model's code may fail in any way on a path that it was not written for, so the kind of error does not show whose
    fault it is. Everything works on a plain Llama, so a check that fails there too has found a bug in llmft.
    """
    outcome = _attempt(trial, tiny)
    if not outcome and not (control := _attempt(trial, plain_llama(tiny.head_splits))):
        console.warn(
            f"the check of {subject} also fails on a plain Llama ({control.problem}). That is a bug in llmft, and no "
            "fault of this model. Please report it, with the output of `llmft doctor`"
        )
    return outcome


def _attempt(trial: Trial, tiny: TinyModel) -> Outcome:
    try:
        with quietly():
            return Outcome(None if trial(tiny) else "it gives other results")
    except LayoutError:
        raise
    except Exception as error:
        if isinstance(error, torch.distributed.DistError) or devices.is_out_of_memory(error):
            raise  # a fault of the hardware or the network says nothing about the model
        first_line = str(error).partition("\n")[0]
        return Outcome(f"{type(error).__name__}: {first_line:.150}")


@cache
def plain_llama(head_splits: int) -> TinyModel:
    heads = 4 * head_splits
    config = LlamaConfig(num_hidden_layers=8, hidden_size=64 * heads, num_attention_heads=heads, vocab_size=256)
    tiny = TinyModel.of(config, trust_remote_code=False, head_splits=head_splits)
    assert tiny is not None
    return tiny


def for_tiny(tiny: TinyModel, shortcuts: Shortcuts) -> Shortcuts:
    """The head's scale may depend on the sizes that shrinking changes, so the tiny model's is measured anew."""
    return replace(shortcuts, head=measure_head(tiny.config, tiny)) if shortcuts.head else shortcuts


def prove_shortcuts(config: PreTrainedConfig, tiny: TinyModel | None) -> tuple[Shortcuts, list[str]]:
    """Returns the optimisations that pass their checks, and a notice for each one that does not."""
    kind = config.model_type
    if tiny is None:
        notice = f"no shortcut could be tried on this {kind} model: it runs padded, with full logits"
        return Shortcuts("eager"), [notice]
    head = measure_head(config, tiny)
    if head and not measure_head(tiny.config, tiny):
        head = None
    mixers = tiny.observed.mixers
    packed = Shortcuts(PACKED, mixers=mixers, shared_inputs=tiny.observed.shared_inputs)
    everything = replace(packed, head=head, replaces_layers=True)
    head_notice = f"this {kind} model's output head cannot run in chunks, so its full logits take memory"
    if _attempt(_scoring_with(everything), tiny):
        return everything, [] if head else [head_notice]

    # Something fails, so the optimisations are added one by one.
    notices = []
    proven = packed
    if not (packing := run_trial("packing", _scoring_with(proven), tiny)):
        # An attention layer may depend on a token's index in the row, as Llama 4's does, or contain a convolution.
        # Such a layer can still run on one sequence at a time, like a mixer. Padded rows are the last resort.
        slower = [replace(packed, mixers=mixers | tiny.observed.attentions), replace(packed, attention="sdpa")]
        passing = (shortcuts for shortcuts in slower if _attempt(_scoring_with(shortcuts), tiny))
        proven = next(passing, replace(packed, attention="eager"))
    if tiny.images and not proven.packs and not (padded := _attempt(_scoring_with(proven), tiny)):
        raise ModelError(
            f"model.pretrained_model_name_or_path: a tiny copy of this {kind} model does not take an image's features "
            f"as it takes its pixels ({padded.problem}), so llmft can train it only on text."
        )
    if not proven.packs:
        notices.append(
            f"this {kind} model cannot keep packed examples apart, so it runs on padded rows ({packing.problem})"
        )
    if not head:
        notices.append(head_notice)
    elif chunks := run_trial("the head in chunks", _scoring_with(replace(proven, head=head)), tiny):
        proven = replace(proven, head=head)
    else:
        notices.append(f"{head_notice} ({chunks.problem})")
    if layers := run_trial("llmft's own layers", _scoring_with(replace(proven, replaces_layers=True)), tiny):
        proven = replace(proven, replaces_layers=True)
    else:
        notices.append(
            f"this {kind} model's layers run as transformers has them, without fused kernels ({layers.problem})"
        )
    return proven, notices


def _scoring_with(shortcuts: Shortcuts) -> Trial:
    def trial(tiny: TinyModel) -> bool:
        rules = PackingRules(packed=shortcuts.packs, length_multiple=8)
        return tiny.matches(unsplit_engine(tiny.scorer(for_tiny(tiny, shortcuts)), rules, _CPU).score([tiny.example]))

    return trial


def prove_tiles(tiny: TinyModel | None, shortcuts: Shortcuts) -> bool:
    """Whether the model has MLPs that can run on a part of the tokens at a time."""

    def trial(tiny: TinyModel) -> bool:
        scorer = tiny.scorer(replace(shortcuts, head=None))
        tiles = MlpTiles(scorer.transformer)
        tiles.count = 3
        engine = unsplit_engine(scorer, PackingRules(packed=shortcuts.packs), _CPU)
        return bool(tiles.layers) and tiny.matches(engine.score([tiny.example]))

    return tiny is not None and bool(run_trial("MLPs in tiles", trial, tiny))


def prove_cache(
    tiny: TinyModel | None, shortcuts: Shortcuts, sequence_parallel: bool, topology: Topology, restarts_at: int | None
) -> CacheUse | str:
    """Returns the fastest way to cache keys and values that matches the plain forward, or else why none does.

    Under tensor parallelism the tiny model is split too, which makes this collective.
    """
    if tiny is None:
        return "no tiny copy of it could be made"

    def sampling_with(use: CacheUse) -> Trial:
        def trial(tiny: TinyModel) -> bool:
            with devices.exact_fp32():
                if topology.degrees.tensor > 1:
                    engine = _split_engine(tiny, shortcuts, 0.0, sequence_parallel, topology)
                else:
                    engine = unsplit_engine(tiny.scorer(for_tiny(tiny, shortcuts)), PackingRules(), _CPU)
                return _samples_match(tiny, Sampler(engine, use, Sizes(1, 0, 0), memory=200))

        return trial

    attentions = ("sdpa", "eager") if shortcuts.packs else (shortcuts.attention or "eager",)
    *faster, plainest = (CacheUse(attention, pads) for pads in (True, False) for attention in attentions)
    if shortcuts.packs and not shortcuts.mixers and restarts_at is None:
        faster.insert(0, CacheUse(PACKED))
    for use in faster:
        if _attempt(sampling_with(use), tiny):
            return replace(use, restarts_at=restarts_at)
    problem = run_trial("sampling with a cache", sampling_with(plainest), tiny).problem
    return problem or replace(plainest, restarts_at=restarts_at)


def _samples_match(tiny: TinyModel, sampler: Sampler) -> bool:
    """Covers prompts of different lengths, several samples of one, samples that end apart, and a second turn."""
    first, _, third = (sequence.ids.tolist() for sequence in tiny.example.sequences[:3])
    decoding = Decoding((), max_new_tokens=5, max_total_tokens=16, temperature=1.0)
    kept = [KeptCache()]
    requests = [Request(first[:13], decoding, seeds=(0, 1)), Request(third[:4], decoding, seeds=(2,), kept=kept)]
    with_images = replace(decoding, max_total_tokens=None)
    # A tiny model that has images ends with two sequences that start alike, but have different images.
    requests[:0] = [
        Request(tokens.ids.tolist(), with_images, images=tokens.images) for tokens in tiny.example.sequences[4:]
    ]
    groups = sampler.sample(requests)
    if sampler.keeps_caches:
        next_turn = third[:4] + groups[-1][0].ids + first[:3]
        requests.append(Request(next_turn, replace(decoding, max_new_tokens=2), kept=kept))
        groups += sampler.sample(requests[-1:])
    pairs = zip(requests, groups, strict=True)
    samples = [(request, generation) for request, group in pairs for generation in group]
    sequences = []
    for request, generation in samples:
        ids = np.array(request.prompt + generation.ids, np.int32)
        sequences.append(Tokens(ids, np.arange(len(ids)) >= len(request.prompt), images=request.images))
    found = torch.tensor([log_prob for _, generation in samples for log_prob in generation.log_probs])
    return tiny.is_only_rounding(found - torch.cat(tiny.log_probs_of(sequences)))


def keys_that_split_the_model(degrees: Degrees) -> list[str]:
    by_key = {tensor.KEY: degrees.tensor, pipeline.KEY: degrees.pipeline, context.KEY: degrees.context}
    return [key for key, degree in by_key.items() if degree > 1]


def prove_layout(
    tiny: TinyModel | None, shortcuts: Shortcuts, head_cost: float, sequence_parallel: bool, topology: Topology
) -> None:
    """Checks tensor, pipeline and context parallelism, which change the model's forward. It is collective."""
    if not (keys := keys_that_split_the_model(topology.degrees)):
        return
    refusal = f"{' and '.join(keys)}: only 1 works for this model, since a tiny copy of it"
    if tiny is None:
        raise LayoutError(f"{refusal} could not be made to try the layout on. Use fsdp_config instead.")

    def stage_alone(tiny: TinyModel) -> bool:
        return _stage_runs_alone(tiny, shortcuts, head_cost, topology)

    def whole_model(tiny: TinyModel) -> bool:
        with devices.exact_fp32():
            engine = _split_engine(tiny, shortcuts, head_cost, sequence_parallel, topology)
            return tiny.matches(engine.score([tiny.example]))

    # Each stage first runs alone, because if one failed inside the pipeline, the other stages would wait for it.
    if topology.degrees.pipeline > 1:
        problems = topology.channel.gather(run_trial("a pipeline's stage", stage_alone, tiny).problem)
        if problem := next(filter(None, problems), None):
            raise LayoutError(
                f"{refusal} fails when split: its blocks pass on more than one stream of hidden states ({problem}). "
                "Use fsdp_config instead."
            )
    if not (outcome := run_trial("this layout", whole_model, tiny)):
        fix = "Use fsdp_config instead."
        if sequence_parallel:
            fix = "Try it without tp_config.sequence_parallel, or use fsdp_config."
        raise LayoutError(f"{refusal} fails when split ({outcome.problem}). {fix}")


def _split_engine(
    tiny: TinyModel, shortcuts: Shortcuts, head_cost: float, sequence_parallel: bool, topology: Topology
) -> Engine:
    scorer = tiny.scorer(for_tiny(tiny, shortcuts)).to(topology.device)
    splits = split_layers(scorer, topology.tensor_mesh, sequence_parallel)
    placement = place_stages(scorer, topology.degrees, head_cost, sequence_parallel)
    rules = _rules_for(scorer, topology.degrees)
    return parallelize(scorer, splits, placement, rules, topology, tiny.observed.blocks_return_tuples)


@torch.no_grad()
def _stage_runs_alone(tiny: TinyModel, shortcuts: Shortcuts, head_cost: float, topology: Topology) -> bool:
    scorer = tiny.scorer(for_tiny(tiny, shortcuts))
    microbatch = pack([tiny.example.sequences], [0], _rules_for(scorer, topology.degrees))
    placement = place_stages(scorer, topology.degrees, head_cost, sequence_parallel=False)
    stage = placement.stages[topology.index("pipeline")]
    stage_input = pipeline.cut_to_stage(
        scorer, block_list(scorer.transformer), stage, tiny.observed.blocks_return_tuples
    )
    stage_input.hidden = torch.ones(*microbatch.input_ids.shape, placement.hidden_size)
    shape = stage_input.hidden.shape
    output = scorer(microbatch)
    return not isinstance(output, torch.Tensor) or output.shape == shape


def _rules_for(scorer: Scorer, degrees: Degrees) -> PackingRules:
    return PackingRules(packed=scorer.shortcuts.packs, length_multiple=8 * degrees.head_splits)
