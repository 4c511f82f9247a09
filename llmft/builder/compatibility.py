"""Checks the data against the model, and chooses how its examples are laid out."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from llmft import console
from llmft.builder.sizing import KEPT_WIDTHS, key_value_widths
from llmft.builder.spec import ModelSpec
from llmft.config.recipe import Recipe
from llmft.data.preparing import Data
from llmft.errors import LayoutError, ModelError, RecipeError
from llmft.microbatch import PackingRules
from llmft.model.forward.scorer import Shortcuts
from llmft.model.loading.meta_model import empty_base
from llmft.model.loading.weights import BaseWeights
from llmft.parallel import context
from llmft.topology import Degrees


def check_data_fits(spec: ModelSpec, data: Data, is_sampled: bool) -> None:
    config = spec.base.config.get_text_config()
    largest = max(int(examples.used_token_ids[-1]) for examples in (data.train, *data.evals.values()))
    if largest >= spec.vocab_size:
        raise ModelError(
            f"the data has token id {largest}, but the model's embedding has {spec.vocab_size} rows. Use the "
            "model's own tokenizer, or set model.allow_embedding_resizing: true."
        )
    if (limit := positions_of(config)) and limit < (longest := longest_sequence(data)):
        problem = f"an example has {longest} tokens, but the model has {limit} positions."
        kinds = {rope.get("rope_type") for rope in _ropes(config)}
        # Samples end at the last position, and dynamic scaling would make one example depend on those before it.
        if is_sampled or not kinds or "dynamic" in kinds:
            raise RecipeError(f"max_seq_len: {problem} Set max_seq_len: {limit}.")
        console.warn(f"{problem} It will be trained beyond what it knows; max_seq_len: {limit} avoids that")


def warn_of_too_few_positions(recipe: Recipe, config: Any) -> None:
    """For the commands that may not have read the data. Training goes by the data's real lengths."""
    longest = max(run.seq_len_of(run.train_loader) for run in recipe.runs)
    if (limit := positions_of(config.get_text_config())) and limit < longest:
        console.warn(
            f"max_seq_len is {longest:,}, but the model has {limit:,} positions. It knows nothing of longer examples; "
            "to stretch rotary positions, set rope_parameters and max_position_embeddings in model.config_overrides"
        )


def longest_sequence(data: Data) -> int:
    return max(examples.longest_sequence for examples in (data.train, *data.evals.values()))


def most_tokens(recipe: Recipe, spec: ModelSpec) -> int:
    """Of a sequence that training makes up, such as a prompt with its sample."""
    limit = max(map(recipe.seq_len_of, (recipe.train_loader, *recipe.eval_loader)))
    return min(limit, positions_of(spec.base.config.get_text_config()) or limit)


def with_sample(recipe: Recipe, spec: ModelSpec, longest_row: int) -> int:
    """The longest sequence that a step can have. A prompt's row has one token in the answer's place."""
    sampling = recipe.objective.sampling
    return min(longest_row - 1 + sampling.max_new_tokens, most_tokens(recipe, spec)) if sampling else longest_row


def positions_of(config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def packing_rules_for(recipe: Recipe, spec: ModelSpec, degrees: Degrees, longest: int) -> PackingRules:
    has_router_loss = recipe.model.router_aux_loss_coef > 0  # it is over every token of each sequence alone
    shares_prefixes = recipe.share_prefixes and not has_router_loss
    rules = packing_rules(spec.base.config, spec.shortcuts, shares_prefixes, degrees, longest)
    return replace(rules, whole_sequences=True) if has_router_loss else rules


def packing_rules(
    config: Any, shortcuts: Shortcuts, shares_prefixes: bool, degrees: Degrees, longest: int
) -> PackingRules:
    """What the model and the layout demand of microbatches whose sequences have up to `longest` tokens."""
    config, packs = config.get_text_config(), shortcuts.packs
    shares = packs and shares_prefixes
    # LongRoPE switches its frequencies for a whole pass once any position in it is past the original length.
    runs_alone = any(
        rope.get("rope_type") == "longrope" and longest > rope.get("original_max_position_embeddings", 0)
        for rope in _ropes(config)
    )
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


def warn_of_untrained_tokens(spec: ModelSpec, trainable: set[str], tokenizer: Any, data: Data) -> None:
    """Base models often carry chat tokens that pretraining never saw. Their rows stay noise while they are frozen.

    The model reads a token by its row in the embedding, and writes it by its row in the head.
    """
    base = spec.base
    added = {index: str(token) for index, token in tokenizer.added_tokens_decoder.items()}
    used = sorted(added.keys() & set(data.train.used_token_ids.tolist()) - set(spec.new_token_ids))
    if not used or not base.pretrained:
        return
    model = empty_base(base)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [next(name for name, module in model.named_modules() if module is own) for own in (embedding, head)]
    layers = [name.rpartition(".")[2] for name in layers]
    trains_embedding, trains_head = (any(f".{layer}." in f".{name}" for name in trainable) for layer in layers)
    is_tied = head.weight is embedding.weight
    if not trains_embedding:
        frozen, part, suspects = embedding, "embedding", used
    elif not trains_head and not (is_tied and spec.lora and spec.lora.ensure_weight_tying):
        frozen, part, suspects = head, "head", sorted(set(used) & set(data.train.target_token_ids.tolist()))
    else:
        return
    weights = BaseWeights(base.files, model)
    names = (name for name, p in model.named_parameters(remove_duplicate=False) if p is frozen.weight)
    name = next(name for name in names if name in weights)
    unused = [index for index in added if index not in used][-32:]
    unused += range(len(tokenizer), weights.shapes[name][0])[:32]
    untrained = _untrained_rows(weights, name, suspects, unused)
    weights.close()
    if untrained:
        tying = " with ensure_weight_tying: true" if is_tied else ""
        console.warn(
            f"the data uses {', '.join(added[index] for index in untrained)}, which this base model seems never to "
            f"have trained, and the {part} is frozen, so it may not learn to use them or to stop. Set "
            f"model.lora.args.modules_to_save: [{', '.join(layers)}]{tying}, or start from the model's instruct version"
        )


def _untrained_rows(weights: BaseWeights, name: str, suspects: list[int], unused: list[int]) -> list[int]:
    """Those of `suspects` whose rows in this table are blank, or are like the rows of `unused` tokens."""
    rows, width = weights.shapes[name]

    def read(indices: list[int]) -> torch.Tensor:
        parts = [weights.read(name, (slice(i, i + 1), slice(0, width))) for i in indices if i < rows]
        return torch.cat([torch.empty(0, width), *parts]).float()

    own, ordinary = read(suspects), read(list(range(0, rows, max(rows // 64, 1))))
    is_blank = own.norm(dim=1) < 0.05 * ordinary.norm(dim=1).median()
    # Rows that never got a gradient of their own drift together: 0.9998 in SmolLM2, 0.993 after its chat training.
    is_like_unused = (F.normalize(own) @ F.normalize(read(unused)).T > 0.998).any(dim=1)
    return [index for index, flag in zip(suspects, is_blank | is_like_unused, strict=False) if flag]


def _shared_token_cost(config: Any, shortcuts: Shortcuts) -> float:
    """A token's keys and values, over all that a block keeps of it for backward. A mixer keeps all of each copy."""
    if shortcuts.mixers:
        return 1.0
    return key_value_widths(config) / KEPT_WIDTHS


def _ropes(config: Any) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return by_layer_type or ([parameters] if parameters else [])
