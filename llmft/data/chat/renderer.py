"""Renders a data set's conversations so that each answer follows the very prompt that it would get at inference.

Two things stand in the way. A thinking template may prompt with other tokens than it writes before an answer, which
one of its switches mends (see `switches.py`). And a template may rewrite an answer once the conversation goes on, as
Qwen3's does when it drops earlier reasoning. Such a conversation is rendered again up to each rewritten answer.

Before a conversation is rendered, it loses what the template would write a second time. Rows in the Hermes format, for
example, spell out the list of tools and the tags around each tool result.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from llmft.data.chat.masks import AnswerFinder, Rendered, is_written_whole
from llmft.data.chat.messages import SYSTEM_ROLES, Conversation, Message
from llmft.data.chat.switches import has_reasoning, mending_switch, template_variables, unwritten_opening_fault
from llmft.data.chat.templates import HISTORY_PROBES, OTHER_TEMPLATE, Template, special_token_pattern
from llmft.data.chat.tools import tool_names
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, excerpt
from llmft.data.tally import RowNotes
from llmft.errors import DataError, did_you_mean

_MOST_REMEMBERED = 64
"""The size of each cache. It is bounded because every row may have other template arguments, such as `documents`."""
_OPENING_TAG = re.compile(r"\s*<(\w+)>")


def kwargs_key(kwargs: dict[str, Any]) -> str:
    return json.dumps(kwargs, sort_keys=True, default=str) if kwargs else "{}"


class ChatRenderer:
    """`prompt`, `each_in_one` and `in_pieces` each render one kind of row, and raise `BadRow` if they cannot."""

    def __init__(self, tokenizer: HfTokenizer, day: date | None, kwargs: dict[str, Any]) -> None:
        """`kwargs` are the data set's `chat_template_kwargs`."""
        self._tokenizer = tokenizer
        self._day = day
        self.template = Template(tokenizer, day, kwargs)
        self._finders = {kwargs_key(kwargs): AnswerFinder(self.template)}
        self._switches: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._rewrites_history: dict[str, bool] = {}

    def prompt(self, conversation: Conversation, notes: RowNotes) -> Rendered:
        """Renders a prompt for the model to answer. The conversation's last answer is only a placeholder."""
        rendered = self._find(self._checked(conversation, notes))
        return _noted(rendered, notes)

    def each_in_one(self, conversations: list[Conversation], notes: RowNotes) -> list[Rendered]:
        """Renders answers that are judged whole, such as a pair's, in one piece each and with the same switch."""
        found = [self._find(self._checked(conversation, notes)) for conversation in conversations]
        switch, *others = map(self._switch_for, found)
        if any(other != switch for other in others):
            switch = {}
        results = [self._as_asked(rendered, switch, notes) for rendered in found]
        for rendered in results:
            if any(answer.is_learned and answer.message in rendered.altered for answer in rendered.answers[:-1]):
                notes.note("the chat template rewrites an answer's earlier turns, which are compared as it writes them")
        return [_noted(rendered, notes) for rendered in results]

    def in_pieces(self, conversation: Conversation, notes: RowNotes) -> list[Rendered]:
        """Returns the fewest renderings that hold each learned answer as the model would give it, shortest first."""
        whole = self._find(self._checked(conversation, notes))
        conversation = whole.conversation
        learned = sorted({answer.message for answer in whole.answers if answer.is_learned})
        earlier = set(learned) - {len(conversation.messages) - 1}
        if not (earlier and (earlier & whole.altered or self._is_history_rewritten(conversation.template_kwargs))):
            return [_noted(self._as_asked(whole, self._switch_for(whole), notes), notes)]

        # Each piece is a rendering, with the indices of the answers that are learned from it.
        pieces: list[tuple[Rendered, set[int]]] = []
        for index in reversed(learned):
            prefix = self._find(replace(conversation, messages=conversation.messages[: index + 1]))
            prefix = self._as_asked(prefix, self._switch_for(prefix), notes)
            if not (pieces and _starts_with(pieces[-1][0], prefix)):
                pieces.append((_noted(prefix, notes), set()))
            pieces[-1][1].add(index)
            if sum(len(piece.text) for piece, _ in pieces) > MAX_ROW_CHARACTERS:
                raise BadRow(
                    "the chat template rewrites earlier answers, so each is learned with its own copy of the turns "
                    f"before it. That passes the limit of {MAX_ROW_CHARACTERS:,} characters. Split the conversation."
                )
        if len(pieces) > 1:
            notes.note("the chat template rewrites earlier answers, so each is an example of its own, as it was asked")
        return [_learning_only(*piece, is_first=piece is pieces[-1]) for piece in reversed(pieces)]

    def generation_prompt(self, conversation: Conversation) -> str:
        """Returns the prompt with which the model would be asked for the conversation's last answer."""
        template = self.template_for(conversation)
        if prefill := conversation.prefill:
            return template.render_unfinished([*conversation.messages[:-1], prefill], conversation.tools)
        return template.render(conversation.messages[:-1], conversation.tools, prompt=True)

    def template_for(self, conversation: Conversation) -> Template:
        return self._finder(conversation.template_kwargs).template

    def _checked(self, conversation: Conversation, notes: RowNotes) -> Conversation:
        """Checks a conversation before it is rendered, and returns it without what the template would repeat."""
        if any(self._special_token_pattern.search(message["content"]) for message in conversation.messages):
            if getattr(self._tokenizer, "sanitize_control_tokens", False):
                raise BadRow(
                    "a message spells out a special token, which this tokenizer would escape. Remove it, or set "
                    "tokenizer.kwargs.sanitize_control_tokens: false to read it as that token."
                )
            notes.note("a message spells out a special token, which is read as that token")
        roles = [message["role"] for message in conversation.messages]
        if "assistant" in roles and roles[-1] != "assistant":
            notes.note("the conversation goes on after its last answer, and nothing is learned from that part")
        for name in sorted(conversation.template_kwargs.keys() - self._variables):
            about_thinking = [variable for variable in self._variables if "think" in variable or "reason" in variable]
            if suggestion := did_you_mean(name, about_thinking):
                raise BadRow(f"chat_template_kwargs: the chat template has no variable {excerpt(name)}.{suggestion}")
            notes.note(f"the chat template has no variable {excerpt(name)}, so chat_template_kwargs sets it in vain")
        return without_repeats(conversation, self.template_for(conversation), notes)

    def _find(self, conversation: Conversation) -> Rendered:
        return self._finder(conversation.template_kwargs).find(conversation)

    def _switch_for(self, rendered: Rendered) -> dict[str, Any]:
        """Returns the template argument, if any, with which the last answer follows its generation prompt.

        Only an answer that lacks a part of that prompt, or that starts with white space, can need one.
        """
        conversation = rendered.conversation
        if not _ends_with_an_asked_answer(rendered):
            return {}
        first_character = rendered.text[rendered.answers[-1].start]
        if not (rendered.unwritten_opening or first_character.isspace()):
            return {}
        *_, question, answer = conversation.messages
        kind = (kwargs_key(conversation.template_kwargs), rendered.unwritten_opening, question["role"])
        key = (*kind, has_reasoning(answer), first_character if first_character.isspace() else "")
        if key not in self._switches:  # It is enough to try one row of each kind.
            _make_room(self._switches)
            self._switches[key] = mending_switch(self._tokenizer, self._day, conversation)
        return self._switches[key]

    def _as_asked(self, rendered: Rendered, switch: dict[str, Any], notes: RowNotes) -> Rendered:
        """Renders again with the switch. Refuses a last answer that still is not as the model would give it."""
        conversation = rendered.conversation
        for name, value in switch.items():
            notes.note(f"the chat template gets {name}: {json.dumps(value)}, so that it prompts as it was trained")
            conversation = replace(conversation, template_kwargs=conversation.template_kwargs | {name: value})
            rendered = self._find(conversation)
        if not _ends_with_an_asked_answer(rendered) or rendered.answers[-1].message not in rendered.altered:
            return rendered
        if not is_written_whole(conversation.messages[-1], rendered.text, with_reasoning_key=False):
            raise BadRow(
                "the chat template drops or rewrites a part of an answer, such as its reasoning, which would then not "
                f"be learned. Remove that part, or {OTHER_TEMPLATE} that keeps it."
            )
        if rendered.unwritten_opening:
            raise unwritten_opening_fault(self._tokenizer, self._day, conversation, rendered.unwritten_opening)
        notes.note("the chat template has no place for a message's reasoning key, so only the answer is learned")
        return rendered

    def _is_history_rewritten(self, kwargs: dict[str, Any]) -> bool:
        """Whether the template rewrites an answer once the conversation goes on.

        Short probes decide that, since rendering every prefix of every conversation would take quadratic time.
        """

        def rewrites(probe: Conversation) -> bool:
            with suppress(BadRow):  # If the probe is refused, so are the rows that are like it.
                whole = self._find(probe)
                prefixes = (replace(probe, messages=probe.messages[: answer.message + 1]) for answer in whole.answers)
                return not all(_starts_with(whole, self._find(prefix)) for prefix in prefixes)
            return False

        if (key := kwargs_key(kwargs)) not in self._rewrites_history:
            _make_room(self._rewrites_history)
            self._rewrites_history[key] = any(rewrites(Conversation(*probe, kwargs)) for probe in HISTORY_PROBES)
        return self._rewrites_history[key]

    def _finder(self, kwargs: dict[str, Any]) -> AnswerFinder:
        key = kwargs_key(kwargs)
        if key not in self._finders:
            _make_room(self._finders)
            try:
                self._finders[key] = AnswerFinder(Template(self._tokenizer, self._day, kwargs))
            except DataError as error:  # The template works with the data set's arguments, so the row is at fault.
                raise BadRow(f"check the row's chat_template_kwargs. {error}") from None
        return self._finders[key]

    @cached_property
    def _variables(self) -> set[str]:
        return set(template_variables(self._tokenizer))

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        return special_token_pattern(self._tokenizer)


