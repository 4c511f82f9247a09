"""Decides everything about a model that follows from its config alone, and refuses the layouts that it rules out."""

import inspect
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from peft import LoraConfig
from transformers import AutoModelForCausalLM, PreTrainedModel

from llmft.checkpoint.reader import Checkpoint
from llmft.config.model import Model
from llmft.config.recipe import Recipe
from llmft.distributed.topology import Degrees
from llmft.errors import LayoutError, ModelError, RecipeError
from llmft.io import console
from llmft.io.progress import waiting_for
from llmft.io.repository import Repository
from llmft.layout.stages import head_cost
from llmft.layout.trials import prove_shortcuts, prove_tiles
from llmft.model.adapters.lora import (
    check_each_name_matches,
    keep_trained_tokens,
    lora_config,
    train_new_tokens,
)
from llmft.model.adapters.saved_adapter import embedding_rows, saved_tensor_names
from llmft.model.adapters.targets import adapt_vision, choose_targets
from llmft.model.adapters.wrapper_names import class_that_fits
from llmft.model.forward.scorer import Shortcuts
from llmft.model.forward.softmax_head import LogitTransform
from llmft.model.loading.architectures import auto_class, per_layer
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import empty_base
from llmft.model.loading.structure import block_list, is_within
from llmft.model.probing.tiny_model import TinyModel
from llmft.model.vision.tower import Processor, TowerParts
from llmft.parallel import context, pipeline, tensor


@dataclass(frozen=True)
class ModelSpec:
    settings: Model
    base: Base
    lora: LoraConfig | None
    vocab_size: int
    new_token_ids: list[int]
    tiny: TinyModel | None
    shortcuts: Shortcuts
    head_cost: float
    """The output head's time in units of one block's time. Only a pipeline needs it."""
    quantizes_experts: bool
    """Whether QLoRA quantises the fused experts. A run that began without that continues without it."""
    spares_layers: bool = True
    """Whether QLoRA skips the layers that a 4-bit upload keeps in 16 bits. This too stays as the run began."""
    processor: Processor | None = None
    """It is set only if the model is given images."""

    @property
    def blocks_return_tuples(self) -> bool:
        return bool(self.tiny and self.tiny.observed.blocks_return_tuples)

    @cached_property
    def can_tile_mlps(self) -> bool:
        return prove_tiles(self.tiny, self.shortcuts)

    @property
    def towers(self) -> tuple[str, ...]:
        return self.tiny.observed.towers if self.tiny else ()

    @property
    def unused_towers(self) -> tuple[str, ...]:
        """The towers that are not loaded, which without images are all of them."""
        return self.tiny.unused_towers if self.tiny else ()

    @property
    def tower_parts(self) -> TowerParts | None:
        return self.tiny.tower_parts if self.tiny else None

    @property
    def trained_towers(self) -> tuple[str, ...]:
        """The modules that `model.train_vision` names."""
        return self.tower_parts.trained(self.settings.train_vision) if self.tower_parts else ()


