"""Builds one model for several adapters, and checks on a tiny copy whether their examples can share a microbatch."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig
from peft.utils.constants import SEQ_CLS_HEAD_NAMES
from torch import nn

from llmft.config.recipe import Recipe
from llmft.engine.packing import pack
from llmft.errors import LayoutError, RecipeError
from llmft.io import console
from llmft.layout.blueprint import Blueprint, JoinedAdapter, JointModel, initial_values_of, make_meta_model
from llmft.layout.model_spec import ModelSpec
from llmft.layout.trials import for_tiny, run_trial
from llmft.model.adapters.lora import ADAPTER, config_as_json
from llmft.model.adapters.multi_lora import AdapterSwitch, adapter_in, add_all, adopt_solo_parameters
from llmft.model.adapters.targets import Coverage
from llmft.model.loading.meta_model import MetaModel, build_meta_model, unload_towers
from llmft.model.loading.nf4 import quantize_layers
from llmft.model.loading.structure import is_within
from llmft.model.probing.tiny_model import TinyModel
from llmft.types.microbatch import PackingRules

_TOLERANCE = 2e-2  # on log-probabilities; the wrong adapter moves them by ten times as much


def join_adapters(runs: dict[str, tuple[Recipe, ModelSpec]], dtype: torch.dtype, with_weights: bool) -> JointModel:
    """Builds the joint model from each adapter's recipe and spec.

    Each adapter is first built as in its solo run, which determines its parameters' names and initial values.
    """
    spec = _common_spec({name: spec for name, (_, spec) in runs.items()})
    # Adapters that have the same spec and freeze the same parameters share one solo model.
    solos: list[tuple[MetaModel, Coverage]] = []
    keys = [(id(solo_spec), recipe.optimizer.disable_grad) for recipe, solo_spec in runs.values()]
    for key, (recipe, solo_spec) in zip(keys, runs.values(), strict=True):
        first_match = keys.index(key)
        if first_match < len(solos):
            solos.append(solos[first_match])
        else:
            solos.append(_solo_model(recipe, solo_spec, dtype, with_weights))
    configs: list[Any] = [copy.copy(solo.model.peft_config[ADAPTER]) for solo, _ in solos]  # type: ignore[index]
    for config, (recipe, _) in zip(configs, runs.values(), strict=True):
        if not recipe.objective.uses_dropout:  # the pass may still run with dropout, for the other adapters in it
            config.lora_dropout = 0.0
    meta = _joint_model(spec, configs, dtype, with_weights)

    adapters = []
    for index, (name, (recipe, solo_spec)) in enumerate(runs.items()):
        solo, coverage = solos[index]
        try:
            solo_names = adopt_solo_parameters(meta.model, index, solo.model)
        except RecipeError as error:
            raise RecipeError(f"adapter {name}: {error}") from None
        values = None
        changed: set[str] = set()
        if with_weights:
            values, changed = initial_values_of(Blueprint.of(recipe, solo_spec), solo)
        trainable = {name: parameter for name, parameter in solo.model.named_parameters() if parameter.requires_grad}
        if base_weights := sorted({*changed, *trainable} - set(solo_names.values())):
            raise RecipeError(
                f"adapter {name}: it changes {base_weights[0]}, which belongs to the base that all adapters share. "
                "Give it a job of its own."
            )
        if spec.tower_parts and any(is_within(weight, spec.tower_parts.modules) for weight in solo_names.values()):
            raise RecipeError(
                f"adapter {name}: it has weights for images, by model.train_vision or from its files, and all adapters "
                "of a job share each image's features. Give it a job of its own."
            )
        count = sum(parameter.numel() for parameter in trainable.values())
        adapters.append(JoinedAdapter(solo_names, count, coverage, values, changed))

    mixes = len(runs) > 1 and spec.tiny is not None and _tells_tokens_apart(spec.tiny, spec, configs)
    if len(runs) > 1 and not mixes:
        console.notice(
            "some adapted layer of this model does not see the tokens in order, so the adapters get microbatches of "
            "their own. They still share the base's memory"
        )
    return JointModel(meta, adapters, mixes, _has_dropout(spec.base.config.get_text_config()))


def _common_spec(specs: dict[str, ModelSpec]) -> ModelSpec:
    """Returns the first adapter's spec, after checking that all the adapters can share its base."""
    (first_name, first), *others = specs.items()
    for name, spec in others:
        problem = None
        if (spec.vocab_size, spec.new_token_ids) != (first.vocab_size, first.new_token_ids):
            problem = "add different tokens to the base's embedding"
        elif spec.base.labels != first.base.labels:
            problem = "need different heads on the base"
        elif bool(spec.processor) != bool(first.processor):
            problem = "cannot share a base, since only one of them has images"
        elif spec.base.as_wrapper != first.base.as_wrapper:
            problem = "start from adapters for different classes of the base"
        elif spec.spares_layers != first.spares_layers and spec.base.scheme:
            problem = "began on bases in which different layers are quantised"
        elif spec.shortcuts != first.shortcuts:
            problem = "cannot share microbatches, since the teacher of one needs padded rows"
        if problem:
            raise RecipeError(f"adapters: {first_name} and {name} {problem}. Train them in separate jobs.")
    return first


