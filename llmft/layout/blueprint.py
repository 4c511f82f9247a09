"""Builds the model on the meta device, as one tensor-parallel rank holds it, for `train`, `plan` and `verify`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from llmft.config.optim import Optimizer
from llmft.config.parallel import Layout
from llmft.config.recipe import Recipe
from llmft.distributed import device as devices
from llmft.distributed.placement import Placement
from llmft.distributed.topology import Degrees, Topology
from llmft.errors import RecipeError
from llmft.io.repository import Repository
from llmft.layout.model_spec import ModelSpec
from llmft.layout.parallelism import split_layers
from llmft.model.adapters.multi_lora import AdapterSwitch
from llmft.model.adapters.saved_adapter import SavedAdapter
from llmft.model.adapters.targets import Coverage
from llmft.model.flops import FlopCount
from llmft.model.forward.scorer import Scorer
from llmft.model.forward.speedups import attention_that_keeps_scores, replace_forwards
from llmft.model.forward.tiles import MlpTiles
from llmft.model.kernels import MIXERS, Kernels
from llmft.model.loading.initial_values import InitialValues, SavedWeights
from llmft.model.loading.meta_model import MetaModel, build_meta_model, unload_towers
from llmft.model.loading.nf4 import quantize_experts, quantize_layers
from llmft.model.loading.structure import block_list, fused_experts, is_within
from llmft.model.vision.feature_cache import FeatureCache
from llmft.model.vision.inputs import Vision
from llmft.model.vision.tower import Tower
from llmft.optim.optimizer import check_patterns_match
from llmft.parallel.blocks import recompute_in_backward
from llmft.parallel.tensor import Split

_SMALLEST_FUSED_ON_CPU = 8192  # hidden size times layers; SmolLM2-135M has twice as much


@dataclass(frozen=True)
class Machine:
    """The ranks that a model is built for, and their layout. They are this job's, or those that `plan` simulates."""

    layout: Layout
    degrees: Degrees
    device: torch.device
    dtype: torch.dtype
    memory: int | None
    """The memory of each GPU in bytes, if it is known."""
    tensor_mesh: DeviceMesh | None
    forced: Placement | None = None
    """A placement whose modes override those that the model's size implies. `verify` passes the real model's."""

    @classmethod
    def of(cls, layout: Layout, topology: Topology, forced: Placement | None = None) -> "Machine":
        device = topology.device
        dtype = devices.compute_dtype(layout.precision, device)
        return cls(
            layout, topology.degrees, device, dtype, devices.dedicated_memory(device), topology.tensor_mesh, forced
        )

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda" or self.memory is not None


@dataclass(frozen=True)
class PreparedModel:
    """A model on the meta device, with its adapters and its tensor split, that is ready to be placed."""

    spec: ModelSpec
    scorer: Scorer
    splits: dict[str, Split]
    """The parameters that tensor parallelism has split."""
    fuses_kernels: bool
    trainable_shapes: dict[str, tuple[int, ...]]
    """The shapes of the trainable parameters before any splitting."""
    total_parameters: int
    notices: list[str]
    initial_values: InitialValues | None
    """It is None for a model that will never get weights."""
    frozen_but_changed: set[str]
    """Frozen weights that checkpoints must save: those that a pretrained adapter replaces, or has in towers."""
    coverage: Coverage
    flops: FlopCount

    @property
    def trainable_parameters(self) -> int:
        return sum(map(math.prod, self.trainable_shapes.values()))

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return list(block_list(self.scorer.transformer))


@dataclass(frozen=True)
class JoinedAdapter:
    solo_names: dict[str, str]
    """Maps each parameter's name in the joint model to its name in a solo run, which its checkpoints use too."""
    trainable_parameters: int
    coverage: Coverage
    initial_values: InitialValues | None
    frozen_but_changed: set[str]


@dataclass(frozen=True)
class JointModel:
    """One base with all of a job's adapters. `joint_model.py` builds it."""

    meta: MetaModel
    adapters: list[JoinedAdapter]
    mixes: bool
    """Whether a microbatch can hold several adapters' examples."""
    base_has_dropout: bool


