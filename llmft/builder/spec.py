"""All that is decided about a model from its config alone, and the layouts that its config rules out."""

from dataclasses import dataclass

from peft import LoraConfig

from llmft import console
from llmft.builder.stages import head_cost
from llmft.builder.trials import prove_shortcuts
from llmft.config.model import Model
from llmft.config.recipe import Recipe
from llmft.errors import LayoutError, RecipeError
from llmft.model.adapters.lora import adapter_repository, lora_config, train_new_tokens
from llmft.model.adapters.saved_adapter import embedding_rows
from llmft.model.forward.scorer import Shortcuts
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import block_list, empty_transformer
from llmft.model.probing.tiny_model import TinyModel
from llmft.parallel import pipeline, tensor
from llmft.topology import Degrees


@dataclass(frozen=True)
class ModelSpec:
    base: Base
    lora: LoraConfig | None
    vocab_size: int
    new_token_ids: list[int]
    tiny: TinyModel | None
    shortcuts: Shortcuts
    head_cost: float
    """The time of the output head, in blocks. Only a pipeline needs it."""

    @property
    def blocks_return_tuples(self) -> bool:
        return bool(self.tiny and self.tiny.blocks_return_tuples)


def specify_model(
    settings: Model, base: Base, degrees: Degrees, tokenizer_size: int = 0, new_token_ids: list[int] | None = None
) -> ModelSpec:
    plain = empty_transformer(base.config, base.trust_remote_code)
    if degrees.tensor > 1:
        tensor.check_plan(plain)
        tensor.check_heads(base.config, degrees.tensor)
    if degrees.pipeline > 1:
        pipeline.check_depth(len(block_list(plain)), degrees.pipeline)
    _check_router_loss(settings, base, degrees)

    rows, new_ids = plain.get_input_embeddings().weight.shape[0], list(new_token_ids or [])
    if settings.allow_embedding_resizing:
        new_ids = sorted({*new_ids, *range(rows, tokenizer_size)})
    lora = lora_config(settings)
    adapter = adapter_repository(settings)
    grown_for_adapter = range(rows, embedding_rows(adapter, lora, plain)) if adapter and lora else ()
    if lora and new_ids:
        train_new_tokens(lora, plain, new_ids)
    new_ids = sorted({*new_ids, *grown_for_adapter})

    tiny = TinyModel.of(base.config, base.trust_remote_code, degrees.tensor)
    shortcuts, notices = prove_shortcuts(base.config, tiny)
    for notice in notices:
        console.notice(notice)
    cost = head_cost(plain) if degrees.pipeline > 1 else 0.0
    return ModelSpec(base, lora, max(rows, max(new_ids, default=0) + 1), new_ids, tiny, shortcuts, cost)


def assumed_token_ids(recipe: Recipe, base: Base) -> list[int]:
    """The ids of `tokenizer.add_tokens` where the tokenizer is not read: every one is taken to need a new row."""
    rows = base.config.get_text_config().vocab_size
    return list(range(rows, rows + len(recipe.tokenizer.add_tokens)))


def _check_router_loss(settings: Model, base: Base, degrees: Degrees) -> None:
    if settings.router_aux_loss_coef and degrees.pipeline > 1:
        raise LayoutError(f"{pipeline.KEY}: only 1 works with model.router_aux_loss_coef. Remove one of the two.")
    if settings.router_aux_loss_coef and not hasattr(base.config, "output_router_logits"):
        raise RecipeError(
            f"model.router_aux_loss_coef: a {base.config.model_type} model has no router. Remove the key."
        )
    if settings.config_overrides.keys() & {"output_router_logits", "router_aux_loss_coef"}:
        raise RecipeError("model.config_overrides: set the router's loss with model.router_aux_loss_coef instead.")
