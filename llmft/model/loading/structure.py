"""Finds a model's blocks, towers, experts and routers from how it is built, never from its family's name."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

CLASSIFIER_SUFFIX = "ForSequenceClassification"
SCORE_LAYER = "score"
"""What transformers calls a classifier's head."""


def language_model(transformer: PreTrainedModel) -> PreTrainedModel:
    """The submodel of a multimodal wrapper that is built from the text config. A plain model is returned as it is."""
    text_config = transformer.config.get_text_config()
    submodels = (module for module in transformer.modules() if isinstance(module, PreTrainedModel))
    return next((module for module in submodels if module.config is text_config), transformer)


def is_classifier(transformer: Any) -> bool:
    """Whether the model has a head of classes, or of one score, in place of the vocabulary's."""
    return type(transformer).__name__.endswith(CLASSIFIER_SUFFIX)


def output_layer(transformer: Any) -> Any:
    return getattr(transformer, SCORE_LAYER) if is_classifier(transformer) else transformer.get_output_embeddings()


def block_list(transformer: PreTrainedModel) -> nn.ModuleList:
    """The decoder's blocks, which are taken to be the `ModuleList` that holds the most parameters."""
    text_model = language_model(transformer)
    lists = [module for module in text_model.modules() if isinstance(module, nn.ModuleList)]
    in_decoder = [module for module in text_model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return max(in_decoder or lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=nn.ModuleList())


def around_the_blocks(transformer: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules that contain the blocks, at any depth, but not the head. They are keyed by name."""
    blocks = block_list(transformer)
    head = output_layer(transformer)
    return {
        name: module
        for name, module in _ancestors(transformer, blocks).items()
        if module is not transformer and head not in module.modules()
    }


def beside_the_language_model(transformer: PreTrainedModel) -> list[str]:
    """The names of a wrapper's other modules and parameters. Those that text never reaches are its towers."""
    text_model = language_model(transformer)
    names = []
    for name, ancestor in _ancestors(transformer, text_model).items():
        prefix = f"{name}." if name else ""
        names += [prefix + attribute for attribute, _ in ancestor.named_parameters(recurse=False)]
        for attribute, child in ancestor.named_children():
            is_for_text = {text_model, output_layer(transformer)} & set(child.modules())
            if not is_for_text and any(True for _ in child.parameters()):
                names.append(prefix + attribute)
    return names


def is_within(name: str, parts: Iterable[str]) -> bool:
    """Whether the named module or parameter is one of these parts or inside one. `name` may have PEFT's prefix."""
    return f"{name.removeprefix('base_model.model.')}.".startswith(tuple(f"{part}." for part in parts))


def token_tables(transformer: PreTrainedModel) -> list[Any]:
    """The layers with a row for each token: the embedding, the head, and any per-layer table, as Gemma 4 has."""
    tables = [transformer.get_input_embeddings(), transformer.get_output_embeddings()]
    if getattr(transformer.config.get_text_config(), "hidden_size_per_layer_input", None):
        tables.append(transformer.get_per_layer_input_embeddings())
    return [table for table in tables if table is not None]


def fused_experts(model: nn.Module) -> list[str]:
    """The names of the parameters that each hold one matrix for every expert of a layer."""
    return [
        f"{name}.{attribute}"
        for name, module in model.named_modules()
        if "Expert" in type(module).__name__
        for attribute, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1 and "bias" not in attribute
    ]


def is_router(name: str, module: nn.Module) -> bool:
    return "Router" in type(module).__name__ or name.rpartition(".")[2] in ("router", "gate")


def _ancestors(root: nn.Module, part: nn.Module) -> dict[str, nn.Module]:
    """The modules that contain `part`, from `root` down, keyed by name."""
    path = next((name for name, module in root.named_modules() if module is part), "")
    steps = path.split(".") if path else []
    names = [".".join(steps[:depth]) for depth in range(len(steps))]
    return {name: root.get_submodule(name) for name in names}
