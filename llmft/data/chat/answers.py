"""Reads a model's answer back into its parts: the content, the reasoning and the tool calls.

transformers does the parsing, from a "response template" that describes the format. Few tokenizers come with one, so
the common formats are described here. The right one is whichever reads back a call as the chat template has written it.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llmft.data.chat.messages import REASONING_KEYS, Message
from llmft.data.chat.templates import PROBE_CALL, Template, special_token_pattern
from llmft.data.encode.tokenizer import HfTokenizer

Fields = dict[str, dict[str, Any]]
"""The `fields` of a response template."""

NO_READABLE_CALLS = (
    "the chat template has no tool calls in a format that llmft reads: Hermes, Qwen, Llama 3, gpt-oss, or the "
    "tokenizer's own response template."
)
_THINK = "<think>"
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WITHOUT_CALLS: Fields = {
    "thinking": {"open": _THINK, "close": "</think>", "repeats": True, "join": "\n"},
    "content": {"repeats": True, "join": "\n"},
}
_HERMES_CALL: dict[str, Any] = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": {"type": "function", "function": {"name": "{content.name}", "arguments": "{content.arguments}"}},
}
_QWEN_XML_CALL: dict[str, Any] = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close_pattern": r"</function>\s*</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": _NAMED_CALL,
}
_LLAMA_CALL: dict[str, Any] = {
    "open_pattern": r'(?:<\|python_tag\|>)?\{\s*"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
    "close_pattern": r"\}\s*\Z",
    "content": "json",
    "transform": _NAMED_CALL,
}
_GPT_OSS: Fields = {
    "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "repeats": True, "join": "\n"},
    "content": {
        "open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"],
        "close": "<|end|>",
        "repeats": True,
        "join": "\n",
    },
    "tool_calls": {
        # The template names the function before the channel, and the model as a rule after it.
        "open_pattern": r"to=functions\.(?P<name>[\w.-]+).{0,60}?<\|message\|>",
        "close": "<|call|>",
        "content": "json",
        "transform": _NAMED_CALL,
        "repeats": True,
    },
}
_HERMES, _QWEN_XML, _LLAMA = (
    _WITHOUT_CALLS | {"tool_calls": call | {"repeats": True}} for call in (_HERMES_CALL, _QWEN_XML_CALL, _LLAMA_CALL)
)
_FORMATS = (_HERMES, _QWEN_XML, _LLAMA, _GPT_OSS)


@dataclass(frozen=True)
class ParsedAnswer:
    content: str
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's form, with the arguments as a dict."""

    def as_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


class AnswerParser:
    def __init__(self, tokenizer: HfTokenizer, template: Template | None) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._special_token = special_token_pattern(tokenizer)
        self._has_response_template = bool(getattr(tokenizer, "response_template", None))

    @property
    def reads_tool_calls(self) -> bool:
        return self._has_response_template or "tool_calls" in self._fields

    @property
    def reads_reasoning(self) -> bool:
        """Whether reasoning is a part of the model's format. If not, `<think>` is only text that a prompt asks for."""
        return self._has_response_template or (self._template is not None and self._template.has_reasoning)

    def parse(
        self, prompt: str, answer: str, tools: list[dict[str, Any]] | None = None, expects_calls: bool = True
    ) -> ParsedAnswer:
        """Both texts have their special tokens. The prompt matters because a template may open the reasoning in it.

        A model can write anything, so a call that is malformed is no error: it stays a part of the content. Llama 3's
        calls are bare JSON, so without `expects_calls` they stay there too.
        """
        with suppress(ValueError, LookupError, RecursionError):
            if self._has_response_template:
                return self._tidied(self._tokenizer.parse_response(answer, prefix=prompt, tools=tools))
            if expects_calls or self._fields is not _LLAMA:
                return self._parse_with(self._fields, prompt, answer, tools)
        without_calls = {name: field for name, field in self._fields.items() if name != "tool_calls"}
        return self._parse_with(without_calls, prompt, answer, None)

    @cached_property
    def _fields(self) -> Fields:
        prompt, answer = self._template.written_call() if self._template else ("", "")
        for fields in _FORMATS:
            with suppress(ValueError, LookupError):
                if self._parse_with(fields, prompt, answer, None).tool_calls == [PROBE_CALL]:
                    return fields
        return _WITHOUT_CALLS

    def _parse_with(self, fields: Fields, prompt: str, answer: str, tools: list[dict[str, Any]] | None) -> ParsedAnswer:
        opened = _THINK if prompt.rstrip().endswith(_THINK) else ""
        schema = {"start_anchor": "\0", "fields": fields}  # no anchor is needed, since the prefix is cut here
        return self._tidied(self._tokenizer.parse_response(answer, schema, prefix=opened, tools=tools))

    def _tidied(self, parsed: dict[str, Any]) -> ParsedAnswer:
        calls = parsed.get("tool_calls") or []
        for function in (call["function"] for call in calls):
            if not (isinstance(function["name"], str) and isinstance(function["arguments"], dict)):
                raise ValueError("a call needs a name, and its arguments as an object")
        reasoning = next(filter(None, map(parsed.get, REASONING_KEYS)), "")
        content = self._special_token.sub("", parsed.get("content") or "")
        return ParsedAnswer(content.strip(), self._special_token.sub("", reasoning).strip(), calls)
