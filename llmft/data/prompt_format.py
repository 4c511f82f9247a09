"""The record of how training turned a prompt into tokens, which checkpoints and exports keep for inference.

    {"kind": "chat", "system": "Be brief.", "chat_template_kwargs": {"enable_thinking": false}}

`kind` is chat, alpaca, plain or text. What came from `${oc.env:...}` may be a secret, so files hold its expression in
its place, under `system_expression` or `chat_template_kwargs_expression`.
"""

from collections import defaultdict
from fractions import Fraction
from typing import Any

from llmft.config import yaml_parsing
from llmft.config.data import Dataset, written_sections
from llmft.config.environment import Unresolved, leaves, resolve_the_rest
from llmft.config.recipe import Recipe
from llmft.errors import RecipeError

PromptFormat = dict[str, Any]


def of_mixture(formats: list[PromptFormat], shares: list[Fraction], dataset: Dataset) -> tuple[PromptFormat, list[str]]:
    """The kind of most examples that have a prompt, with what the sources of that kind share; and notices."""
    share_of_kind: dict[str, Fraction] = defaultdict(Fraction)
    for own, share in zip(formats, shares, strict=True):
        share_of_kind[own["kind"]] += share
    kind = max(share_of_kind, key=lambda kind: (kind != "text", share_of_kind[kind]))
    notices = []
    if len(share_of_kind.keys() - {"text"}) > 1:
        notices.append(
            f"the sources are formatted in several ways ({', '.join(share_of_kind)}); generation uses {kind}"
        )
    merged: PromptFormat = {"kind": kind, "system": None}
    for name in ("system", "chat_template_kwargs"):
        value, *others = (own.get(name) for own in formats if own["kind"] == kind)
        if any(other != value for other in others):
            value = getattr(dataset, name)
            notices.append(f"the sources differ in {name}; generation uses {'that beside mix' if value else 'none'}")
        if value:
            merged[name] = value
    return merged, notices


def without_environment(prompt_format: PromptFormat, recipe: Recipe) -> PromptFormat:
    public, dataset = dict(prompt_format), recipe.train_loader.dataset
    written = written_sections(resolve_the_rest(recipe.written))
    for settings, keys in zip([dataset, *(dataset.mix or ())], written, strict=False):
        system, kwargs = keys.get("system"), keys.get("chat_template_kwargs")
        if _is_private(system) and settings.system and public.get("system") == settings.system:
            public |= {"system": None, "system_expression": system}
        used = public.get("chat_template_kwargs", {})
        names = [name for name, value in settings.chat_template_kwargs.items() if used.get(name) == value]
        if isinstance(kwargs, dict):
            names = [name for name in names if _is_private(kwargs.get(name))]
            kwargs = {name: kwargs[name] for name in names}
        if names and _is_private(kwargs):
            public["chat_template_kwargs"] = {name: value for name, value in used.items() if name not in names}
            public["chat_template_kwargs_expression"] = kwargs
    return public


def with_environment(prompt_format: PromptFormat) -> PromptFormat:
    """What training took from the environment is taken from there again."""
    restored = dict(prompt_format)
    for name, noun in (("system", "system message"), ("chat_template_kwargs", "chat_template_kwargs")):
        if not (expression := prompt_format.get(f"{name}_expression")):
            continue
        value = yaml_parsing.select({name: expression}, name)
        if value is None:
            raise RecipeError(
                f"training's {noun} was {expression}, which is not set here. Set it as it was, since the model has "
                "learned to answer with it."
            )
        restored[name] = value | prompt_format[name] if isinstance(value, dict) else value
    return restored


def _is_private(written: Any) -> bool:
    return any(isinstance(leaf, Unresolved) for _, leaf in leaves(written))