def _noted(rendered: Rendered, notes: RowNotes) -> Rendered:
    for note in sorted(rendered.notes):
        notes.note(note)
    return rendered


def _ends_with_an_asked_answer(rendered: Rendered) -> bool:
    """Whether the last message is a learned answer that follows a message of another role."""
    roles = [message["role"] for message in rendered.conversation.messages[-2:]]
    return roles[0] != "assistant" and roles[-1] == "assistant" and rendered.answers[-1].is_learned


def _starts_with(longer: Rendered, shorter: Rendered) -> bool:
    """Whether the shorter one's last answer, and all before it, are the same in both."""
    return longer.text.startswith(shorter.text[: shorter.answers[-1].end])


def _learning_only(rendered: Rendered, messages: set[int], is_first: bool) -> Rendered:
    """Returns the rendering with only the answers of these messages marked as learned."""
    answers = [replace(answer, is_learned=answer.message in messages) for answer in rendered.answers]
    repeated = 0 if is_first else sum(answer.message < min(messages) for answer in answers)
    return replace(rendered, answers=answers, repeated_answers=repeated)


def _make_room(remembered: dict[Any, Any]) -> None:
    if len(remembered) >= _MOST_REMEMBERED:
        del remembered[next(iter(remembered))]


def without_repeats(conversation: Conversation, template: Template, notes: RowNotes) -> Conversation:
    """Removes what the template writes anyway: the tags around tool results, and a second list of the tools."""
    messages = [part for message in conversation.messages for part in _unwrapped(message, template, notes)]
    tools = conversation.tools
    if tools and _lists_all(messages[0], tool_names(tools)) and template.lists_tools:
        if any("tool_calls" in message for message in messages):  # A template may need the list to render calls.
            notes.note("the tools are listed twice, by the system message and by the chat template; remove one list")
        else:
            notes.note("the system message lists the tools, so the chat template is not given them again")
            tools = []
    return replace(conversation, messages=messages, tools=tools)


def _lists_all(message: Message, names: list[str]) -> bool:
    if message["role"] not in SYSTEM_ROLES or not names:
        return False
    listed = re.findall(r"""["']name["']\s*:\s*["']([^"']*)""", message["content"])
    return set(names) <= set(listed)


def _unwrapped(message: Message, template: Template, notes: RowNotes) -> list[Message]:
    """Splits a tool message into one for each result, without the tags that the template puts around a result."""
    tag = _OPENING_TAG.match(message["content"]) if message["role"] == "tool" else None
    if not tag or not template.wraps_results_in(tag[1]):
        return [message]
    opening = f"<{tag[1]}>"
    closing = f"</{tag[1]}>"
    *results, rest = (part.strip() for part in message["content"].split(closing))
    if rest or not all(result.startswith(opening) for result in results):
        notes.note(f"a tool result has its own {opening} among other text, and the chat template adds another")
        return [message]
    notes.note(f"a tool result's own {opening} is left out, because the chat template writes it")
    return [{**message, "content": result.removeprefix(opening).strip()} for result in results]
