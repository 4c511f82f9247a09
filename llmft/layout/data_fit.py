"""Checks the data against the model's vocabulary and positions, and chooses the rules for packing its examples."""

import sys
from dataclasses import replace
from typing import Any

from llmft.config.recipe import Recipe
from llmft.data.encode.lengths import beyond_positions
from llmft.data.preparation import Data
from llmft.distributed.topology import Degrees
from llmft.errors import LayoutError, ModelError, RecipeError
from llmft.io import console
from llmft.layout.memory import KEPT_WIDTHS, key_value_widths
from llmft.layout.model_spec import ModelSpec
from llmft.model.forward.scorer import Shortcuts
from llmft.parallel import context
from llmft.types.microbatch import PackingRules


def check_data_fits(spec: ModelSpec, data: Data, is_sampled: bool, is_resumed: bool) -> None:
    config = spec.base.config.get_text_config()
    largest_id = max(int(examples.used_token_ids[-1]) for examples in (data.train, *data.evals.values()))
    if largest_id >= spec.vocab_size:
        raise ModelError(
            f"the data has token id {largest_id}, but the model's embedding has {spec.vocab_size} rows. Use the "
            "model's own tokenizer, or set model.allow_embedding_resizing: true."
        )
    limit = positions_of(config)
    rope_types = {rope.get("rope_type") for rope in _ropes(config)}
    # Plain rotary positions do work beyond the limit, so a resumed run is allowed to finish. There are two exceptions:
    # sampling stops at the model's last position, and dynamic scaling makes an example depend on those before it.
    if not limit or (is_resumed and rope_types and "dynamic" not in rope_types and not is_sampled):
        return
    if limit < (longest := data.train.longest_sequence):
        raise RecipeError(f"max_seq_len: {beyond_positions(longest, limit)}.")
    if limit < (longest := longest_sequence(data)):
        raise RecipeError(
            f"an eval example has {longest} tokens, but the model has {limit} positions. Set max_seq_len: {limit} "
            "beside the eval set's path."
        )


def warn_of_too_few_positions(recipe: Recipe, config: Any) -> None:
    """Warns from `max_seq_len` alone, for commands that may not have read the data. Training checks real lengths."""
    longest = max(run.length_limit_of(run.train_loader) or 0 for run in recipe.runs)
    if (limit := positions_of(config.get_text_config())) and limit < longest:
        console.warn(
            f"max_seq_len is {longest:,}, but the model has {limit:,} positions, so a longer example is refused; "
            "to stretch rotary positions, set rope_parameters and max_position_embeddings in model.config_overrides"
        )


def longest_sequence(data: Data) -> int:
    return max(examples.longest_sequence for examples in (data.train, *data.evals.values()))


def most_tokens(recipe: Recipe, spec: ModelSpec) -> int:
    """The length limit for a sequence that is made during training, such as a prompt with its sampled answer."""
    limit = recipe.length_limit_of(recipe.train_loader, *recipe.eval_loader)
    return min(filter(None, (limit, positions_of(spec.base.config.get_text_config()))), default=sys.maxsize)


def with_sample(recipe: Recipe, spec: ModelSpec, longest_row: int) -> int:
    """The longest sequence that a step can have after sampling. A stored prompt ends in one placeholder token."""
    sampling = recipe.objective.sampling
    return min(longest_row - 1 + sampling.most_added_tokens, most_tokens(recipe, spec)) if sampling else longest_row


def positions_of(config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def original_length_of(config: Any) -> int | None:
    """For LongRoPE, the length beyond which it switches to other frequencies."""
    long_ropes = [rope for rope in _ropes(config.get_text_config()) if rope.get("rope_type") == "longrope"]
    return min((rope.get("original_max_position_embeddings", 0) for rope in long_ropes), default=None)


def packing_rules_for(recipe: Recipe, spec: ModelSpec, degrees: Degrees, longest: int) -> PackingRules:
    has_router_loss = recipe.model.router_aux_loss_coef > 0  # that loss covers every token of each sequence separately
    shares_prefixes = recipe.share_prefixes and not has_router_loss
    rules = packing_rules(spec.base.config, spec.shortcuts, shares_prefixes, degrees, longest)
    return replace(rules, whole_sequences=True) if has_router_loss else rules


def packing_rules(
    config: Any, shortcuts: Shortcuts, shares_prefixes: bool, degrees: Degrees, longest: int
) -> PackingRules:
    """Works out what the model and the layout require of microbatches whose sequences have up to `longest` tokens."""
    config = config.get_text_config()
    packs = shortcuts.packs
    shares = packs and shares_prefixes
    # LongRoPE switches its frequencies for a whole pass once any position in it is past the original length.
    original_length = original_length_of(config)
    runs_alone = original_length is not None and longest > original_length
    if runs_alone and degrees.context > 1:
        raise LayoutError(
            f"{context.KEY}: only 1 works with LongRoPE beyond its original length, since each rank would choose its "
            "frequencies by its own tokens."
        )
    if runs_alone:
        console.notice("this model's positions depend on the length of a pass, so each example runs alone")
    return PackingRules(
        packed=packs,
        shares_prefixes=shares,
        shared_token_cost=_shared_token_cost(config, shortcuts) if shares else 0.0,
        whole_sequences=runs_alone,
        length_multiple=1 if runs_alone and not packs else 8 * degrees.head_splits,
        pipeline_stages=degrees.pipeline,
        most_examples=1 if runs_alone else None,
    )


def _shared_token_cost(config: Any, shortcuts: Shortcuts) -> float:
    """The share of a token's saved activations that is copied for each sequence that shares the token.

    Attention copies only the keys and values. A mixer runs on each sequence separately, so it keeps a full copy.
    """
    if shortcuts.mixers:
        return 1.0
    return key_value_widths(config) / KEPT_WIDTHS


def _ropes(config: Any) -> list[dict[str, Any]]:
    """The model's RoPE settings: one for each type of layer, or one for all layers, or none."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return by_layer_type or ([parameters] if parameters else [])