@dataclass(frozen=True)
class Blueprint:
    """Which model to build, and where its weights come from. The `Machine` says how it is laid out."""

    spec: ModelSpec
    optimizer: Optimizer | None = None
    """None builds a frozen model, as for a teacher or for inference."""
    seed: int = 0
    joint: JointModel | None = None
    """It is set for a job of several adapters."""
    trained_weights: Callable[[MetaModel], SavedWeights] | None = None
    """Opens saved weights, which replace the base's weights and a new adapter's initial values."""

    @classmethod
    def of(cls, recipe: Recipe, spec: ModelSpec, joint: JointModel | None = None) -> "Blueprint":
        return cls(spec, recipe.optimizer, recipe.seed, joint)


def make_meta_model(spec: ModelSpec, optimizer: Optimizer | None, dtype: torch.dtype, with_weights: bool) -> MetaModel:
    """Builds the model with its adapters: frozen weights in `dtype`, trainable ones in fp32.

    Without an optimizer, all weights are frozen.
    """
    meta = build_meta_model(
        spec.base,
        spec.lora,
        vocab_size=spec.vocab_size,
        dtype=dtype,
        attention=spec.shortcuts.attention,
        with_weights=with_weights,
        towers=spec.unused_towers,
    )
    if optimizer is None:
        unload_towers(meta.transformer.requires_grad_(False), spec.unused_towers)
        return meta
    trainable = {name: parameter for name, parameter in meta.model.named_parameters() if parameter.requires_grad}
    check_patterns_match(optimizer, trainable)
    for name, parameter in trainable.items():
        in_frozen_tower = is_within(name, spec.towers) and not is_within(name, spec.trained_towers)
        if in_frozen_tower and not is_within(name, spec.unused_towers):  # `unload_towers` deals with the unused ones
            parameter.requires_grad_(False)
            if _belongs_to_the_adapter(name, meta):  # it stays in fp32, so that checkpoints get it without rounding
                parameter.data = parameter.data.float()
        elif not in_frozen_tower and any(re.search(pattern, name) for pattern in optimizer.disable_grad):
            if not spec.base.pretrained or name not in meta.origins:
                raise RecipeError(
                    f"optimizer.disable_grad: {name} is not in the base model, and frozen weights are not saved. "
                    "Narrow the pattern; to choose layers for LoRA, use target_modules or exclude_modules."
                )
            parameter.requires_grad_(False)
        else:
            parameter.data = parameter.data.float()
    # An adapter from PEFT may have weights in a tower. Those are kept, and reach checkpoints and exports unchanged.
    unload_towers(meta.transformer, spec.unused_towers, kept=set(trainable.values()) if spec.lora else ())
    if spec.trained_towers and not any(is_within(name, spec.trained_towers) for name in trainable):
        raise RecipeError(
            "model.train_vision: the adapter that the run continues has no weights in the tower. Merge it into the "
            "base, or remove the key."
        )
    if not any(parameter.requires_grad for parameter in meta.model.parameters()):
        raise RecipeError("optimizer.disable_grad freezes every parameter. Narrow the patterns.")
    return meta