def specify_model(
    settings: Model,
    base: Base,
    degrees: Degrees,
    tokenizer_size: int = 0,
    new_token_ids: list[int] | None = None,
    checkpoint: Checkpoint | None = None,
    takes_stored_adapter: bool = False,
    processor: Processor | None = None,
) -> ModelSpec:
    """Resolves the model's class, vocabulary size and LoRA targets, and the optimisations that hold for it.

    `checkpoint` is the one that the run starts from, and the model gets a parameter for every weight in it. With
    `takes_stored_adapter`, the checkpoint's adapter is used if `settings` name none. With a `processor`, the model
    keeps its tower for images.
    """
    lora = lora_config(settings, is_classifier=bool(base.labels))
    adapter = Repository.of_adapter(settings)
    saved_names = [*(checkpoint.weight_shapes if checkpoint else ()), *(saved_tensor_names(adapter) if adapter else ())]
    base = class_that_fits(base, saved_names, lora)
    if processor:
        base = _with_its_tower(base, checkpoint)
    plain = empty_base(base)
    check_degrees(settings, base, plain, degrees)
    if processor:
        _require_features_as_input(plain)

    rows = plain.get_input_embeddings().weight.shape[0]
    new_ids = list(new_token_ids or [])
    if settings.allow_embedding_resizing:
        new_ids = sorted({*new_ids, *range(rows, tokenizer_size)})
    grown_for_adapter = range(rows, embedding_rows(adapter, lora, plain)) if adapter and lora else ()
    if lora and new_ids:
        train_new_tokens(lora, plain, new_ids)
    if lora and checkpoint and checkpoint.identity.lora:
        keep_trained_tokens(lora, checkpoint.identity.lora)
    new_ids = sorted({*new_ids, *grown_for_adapter, *(checkpoint.identity.new_token_ids if checkpoint else ())})

    with waiting_for("checking llmft's shortcuts on a tiny copy of the model"):
        tiny, shortcuts, notices = _try_out(_TrialSubject.of(base, degrees.head_splits, processor))
    if base.labels:  # the trials ran the same decoder as a language model, whose head does not matter here
        shortcuts = replace(shortcuts, head=LogitTransform(len(base.labels)))
        notices = [notice for notice in notices if "output head" not in notice]
    parts = tiny.tower_parts if tiny else None
    trained = parts.trained(settings.train_vision) if parts else ()
    if parts and settings.train_vision != "none" and not parts.projectors:
        raise RecipeError(
            f"model.train_vision: only none works for this {base.config.model_type} model, whose projector is no "
            "module of its own."
        )
    if lora:
        towers = tiny.observed.towers if tiny else ()
        has_tower_adapters = any(".lora_" in name and is_within(name, towers) for name in saved_names)
        if not adapter:
            check_each_name_matches(plain, lora)
        experts = settings.lora.experts if settings.lora and not adapter else None
        in_tower = adapt_vision(lora, plain, trained, parts.projectors.values()) if parts and not adapter else set()
        lora = choose_targets(lora, plain, () if has_tower_adapters and not in_tower else towers, experts, in_tower)
    elif checkpoint and checkpoint.identity.lora and takes_stored_adapter:
        lora = LoraConfig.from_peft_type(**checkpoint.identity.lora)
    check_splits_by_heads(base, shortcuts, degrees)
    for notice in notices:
        console.notice(notice)
    cost = head_cost(plain) if degrees.pipeline > 1 else 0.0
    quantized_base = checkpoint.identity.base if checkpoint and checkpoint.identity.base.quantization else None
    quantizes_experts = quantized_base.quantizes_experts if quantized_base else True
    spares_layers = quantized_base.spares_layers if quantized_base else True
    vocab_size = max(rows, max(new_ids, default=0) + 1)
    return ModelSpec(
        settings, base, lora, vocab_size, new_ids, tiny, shortcuts, cost, quantizes_experts, spares_layers, processor
    )


def _with_its_tower(base: Base, checkpoint: Checkpoint | None) -> Base:
    if checkpoint and base.has_two_classes and not base.as_wrapper:
        raise ModelError(
            f"{checkpoint.path} was trained on text, as a class that has no tower for images. Name it as "
            "model.pretrained_model_name_or_path; or export it with `llmft export-hf`, and name the export."
        )
    return replace(base, as_wrapper=True)


def _require_features_as_input(plain: PreTrainedModel) -> None:
    if "mm_encoder_outputs" not in inspect.signature(plain.forward).parameters:
        raise ModelError(
            f"model.pretrained_model_name_or_path: transformers' {type(plain).__name__} does not take an image's "
            "features apart from its pixels, so llmft can train it only on text."
        )


@dataclass(frozen=True)
class _TrialSubject:
    """The key under which the parity checks' results are cached. Equal subjects must have the same results."""

    settings: tuple[str, bool, bool, str | None]
    head_splits: int
    base: Base = field(compare=False)
    processor: Processor | None = field(compare=False)

    @classmethod
    def of(cls, base: Base, head_splits: int, processor: Processor | None) -> "_TrialSubject":
        digest = processor.digest if processor else None
        settings = (repr(base.config.to_dict()), base.trust_remote_code, base.as_wrapper, digest)
        return cls(settings, head_splits, base, processor)


