"""Finds a way to use a model's key-value cache that gives the model's own results, and sizes that cache."""

from dataclasses import replace

import torch

from llmft.builder.parallelizing import unsplit_engine
from llmft.builder.sizing import KEPT_WIDTHS, key_value_widths
from llmft.builder.spec import ModelSpec
from llmft.builder.trials import keys_that_split_the_model
from llmft.config.recipe import Recipe
from llmft.engine import Engine
from llmft.engine.decoding import Limits
from llmft.engine.sampling import CachedSampler, CacheUse, Request
from llmft.errors import LayoutError
from llmft.microbatch import PackingRules
from llmft.model.forward.scorer import Shortcuts
from llmft.model.probing.head_transform import measure_head
from llmft.model.probing.tiny_model import TinyModel, quietly
from llmft.topology import Degrees


def prove_cache(recipe: Recipe, spec: ModelSpec, rules: PackingRules, degrees: Degrees) -> CacheUse | None:
    """None if the run needs no sampler, or if it only prints samples and can do without the cache."""
    is_required = recipe.objective.sampling is not None
    if not is_required and not recipe.callbacks.generate_callback:
        return None
    require_unsplit_for_sampling(recipe, degrees)
    start, runs_alone = f"objective {recipe.objective.name} samples from the model", rules.most_examples == 1
    if is_required and runs_alone:
        raise LayoutError(
            f"max_seq_len: {start}, whose positions all change once a text passes its original length. Lower "
            "max_seq_len to the config's original_max_position_embeddings."
        )
    use = None if runs_alone or keys_that_split_the_model(degrees) else find_cache_use(spec.tiny, spec.shortcuts)
    if is_required and use is None:
        kind = spec.base.config.model_type
        raise LayoutError(f"{start}, but a tiny copy of this {kind} model gives other results with its cache.")
    return use


def require_unsplit_for_sampling(recipe: Recipe, degrees: Degrees) -> None:
    if recipe.objective.sampling and (keys := keys_that_split_the_model(degrees)):
        raise LayoutError(
            f"{' and '.join(keys)}: only 1 works, since objective {recipe.objective.name} samples from the model. "
            "Use fsdp_config instead."
        )


def find_cache_use(tiny: TinyModel | None, shortcuts: Shortcuts) -> CacheUse | None:
    """The fastest that gives the tiny copy's own results."""
    attentions = ("sdpa", "eager") if shortcuts.packs else (shortcuts.attention or "eager",)
    ways = (CacheUse(attention, pads) for pads in (True, False) for attention in attentions)
    return next((way for way in ways if tiny and _matches(tiny, shortcuts, way)), None)


def make_sampler(engine: Engine, spec: ModelSpec, use: CacheUse) -> CachedSampler:
    """The cache gets the memory that a training microbatch's activations take, which is free while it samples."""
    placement = engine.placement
    recomputed = placement.recomputed_count  # such a block keeps only its input
    free = placement.microbatch_tokens * (KEPT_WIDTHS * (placement.block_count - recomputed + 1) + recomputed)
    cached = placement.block_count * key_value_widths(spec.base.config.get_text_config())
    # Half is for the cache. The rest is for its copies as it grows, the logits, and one block of the prompts' pass.
    capacity = free / 2 / max(cached, KEPT_WIDTHS)
    return CachedSampler(engine.runner, use, int(capacity))


def _matches(tiny: TinyModel, shortcuts: Shortcuts, use: CacheUse) -> bool:
    """With prompts of unlike length, several samples of one, and samples that end at different times."""
    first, _, third = (sequence.ids.tolist() for sequence in tiny.example.sequences)
    requests, limits = [Request(first[:13], (0, 1)), Request(third[:4], (2,))], Limits((), 5, most_tokens=16)
    try:
        with quietly():
            own = replace(shortcuts, head=measure_head(tiny.config, tiny) if shortcuts.head else None)
            engine = unsplit_engine(tiny.scorer(own), PackingRules(), torch.device("cpu"))
            groups = CachedSampler(engine.runner, use, capacity=100).sample(requests, limits, temperature=1.0)
            samples = [(request.prompt, one) for request, group in zip(requests, groups, strict=True) for one in group]
            expected = tiny.log_probs_of([prompt + sample.ids for prompt, sample in samples])
    except Exception:  # the model's code does not take this path
        return False
    pairs = zip(samples, expected, strict=True)
    gaps = [torch.tensor(sample.log_probs) - plain[len(prompt) - 1 :] for (prompt, sample), plain in pairs]
    return tiny.is_only_rounding(torch.cat(gaps))
