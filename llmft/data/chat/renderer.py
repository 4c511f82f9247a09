"""Renders a data set's conversations, each with its own template arguments, and tells what went amiss."""

import json
import re
from datetime import date
from functools import cached_property
from typing import Any

from llmft.data.chat.masks import AnswerFinder, Rendered
from llmft.data.chat.messages import Conversation
from llmft.data.chat.repeats import without_repeats
from llmft.data.chat.switches import has_reasoning, prompt_notice, template_variables
from llmft.data.chat.templates import Template
from llmft.data.readers.rows import BadRow, excerpt
from llmft.data.tally import RowNotes
from llmft.data.tokenizer import HfTokenizer
from llmft.errors import DataError

_MOST_REMEMBERED = 64
"""Rows may all have arguments of their own, such as `documents`."""


def kwargs_key(kwargs: dict[str, Any]) -> str:
    return json.dumps(kwargs, sort_keys=True, default=str) if kwargs else "{}"


class ChatRenderer:
    def __init__(self, tokenizer: HfTokenizer, day: date | None, kwargs: dict[str, Any]) -> None:
        """`kwargs` are the data set's `chat_template_kwargs`."""
        self._tokenizer, self._day = tokenizer, day
        self.template = Template(tokenizer, day, kwargs)
        self._finders = {kwargs_key(kwargs): AnswerFinder(self.template)}
        self._prompt_notices: dict[tuple[Any, ...], str | None] = {}

    def render(self, conversation: Conversation, notes: RowNotes) -> Rendered:
        """Raises `BadRow`."""
        finder = self._finder(conversation.template_kwargs)
        rendered = finder.find(without_repeats(conversation, finder.template, notes))
        found = set(rendered.notes)
        if any(self._special_token_pattern.search(message["content"]) for message in conversation.messages):
            if getattr(self._tokenizer, "sanitize_control_tokens", False):
                raise BadRow(
                    "a message spells out a special token, which this tokenizer would escape. Remove it, or set "
                    "tokenizer.kwargs.sanitize_control_tokens: false to read it as that token."
                )
            found.add("a message spells out a special token, which is read as that token")
        if rendered.answers and conversation.messages[-1]["role"] != "assistant":
            found.add("the conversation goes on after its last answer, and nothing is learned from that part")
        for name in conversation.template_kwargs:
            if name not in self._variables:
                found.add(f"the chat template has no variable {excerpt(name)}, so chat_template_kwargs sets it in vain")
        for note in sorted(found):
            notes.note(note)
        return rendered

    def generation_prompt(self, conversation: Conversation) -> str:
        """For the conversation's last answer."""
        template = self._finder(conversation.template_kwargs).template
        return template.render(conversation.messages[:-1], conversation.tools or None, prompt=True)

    def check_prompt(self, rendered: Rendered, joined_text: str, notes: RowNotes) -> None:
        """Tells if the last answer is trained after other ids than the generation prompt's.

        `joined_text` is the end of the prompt that shares a token with the answer. Only a row with such text, or one
        that lacks a part of the prompt, can differ; and one row of each kind is enough to try.
        """
        conversation = rendered.conversation
        roles = [message["role"] for message in conversation.messages[-2:]]
        if not (joined_text or rendered.unwritten_opening) or roles[0] == "assistant" or roles[-1] != "assistant":
            return
        kind = (kwargs_key(conversation.template_kwargs), joined_text, rendered.unwritten_opening, roles[0])
        key = (*kind, has_reasoning(conversation.messages[-1]))
        if key not in self._prompt_notices:
            _make_room(self._prompt_notices)
            self._prompt_notices[key] = prompt_notice(self._tokenizer, self._day, conversation)
        if notice := self._prompt_notices[key]:
            notes.note(notice)

    def _finder(self, kwargs: dict[str, Any]) -> AnswerFinder:
        key = kwargs_key(kwargs)
        if key not in self._finders:
            _make_room(self._finders)
            try:
                self._finders[key] = AnswerFinder(Template(self._tokenizer, self._day, kwargs))
            except DataError as error:  # it works with the data set's arguments, so the row is at fault
                raise BadRow(f"check the row's chat_template_kwargs. {error}") from None
        return self._finders[key]

    @cached_property
    def _variables(self) -> set[str]:
        return set(template_variables(self._tokenizer))

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        tokens = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def _make_room(remembered: dict[Any, Any]) -> None:
    if len(remembered) >= _MOST_REMEMBERED:
        del remembered[next(iter(remembered))]