def prepare_model(blueprint: Blueprint, machine: Machine, with_weights: bool) -> PreparedModel:
    """Applies adapters, quantisation, llmft's own forwards, and tensor parallelism, in that order.

    Without weights, the model can only be traced.
    """
    spec = blueprint.spec
    joint = blueprint.joint
    layout = machine.layout
    meta = joint.meta if joint else make_meta_model(spec, blueprint.optimizer, machine.dtype, with_weights)
    shapes = {name: tuple(p.shape) for name, p in meta.model.named_parameters() if p.requires_grad}
    total = sum(parameter.numel() for parameter in meta.model.parameters())
    coverage = Coverage.of(meta.transformer, spec.towers)
    flops = FlopCount.of(meta.transformer)
    notices = _quantize(meta, spec) if spec.settings.quantization else []
    if scheme := spec.base.scheme:
        kept_as = "NF4" if spec.settings.quantization else str(machine.dtype).removeprefix("torch.")
        hint = ""
        if spec.lora and blueprint.optimizer and kept_as != "NF4":
            hint = "; model.quantization: nf4 would keep it in 4 bits"
        notices.append(f"the base is an upload in {scheme.name}, and is decoded into {kept_as}{hint}")
    values = None
    changed: set[str] = set()
    if with_weights and joint:
        values = InitialValues(spec.base, meta, blueprint.seed, None, None, spec.new_token_ids)
    elif with_weights:
        values, changed = initial_values_of(blueprint, meta)

    is_on_cuda = machine.device.type == "cuda"
    if machine.forced:
        fuses_kernels = machine.forced.fuses_kernels
    else:
        fuses_kernels = layout.kernels == "auto" and (is_on_cuda or _is_worth_compiling_on_a_cpu(spec))
    if layout.kernels == "portable":
        kernels = Kernels(is_traced=not with_weights)
    elif with_weights:
        kernels = Kernels.for_device(machine.device, fuses_kernels)
    else:
        kernels = Kernels.for_tracing(is_on_cuda, fuses_kernels)
    is_hybrid = bool(spec.tiny and spec.tiny.observed.mixers)
    if is_hybrid and is_on_cuda and with_weights and layout.kernels == "auto" and not kernels.enabled & MIXERS:
        notices.append(
            "this model's hybrid layers run as plain torch code, which is slow. Install llmft[hybrid] for DeltaNet or "
            "mamba-ssm for Mamba, and causal-conv1d for both"
        )
    # A compiled block cannot be traced, so a trace uses the fused kernels instead. Compilation fuses at least as much.
    replace_forwards(meta.transformer, spec.shortcuts, kernels, is_compiled=layout.compile and with_weights)
    for layer in attention_that_keeps_scores(meta.transformer, spec.shortcuts, is_on_cuda):
        recompute_in_backward(layer)

    scorer = Scorer(meta.model, meta.transformer, spec.shortcuts, kernels, spec.settings.router_aux_loss_coef)
    scorer.mlp_tiles = MlpTiles(meta.transformer)
    scorer.train(blueprint.optimizer is not None)
    if spec.tower_parts and spec.processor:
        tower = Tower(meta.transformer, spec.tower_parts, spec.processor, kernels, FeatureCache())
        scorer.vision = Vision(meta.transformer, tower)
    if joint:
        scorer.switch = AdapterSwitch(meta.transformer, joint.mixes, joint.base_has_dropout)
    splits = split_layers(scorer, machine.tensor_mesh, layout.tp_config.sequence_parallel)
    return PreparedModel(spec, scorer, splits, fuses_kernels, shapes, total, notices, values, changed, coverage, flops)


def initial_values_of(blueprint: Blueprint, meta: MetaModel) -> tuple[InitialValues, set[str]]:
    """Returns the source of the model's first weights, and the names of frozen weights that differ from the base's."""
    spec = blueprint.spec
    if blueprint.trained_weights:
        saved = blueprint.trained_weights(meta)
        return InitialValues(spec.base, meta, blueprint.seed, spec.lora, saved, spec.new_token_ids), set()
    repository = Repository.of_adapter(spec.settings)
    adapter = SavedAdapter(repository, spec.base, meta) if repository else None
    values = InitialValues(spec.base, meta, blueprint.seed, spec.lora, adapter, spec.new_token_ids)
    return values, values.replaced_base_weights() | _frozen_adapter_weights(meta, spec)


def _frozen_adapter_weights(meta: MetaModel, spec: ModelSpec) -> set[str]:
    """The names of the frozen weights that an adapter from PEFT has in the towers. Checkpoints must keep them."""
    return {
        name
        for name, parameter in meta.model.named_parameters()
        if is_within(name, spec.towers) and not parameter.requires_grad
        if is_within(name, spec.unused_towers) or _belongs_to_the_adapter(name, meta)
    }


def _belongs_to_the_adapter(name: str, meta: MetaModel) -> bool:
    """Whether a parameter is new, as LoRA's factors are, or is the adapter's copy of one of the base's modules."""
    return name not in meta.origins or ".modules_to_save." in name


def _quantize(meta: MetaModel, spec: ModelSpec) -> list[str]:
    """Quantises the model in place, and returns notices for the user."""
    quantize_layers(meta, spec.spares_layers, spec.towers)
    if spec.quantizes_experts:
        return quantize_experts(meta)
    if fused_experts(meta.model):
        return ["this run began with its fused experts unquantised, so they stay at their full size"]
    return []


def _is_worth_compiling_on_a_cpu(spec: ModelSpec) -> bool:
    """The fused kernels take half a minute to compile, in which a toy model would have finished."""
    config = spec.base.config.get_text_config()
    return getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0) >= _SMALLEST_FUSED_ON_CPU
