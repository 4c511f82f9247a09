"""Renders a chat template, and finds out how it ends answers by rendering short probe conversations."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from llmft.data.chat.messages import Message
from llmft.data.chat.parts import with_parts
from llmft.data.encode.tokenizer import HfTokenizer, template_texts
from llmft.data.readers.rows import BadRow
from llmft.errors import DataError

OTHER_TEMPLATE = "set tokenizer.chat_template to a Jinja file"
TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"
"""The pattern of a control token, whether or not this tokenizer has it as one token."""

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

# The probe conversations are made of words that are easy to find again in the rendered text.
_QUESTION = "probeQuestion"
_ANSWER = "probeAnswer"
_NEXT = "probeNext"
_VALUE = "probeValue"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "A tool.", "parameters": _PARAMETERS}}]
PROBE_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"key": _VALUE}}}
_CALL = {"id": "call00001", **PROBE_CALL}
_USER_TURN = {"role": "user", "content": _QUESTION}
_ANSWER_TURN = {"role": "assistant", "content": _ANSWER}
_CALL_TURN = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT_TURN = {"role": "tool", "name": "probe", "tool_call_id": "call00001", "content": _NEXT}
_FINAL_TURN = {"role": "assistant", "content": "Done."}
_SYSTEM_TURN = {"role": "system", "content": "Be brief."}
_HEADING = re.compile(rf"((?:#+ )?\w+:)\s*(?:{_QUESTION}|{_ANSWER}|{_NEXT}|Be brief|Done)")
HISTORY_PROBES: tuple[tuple[list[Message], list[dict[str, Any]]], ...] = (
    ([_USER_TURN, _ANSWER_TURN, _USER_TURN, _FINAL_TURN], []),
    ([_SYSTEM_TURN, _USER_TURN, _ANSWER_TURN, _USER_TURN, _FINAL_TURN], []),
    ([_USER_TURN, _CALL_TURN, _RESULT_TURN, _ANSWER_TURN, _USER_TURN, _FINAL_TURN], _TOOLS),
)
"""Messages and tools that show whether a template writes an answer differently once the conversation has gone on."""


class EndTokens(NamedTuple):
    texts: list[str]
    """Any of these ends an answer."""
    to_append: str | None
    """The token to add after the last answer, if the template leaves that answer open."""


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the common prefix."""
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def prints_date(tokenizer: HfTokenizer) -> bool:
    return any("strftime_now" in text for text in template_texts(tokenizer))


def special_token_pattern(tokenizer: HfTokenizer) -> re.Pattern[str]:
    """Returns a pattern for the text of any special token. Without such tokens, it matches nothing."""
    return re.compile("|".join(map(re.escape, _special_tokens(tokenizer))) or "(?!)")


def _special_tokens(tokenizer: HfTokenizer) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