def _solo_model(recipe: Recipe, spec: ModelSpec, dtype: torch.dtype, with_weights: bool) -> tuple[MetaModel, Coverage]:
    solo = make_meta_model(spec, recipe.optimizer, dtype, with_weights)
    coverage = Coverage.of(solo.transformer, spec.towers)
    if recipe.model.quantization:  # DoRA starts from the quantised weights
        quantize_layers(solo, spec.spares_layers, spec.towers)
    return solo, coverage


def _joint_model(spec: ModelSpec, configs: Sequence[LoraConfig], dtype: torch.dtype, with_weights: bool) -> MetaModel:
    plain = build_meta_model(
        spec.base,
        None,
        vocab_size=spec.vocab_size,
        dtype=dtype,
        attention=spec.shortcuts.attention,
        with_weights=with_weights,
        towers=spec.unused_towers,
    )
    # Adding adapters renames the base's tensors, so their origins are carried over by the tensors' identity.
    origins = {id(tensor): plain.origins[name] for name, tensor in plain.model.state_dict(keep_vars=True).items()}
    with torch.device("meta"):
        model = add_all(plain.transformer, configs)
    adapter_parameters = {parameter for name, parameter in model.named_parameters() if adapter_in(name) is not None}
    tensors = model.state_dict(keep_vars=True).items()
    by_name = {name: origins[id(tensor)] for name, tensor in tensors if id(tensor) in origins}
    unload_towers(plain.transformer, spec.unused_towers, kept=adapter_parameters)
    return MetaModel(model, plain.transformer, by_name, plain.weights)


def _tells_tokens_apart(tiny: TinyModel, spec: ModelSpec, configs: Sequence[LoraConfig]) -> bool:
    """Whether sequences of different adapters get the same scores in one microbatch as each does alone."""
    distinct = list({repr(config_as_json(small)): small for small in map(_for_a_tiny_model, configs)}.values())
    if len(distinct) == 1:  # the check needs two adapters
        distinct *= 2
    rules = PackingRules(packed=spec.shortcuts.packs, length_multiple=8)

    def trial(tried: TinyModel) -> bool:
        # The configs name this model's layers. A failure is checked again on a plain Llama, which may not have them.
        adapters = distinct if tried is tiny else [LoraConfig(r=2, target_modules=["q_proj"]) for _ in range(2)]
        sequences = tried.example.sequences[-3:]  # those with images, if it has any
        examples = [(replace(sequences[index % len(sequences)], adapter=index),) for index in range(len(adapters))]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            scorer = tried.scorer(for_tiny(tried, spec.shortcuts), lambda model: _add_random(model, adapters)).eval()
            scorer.switch = AdapterSwitch(scorer.transformer, mixes=True)
            together = scorer(pack(examples, range(len(examples)), rules))["log_probs"]
            alone = [scorer(pack([example], [0], rules))["log_probs"] for example in examples]
            return torch.allclose(together, torch.cat(alone), rtol=0, atol=_TOLERANCE)

    try:
        return bool(run_trial("adapters that share a microbatch", trial, tiny))
    except LayoutError:  # the switch has found a layer whose tokens it cannot follow
        return False


def _for_a_tiny_model(config: LoraConfig) -> LoraConfig:
    """Keeps the kinds of adapted layer. LoRA ranks and scales do not matter, so a sweep over them needs one check."""
    small = copy.deepcopy(config)
    if small.task_type == "SEQ_CLS":  # the tiny model is a language model
        small.task_type = "CAUSAL_LM"
        small.modules_to_save = [name for name in small.modules_to_save or () if name not in SEQ_CLS_HEAD_NAMES] or None
    small.r = 2
    small.lora_alpha = 2
    small.lora_dropout = 0.0
    small.init_lora_weights = True
    small.rank_pattern = {}
    small.alpha_pattern = {}
    small.use_rslora = False
    if isinstance(tables := small.trainable_token_indices, dict):
        small.trainable_token_indices = {table: [3, 5] for table in tables}
    elif tables:
        small.trainable_token_indices = [3, 5]
    return small


def _add_random(model: Any, configs: Sequence[LoraConfig]) -> nn.Module:
    """Adds the adapters with random weights, since a new adapter would not change the model's output."""
    adapted = add_all(model, configs)
    for name, parameter in adapted.named_parameters():
        if adapter_in(name) is not None:
            parameter += 0.1 * torch.randn_like(parameter)
    return adapted


def _has_dropout(config: Any) -> bool:
    return any(
        isinstance(value, float) and value for key, value in vars(config).items() if re.search("drop|jitter", key)
    )
