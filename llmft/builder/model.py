"""What happens to a model, in order: first all that needs no weights, then the loading."""

import re
from dataclasses import dataclass

import torch
from peft import LoraConfig
from transformers import PreTrainedConfig

from llmft import console
from llmft import device as devices
from llmft.builder.layout import check_layout_is_possible, parallelize, prove_layout
from llmft.config.recipe import Recipe
from llmft.errors import RecipeError
from llmft.model.adapters.lora import adapter_repository, lora_config, train_new_tokens
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.forward.speedups import replace_forwards
from llmft.model.kernels import Kernels
from llmft.model.loading.base import Base
from llmft.model.loading.initial_values import InitialValues
from llmft.model.loading.meta_model import MetaModel, block_list, build_meta_model, empty_transformer
from llmft.model.loading.quantizing import quantize_layers
from llmft.model.probing.tiny_model import TinyModel, prove_shortcuts
from llmft.optim.optimizer import check_patterns_match
from llmft.parallel.blocks import Recomputation
from llmft.parallel.parameters import LocalParameters, local
from llmft.parallel.passes import Passes
from llmft.parallel.pipeline import head_cost
from llmft.topology import Degrees, Topology

_SMALLEST_FUSED_ON_CPU = 8192  # width times depth; SmolLM2-135M has twice as much


@dataclass(frozen=True)
class ModelSpec:
    """All that is decided from the model's config alone."""

    base: Base
    lora: LoraConfig | None
    vocab_size: int
    new_token_ids: list[int]
    twin: TinyModel | None
    shortcuts: Shortcuts
    head_cost: float
    """The time of the output head, in blocks."""


@dataclass(frozen=True)
class BuiltModel:
    passes: Passes
    parameters: LocalParameters
    recomputation: Recomputation
    kernels: Kernels
    trainable_shapes: dict[str, tuple[int, ...]]
    """Whole shapes, over all stages."""
    total_parameters: int
    frozen_but_changed: set[str]
    """Base weights that a pretrained adapter replaced. They are saved with the trainable ones."""


def specify_model(
    recipe: Recipe, base: Base, degrees: Degrees, tokenizer_size: int = 0, new_token_ids: list[int] | None = None
) -> ModelSpec:
    plain = empty_transformer(base.config, base.trust_remote_code)
    check_layout_is_possible(recipe, base, plain, degrees)
    if recipe.model.router_aux_loss_coef and not hasattr(base.config, "output_router_logits"):
        raise RecipeError(
            f"model.router_aux_loss_coef: a {base.config.model_type} model has no router. Remove the key."
        )
    if recipe.model.config_overrides.keys() & {"output_router_logits", "router_aux_loss_coef"}:
        raise RecipeError("model.config_overrides: set the router's loss with model.router_aux_loss_coef instead.")

    rows, new_ids = plain.get_input_embeddings().weight.shape[0], list(new_token_ids or [])
    if recipe.model.allow_embedding_resizing:
        new_ids = sorted({*new_ids, *range(rows, tokenizer_size)})
    lora = lora_config(recipe.model)
    if lora and new_ids:
        train_new_tokens(lora, plain, new_ids)

    twin = TinyModel.of(base, degrees.tensor)
    shortcuts, notices = prove_shortcuts(base, twin)
    for notice in notices:
        console.notice(notice)
    cost = head_cost(plain, block_list(plain)) if degrees.pipeline > 1 else 0.0
    return ModelSpec(base, lora, max(rows, max(new_ids, default=0) + 1), new_ids, twin, shortcuts, cost)


def fusing_pays(config: PreTrainedConfig, is_gpu: bool) -> bool:
    """A CPU takes half a minute to compile the fused kernels, in which a toy model would have finished."""
    text = config.get_text_config()
    return is_gpu or getattr(text, "hidden_size", 0) * getattr(text, "num_hidden_layers", 0) >= _SMALLEST_FUSED_ON_CPU


def make_scorer(recipe: Recipe, spec: ModelSpec, meta: MetaModel, kernels: Kernels) -> Scorer:
    replace_forwards(meta.transformer, spec.shortcuts, kernels, recipe.compile)
    balances_experts = recipe.model.router_aux_loss_coef > 0
    return Scorer(meta.model, meta.transformer, spec.shortcuts, kernels, balances_experts).train()


def make_meta_model(recipe: Recipe, spec: ModelSpec, dtype: torch.dtype, with_weights: bool) -> MetaModel:
    """The meta model with its adapters: frozen weights in `dtype` or 4 bits, trainable ones in fp32."""
    meta = build_meta_model(
        spec.base,
        spec.lora,
        vocab_size=spec.vocab_size,
        dtype=dtype,
        attention=spec.shortcuts.attention,
        with_weights=with_weights,
    )
    trainable = {name: parameter for name, parameter in meta.model.named_parameters() if parameter.requires_grad}
    check_patterns_match(recipe.optimizer, trainable)
    for name, parameter in trainable.items():
        if any(re.search(pattern, name) for pattern in recipe.optimizer.disable_grad):
            if not recipe.model.pretrained or name not in meta.origins:
                raise RecipeError(
                    f"optimizer.disable_grad: {name} is not in the base model, and frozen weights are not saved. "
                    "Narrow the pattern; to choose layers for LoRA, use target_modules or exclude_modules."
                )
            parameter.requires_grad_(False)
        else:
            parameter.data = parameter.data.float()
    if not any(parameter.requires_grad for parameter in trainable.values()):
        raise RecipeError("optimizer.disable_grad freezes every parameter. Narrow the patterns.")
    return meta


def build_model(recipe: Recipe, spec: ModelSpec, topology: Topology) -> BuiltModel:
    dtype = devices.compute_dtype(recipe.precision, topology.device)
    prove_layout(spec.twin, spec.shortcuts, spec.head_cost, recipe, topology)
    meta = make_meta_model(recipe, spec, dtype, with_weights=True)
    shapes = {name: tuple(p.shape) for name, p in meta.model.named_parameters() if p.requires_grad}
    total = sum(parameter.numel() for parameter in meta.model.parameters())
    for notice in quantize_layers(meta) if recipe.model.quantization else ():
        console.notice(notice)
    adapter = adapter_repository(recipe.model)
    values = InitialValues(spec.base, meta, recipe.seed, spec.lora, adapter, spec.new_token_ids)
    changed = values.replaced_base_weights()
    kernels = Kernels()
    if recipe.kernels == "auto":
        kernels = Kernels.for_device(topology.device, fusing_pays(spec.base.config, topology.device.type == "cuda"))
    scorer = make_scorer(recipe, spec, meta, kernels)
    passes, parameters, recomputation = parallelize(scorer, spec.twin, spec.head_cost, recipe, topology, dtype)

    parameters.allocate(offloads=bool(recipe.fsdp_config and recipe.fsdp_config.cpu_offload))
    values.fill({name: parameters.shard(name) for name in parameters.by_name}, topology.device)
    for module in meta.model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(topology.device))
    tensors = [*meta.model.named_parameters(), *meta.model.named_buffers()]
    assert not (left := [name for name, tensor in tensors if local(tensor).is_meta]), f"still on meta: {left}"
    topology.channel.barrier()  # ranks download and read at different speeds, which must not count as a hung step
    return BuiltModel(passes, parameters, recomputation, kernels, shapes, total, changed)