class Template:
    def __init__(self, tokenizer: HfTokenizer, day: date | None = None, kwargs: dict[str, Any] | None = None) -> None:
        """`day` is what a template that prints the date takes for today. `kwargs` set its variables."""
        if not template_texts(tokenizer):
            raise DataError(
                f"The data needs a chat template, and the tokenizer of '{tokenizer.name_or_path}' has none. Use the "
                f"model's instruct version, or {OTHER_TEMPLATE}, or to chatml, chatml-tools or headings."
            )
        self._tokenizer = tokenizer
        self._day = day or date.today()
        self._kwargs = kwargs or {}
        self._dated: dict[str, str] = {}
        self.eos: str = tokenizer.eos_token
        added_tokens = tokenizer.added_tokens_decoder
        self.tokens = {token.content: id_ for id_, token in added_tokens.items() if token.content.strip()}
        """The ids of the tokenizer's added tokens, by their text. A template's control tokens are among them."""
        irregular = sorted((text for text in self.tokens if not re.fullmatch(TAG, text)), key=len, reverse=True)
        self._tag = re.compile("|".join([*map(re.escape, irregular), TAG]))
        self._piece = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, prompt: bool = False) -> str:
        """Renders the messages. With `prompt`, the text ends in the generation prompt, which the model continues."""
        return self._apply(self._with_calls_as_wanted(messages), tools, prompt)

    def render_unfinished(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        """Renders the messages, and leaves the last one open for the model to continue."""
        return self._apply(self._with_calls_as_wanted(messages), tools, prompt=False, is_unfinished=True)

    def _with_calls_as_wanted(self, messages: list[Message]) -> list[Message]:
        if not any("tool_calls" in message for message in messages):
            return messages
        return [_with_tool_call_format(message, *self._tool_call_format) for message in messages]

    def shared_start(self, first: str, second: str) -> str:
        """Returns the common prefix of two texts, shortened so that it does not cut a tag or a word in two."""
        if second.startswith(first):
            return first
        length = shared_length(first, second)
        for piece in self._piece.finditer(first):
            other = self._piece.match(second, piece.start())
            if piece.end() > length or not other or other.end() != piece.end():
                return first[: piece.start()]
        return first

    @cached_property
    def answer_ends(self) -> EndTokens:
        """How the template ends an answer, judged by what it writes after a last answer and after an earlier one."""
        try:
            last = self._text_after(_ANSWER, [_USER_TURN, _ANSWER_TURN])
            prompt_end = self._text_after(_QUESTION, [_USER_TURN], prompt=True)
        except BadRow as error:
            reason = str(error).partition(" Change the row")[0]
            raise DataError(
                f"The chat template cannot be used, even for one question and one answer: {reason} To use another, "
                f"{OTHER_TEMPLATE}."
            ) from None
        try:
            next_question = {"role": "user", "content": _NEXT}
            earlier = self._text_after(_ANSWER, [_USER_TURN, _ANSWER_TURN, next_question, _FINAL_TURN])
        except BadRow:  # The template takes only single turns.
            earlier = last
        earlier = earlier.partition(_NEXT)[0]
        # Some templates open the next answer whether or not they were asked to.
        if len(self._tag.findall(last)) > 1 and last == prompt_end:
            last = last[: next(self._tag.finditer(last)).end()]

        if closing := self.shared_start(last, earlier).strip():
            tags = self._tag.findall(closing)
            if self.eos in tags:
                return EndTokens([self.eos], None)
            return EndTokens([tags[-1] if tags else closing], None)
        following = [tag.group()] if (tag := self._tag.match(earlier.lstrip())) else []
        if tags := self._tag.findall(last):  # The last answer has an end token of its own.
            return EndTokens([tags[0], *following], None)
        if following and following[0] in self.tokens:  # The token that opens the next turn is what ends an answer.
            return EndTokens(following, following[0])
        return EndTokens([], self.eos)

    @cached_property
    def call_ends(self) -> EndTokens:
        """How the template ends an answer whose last part is a tool call."""
        ends, to_append = self.answer_ends
        try:
            last = self._text_after(_VALUE, [_USER_TURN, _CALL_TURN], _TOOLS)
        except BadRow:  # The error is reported later, for the first row that has a tool call.
            return self.answer_ends
        if to_append:
            try:
                earlier = self._text_after(_VALUE, [_USER_TURN, _CALL_TURN, _RESULT_TURN, _FINAL_TURN], _TOOLS)
            except BadRow:
                return self.answer_ends
            tag = self._tag.match(earlier.removeprefix(self.shared_start(last, earlier)).lstrip())
            if tag and tag.group() in self.tokens:
                return EndTokens([tag.group(), *ends], tag.group())
            return self.answer_ends
        if any(end in last for end in ends):
            return EndTokens(ends, None)
        return EndTokens([*self._tag.findall(last)[-1:], *ends], None)

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The tokens with which the template ends an answer or a tool call."""
        with suppress(DataError):
            # The later ones end only an earlier turn, as gpt-oss's <|end|> does, which also ends its reasoning.
            firsts = self.call_ends.texts[:1] + self.answer_ends.texts[:1]
            return [self.tokens[text] for text in firsts if text in self.tokens]
        return []

    @cached_property
    def has_reasoning(self) -> bool:
        """Whether the template has a place for an answer's reasoning."""
        return any(re.search(r"</?think>|<\|channel\|>", text) for text in template_texts(self._tokenizer))

    @cached_property
    def markup(self) -> list[str]:
        """The texts that give a conversation its structure: control tokens, tags, and headings such as `User:`."""
        special = _special_tokens(self._tokenizer)
        source = "".join(template_texts(self._tokenizer))
        found = [*filter(str.strip, special), *(text for text in self.tokens if text in source)]
        for messages, tools in HISTORY_PROBES:
            with suppress(BadRow):
                text = self.render(messages, tools)
                turns = text.partition(_QUESTION)[2] if tools else text  # The list of tools is not markup.
                found += self._tag.findall(turns) + _HEADING.findall(turns)
        return sorted(set(found), key=lambda text: (-len(text), text))

    def written_call(self) -> tuple[str, str]:
        """Returns a prompt, and the answer in which the template writes `PROBE_CALL`, without the answer's end.

        Both are empty if the template takes no tool calls.
        """
        with suppress(BadRow, DataError):
            whole = self.render([_USER_TURN, _CALL_TURN], _TOOLS)
            prompt = self.shared_start(self.render([_USER_TURN], _TOOLS, prompt=True), whole)
            answer = whole.removeprefix(prompt)
            for end in self.call_ends.texts:
                answer = answer.partition(end)[0]
            return prompt, answer
        return "", ""

    @cached_property
    def answer_opening(self) -> str:
        """What the generation prompt adds, up to its first line break, if that has a control token. Otherwise empty."""
        with suppress(BadRow):
            without_prompt = self.render([_USER_TURN])
            with_prompt = self.render([_USER_TURN], prompt=True)
            added = with_prompt.removeprefix(self.shared_start(without_prompt, with_prompt))
            opening = added.strip().partition("\n")[0]
            return opening.partition("<think>")[0] if self._tag.search(opening) else ""
        return ""

    @cached_property
    def lists_tools(self) -> bool:
        with suppress(BadRow):
            return self.render([_USER_TURN], _TOOLS) != self.render([_USER_TURN])
        return False

    def wraps_results_in(self, tag: str) -> bool:
        """Whether the template puts each tool result between `<tag>` and `</tag>`."""
        before, after = self._around_a_result
        return f"<{tag}>" in before and f"</{tag}>" in after

    @cached_property
    def _around_a_result(self) -> tuple[str, str]:
        with suppress(BadRow):
            after_call = self._text_after(_VALUE, [_USER_TURN, _CALL_TURN, _RESULT_TURN, _FINAL_TURN], _TOOLS)
            before, _, after = after_call.partition(_NEXT)
            return before, after
        return "", ""

    @cached_property
    def _tool_call_format(self) -> tuple[bool, bool]:
        """Whether to give a call's arguments as a JSON string, and whether to leave out its empty content.

        Most templates serialise the arguments themselves; the rest fail on an object, or print it as Python does.
        Some fail without a content, and some write an empty block for an empty one.
        """
        for as_string in (False, True):
            lengths = {}
            for omit_empty_content in (False, True):
                with suppress(BadRow):
                    call = _with_tool_call_format(_CALL_TURN, as_string, omit_empty_content)
                    text = self._apply([_USER_TURN, call], _TOOLS, prompt=False)
                    is_python_repr = f"'{_VALUE}'}}" in text
                    is_encoded_twice = f'\\"{_VALUE}' in text
                    if _VALUE in text and not is_python_repr and not is_encoded_twice:
                        lengths[omit_empty_content] = len(text)
            if lengths:
                return as_string, min(lengths, key=lengths.__getitem__)
        return False, False

    def _text_after(self, text: str, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """Renders the messages, and returns what follows the last occurrence of `text`."""
        _, found, rest = self.render(messages, tools, prompt).rpartition(text)
        if not found:
            raise BadRow("it leaves out or rewrites the text of a message.")
        return rest

    def _source(self, tools: list[dict[str, Any]] | None) -> str:
        """Returns the template's Jinja source with the date written in, since transformers passes no callable to it."""
        source = self._tokenizer.get_chat_template(None, tools or None)
        if source not in self._dated:
            self._dated[source] = _TODAY.sub(lambda call: json.dumps(self._day.strftime(call[2])), source)
        return self._dated[source]

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Whether a content must be a list of parts. Some vision-language templates drop or refuse plain text."""

        def writes(message: Message) -> bool:
            with suppress(Exception):
                return _QUESTION in self._tokenizer.apply_chat_template([message], tokenize=False, **self._kwargs)
            return False

        return not writes(_USER_TURN) and writes(with_parts(_USER_TURN, always=True))

    def _apply(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, prompt: bool, is_unfinished: bool = False
    ) -> str:
        messages = [with_parts(message, self._takes_only_parts) for message in messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=prompt,
                continue_final_message=is_unfinished,
                tokenize=False,
                chat_template=self._source(tools),
                **self._kwargs,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            reason = str(error).strip().rstrip(".")[:300]
            uses_tools = any("tool_calls" in message or message["role"] == "tool" for message in messages)
            hint = " It may not support tool calls." if uses_tools else ""
            raise BadRow(
                f"the chat template refuses the conversation: {reason}.{hint} Change the row, or {OTHER_TEMPLATE}."
            ) from None
        return text


def _with_tool_call_format(message: Message, as_string: bool, omit_empty_content: bool) -> Message:
    def convert(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    if "tool_calls" not in message:
        return message
    message = dict(message)
    if omit_empty_content and not message.get("content"):
        message.pop("content", None)
    if as_string:
        message["tool_calls"] = [{**call, "function": convert(call["function"])} for call in message["tool_calls"]]
    return message
