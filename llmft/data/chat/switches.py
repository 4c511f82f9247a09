"""Finds a chat template's switches, such as `enable_thinking`, and the value that makes training match inference.

A model is asked with the template's generation prompt, so its answers should be trained after those very tokens. A
thinking template often breaks that. Qwen3.5 prompts with `<think>`, `\\n`, but writes `<think>`, `\\n\\n` before an
answer that has no reasoning: the text starts alike, and the ids do not.
"""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import nodes

from llmft.config.data import check_template_kwargs
from llmft.data.chat.messages import REASONING_KEYS, Conversation
from llmft.data.chat.templates import OTHER_TEMPLATE, Template, shared_length
from llmft.data.encode.tokenizer import HfTokenizer, template_texts
from llmft.data.readers.rows import BadRow, excerpt

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers adds this tag to Jinja.
_CONTEXT = 100
"""This many characters on each side of the prompt's end are enough to decide its last tokens."""


def template_variables(tokenizer: HfTokenizer) -> dict[str, list[Any]]:
    """Maps each variable of the template to the values worth trying: false, true, and those it is compared with."""
    return {name: values for text in template_texts(tokenizer) for name, values in _variables(text).items()}


@lru_cache(maxsize=8)
def _variables(source: str) -> dict[str, list[Any]]:
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
    except jinja2.TemplateSyntaxError:  # Rendering reports this error later.
        return {}
    found: dict[str, list[Any]] = {node.name: [False, True] for node in tree.find_all(nodes.Name) if node.ctx == "load"}
    for test in tree.find_all(nodes.Compare):
        if isinstance(test.expr, nodes.Name):
            values = found[test.expr.name]
            values += [node.value for node in test.find_all(nodes.Const) if node.value not in values]
    return found


def misplaced_variables(tokenizer: HfTokenizer, tokenizer_kwargs: dict[str, Any]) -> list[str]:
    """Returns the keys of `tokenizer.kwargs` that are meant for the template, which they never reach."""
    usual = ("enable_thinking", "reasoning_effort", "chat_template_kwargs")
    names = [name for name in tokenizer_kwargs if name not in tokenizer.special_tokens_map]
    return [name for name in names if name in usual or name in template_variables(tokenizer)]


def has_reasoning(message: dict[str, Any]) -> bool:
    return "</think>" in message["content"] or any(key in message for key in REASONING_KEYS)


def mending_switch(tokenizer: HfTokenizer, day: date | None, conversation: Conversation) -> dict[str, Any]:
    """Returns the template argument with which the last answer follows the generation prompt's ids.

    The result is empty if that is so already, or if only a change to the conversation's arguments would make it so.
    """
    if not _untrained_tokens(tokenizer, day, conversation):
        return {}
    variables = template_variables(tokenizer)
    names = variables.keys() - tokenizer.special_tokens_map.keys() - conversation.template_kwargs.keys()
    for name in sorted(names, key=lambda name: (name != "enable_thinking", "think" not in name, name)):
        for value in variables[name]:
            switched = replace(conversation, template_kwargs=conversation.template_kwargs | {name: value})
            if _agrees(tokenizer, day, switched):
                return {name: value}
    return {}


def unwritten_opening_fault(
    tokenizer: HfTokenizer, day: date | None, conversation: Conversation, opening: str
) -> BadRow:
    """Builds the error for an answer that does not follow the template's generation prompt under any switch."""
    *earlier, answer = conversation.messages
    fix = "Change how the answers start"
    if not has_reasoning(answer):
        for key in REASONING_KEYS:
            if _agrees(tokenizer, day, replace(conversation, messages=[*earlier, {**answer, key: "Let me see."}])):
                fix = f"Give each answer its `{key}`"
    for name in conversation.template_kwargs:
        others = {key: value for key, value in conversation.template_kwargs.items() if key != name}
        without = replace(conversation, template_kwargs=others)
        if _agrees(tokenizer, day, without) or mending_switch(tokenizer, day, without):
            fix = f"Remove {name} from chat_template_kwargs"
    return BadRow(
        f"at inference the chat template opens an answer with {excerpt(opening)}, which it does not write before this "
        f"one, so the model would be asked in a way that it was not trained on. {fix}, or {OTHER_TEMPLATE}."
    )


def _agrees(tokenizer: HfTokenizer, day: date | None, conversation: Conversation) -> bool:
    """Whether the conversation can be rendered, and its last answer follows the generation prompt's ids."""
    with suppress(BadRow, ValueError):
        check_template_kwargs(conversation.template_kwargs)
        return not _untrained_tokens(tokenizer, day, conversation)
    return False


def _untrained_tokens(tokenizer: HfTokenizer, day: date | None, conversation: Conversation) -> list[int]:
    """Returns the generation prompt's ids, from where the whole conversation's ids stop following them."""
    template = Template(tokenizer, day, conversation.template_kwargs)
    prompt = template.render(conversation.messages[:-1], conversation.tools, prompt=True)
    whole = template.render(conversation.messages, conversation.tools)
    shared = shared_length(prompt, whole)
    start = max(shared - _CONTEXT, 0)
    excerpts = [prompt[start : shared + _CONTEXT], whole[start : shared + 2 * _CONTEXT]]
    prompt_ids, trained_ids = tokenizer(excerpts, add_special_tokens=False, verbose=False)["input_ids"]
    return list(prompt_ids[shared_length(prompt_ids, trained_ids) :])