@lru_cache(maxsize=2)  # all adapters of a job ask about the same base, and perhaps the same teacher
def _try_out(subject: _TrialSubject) -> tuple[TinyModel | None, Shortcuts, list[str]]:
    base = subject.base
    tiny = TinyModel.of(base.config, base.trust_remote_code, subject.head_splits, base.as_wrapper)
    _check_runs_on_text(base, tiny)
    if subject.processor:
        tiny = _with_images(base, tiny, subject.processor)
    return tiny, *prove_shortcuts(base.config, tiny)


def _with_images(base: Base, tiny: TinyModel | None, processor: Processor) -> TinyModel:
    problem = "it could not be made small"
    try:
        if tiny:
            return tiny.with_images(base.config, processor)
    except Exception as error:  # the model's code may fail in any way
        problem = str(error).partition("\n")[0]
    raise ModelError(
        f"model.pretrained_model_name_or_path: a tiny copy of this {base.config.model_type} model did not run on "
        f"images ({problem:.200}), so llmft can train it only on text."
    )


def check_degrees(settings: Model, base: Base, plain: PreTrainedModel, degrees: Degrees) -> None:
    """Refuses parallel degrees that the model's shape rules out. `plain` is the base model on the meta device."""
    config = base.config.get_text_config()
    heads = {count or 1 for count in per_layer(config, "num_attention_heads")}
    if degrees.tensor > 1:
        tensor.check_plan(plain)
        key_value_heads = set(filter(None, per_layer(config, "num_key_value_heads"))) or heads
        tensor.check_heads(heads, key_value_heads, degrees.tensor)
    if degrees.context > 1:
        context.check_heads(heads, degrees.tensor, degrees.context)
    if degrees.pipeline > 1:
        pipeline.check_depth(len(block_list(plain)), degrees.pipeline)
    _check_router_loss(settings, base, degrees)


def assumed_token_ids(recipe: Recipe, base: Base) -> list[int]:
    """Guesses the ids of `tokenizer.add_tokens` without reading the tokenizer, by assuming that each token is new."""
    rows = base.config.get_text_config().vocab_size
    return list(range(rows, rows + len(recipe.tokenizer.add_tokens)))


def _check_runs_on_text(base: Base, tiny: TinyModel | None) -> None:
    start = f"model.pretrained_model_name_or_path: this {base.config.model_type} model"
    if tiny is None and auto_class(base.config) is not AutoModelForCausalLM:
        raise ModelError(f"{start} did not run on text alone, as a tiny copy. Name a model that continues a text.")
    if tiny and not tiny.is_causal:
        fix = "Name a causal language model."
        if getattr(base.config, "is_decoder", None) is False:
            fix = "Set model.config_overrides.is_decoder: true, or name a causal language model."
        raise ModelError(f"{start} lets a token see those after it, so it would copy its targets. {fix}")


def check_splits_by_heads(base: Base, shortcuts: Shortcuts, degrees: Degrees) -> None:
    """Refuses context parallelism unless all mixing between tokens goes through llmft's packed attention."""
    if degrees.context == 1:
        return
    start = f"{context.KEY}: only 1 works for this {base.config.model_type} model"
    if shortcuts.mixers:
        kinds = ", ".join(sorted(shortcuts.mixers))
        raise LayoutError(f"{start}, whose hybrid layers ({kinds}) need a sequence's tokens on one rank.")
    if not shortcuts.packs:
        raise LayoutError(f"{start}, which runs its own attention, on padded rows.")


def _check_router_loss(settings: Model, base: Base, degrees: Degrees) -> None:
    if settings.router_aux_loss_coef and degrees.pipeline > 1:
        raise LayoutError(f"{pipeline.KEY}: only 1 works with model.router_aux_loss_coef. Remove one of the two.")
    if settings.router_aux_loss_coef and not hasattr(base.config.get_text_config(), "output_router_logits"):
        raise RecipeError(
            f"model.router_aux_loss_coef: a {base.config.model_type} model has no router. Remove the key."
        )
    if settings.config_overrides.keys() & {"output_router_logits", "router_aux_loss_coef"}:
        raise RecipeError("model.config_overrides: set the router's loss with model.router_aux_loss_coef instead.")
