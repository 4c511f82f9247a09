"""Normalises OpenAI and ShareGPT conversations to the one message format that chat templates take."""

import datetime
import decimal
import json
import re
from dataclasses import dataclass, field
from typing import Any

from llmft.data.readers.rows import (
    MAX_MESSAGES,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BadRow,
    EmptyRow,
    excerpt,
    kind_of,
    parse_json,
)

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """An assistant message that must not be learned has `weight: 0`."""
    tools: list[dict[str, Any]] = field(default_factory=list)


def as_text(value: Any, name: str) -> str:
    """A cell as the text to train on. A missing value is empty."""
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        check_characters(value, name)
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise BadRow(f"{name} is {kind_of(value)}, not text. Write it as a string, or convert it in a preprocessing_fn.")


def check_characters(text: str, name: str) -> None:
    """Refuses a lone surrogate, which JSON can spell but a tokenizer cannot encode."""
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise BadRow(f"{name} holds half of a character, \\u{ord(found.group()):x}. Remove it, or add the other half.")


def read_messages(value: Any, name: str) -> list[Message]:
    if value is None or value == "":
        raise EmptyRow
    items = _from_json(value, name)
    if not isinstance(items, list):
        raise BadRow(f'{name} is {kind_of(items)}, not a list like [{{"role": "user", "content": "..."}}, ...].')
    if len(items) > MAX_MESSAGES:
        raise BadRow(f"{name} has more than the limit of {MAX_MESSAGES:,} messages. Split the conversation.")
    messages = [_message(item, f"message {number} of {name}") for number, item in enumerate(items, 1)]
    if not messages or any(_is_blank(message) for message in messages if message["role"] in ("user", "assistant")):
        raise EmptyRow
    return messages


def read_tools(value: Any, name: str) -> list[dict[str, Any]]:
    tools = _from_json(value, name) if value else []
    if not isinstance(tools, list):
        raise BadRow(f"{name} is {kind_of(tools)}, not a list of tool definitions.")
    tools = [_from_json(tool, name) for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"each item of {name} must be an object that describes one tool.")
    return [tool if "function" in tool or "name" not in tool else _as_tool(tool) for tool in tools]


def _as_tool(function: dict[str, Any]) -> dict[str, Any]:
    """Wraps a bare function definition in OpenAI's tool format."""
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}


def _is_blank(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message)


def _from_json(value: Any, name: str) -> Any:
    """Parses `value` if it is a string, since tables and many exports hold a nested value as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        raise BadRow(f"{name} should hold JSON, but {excerpt(value)} is not valid ({error.msg}). Mend it.") from None


def _message(item: Any, name: str) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f"{name} is {kind_of(item)}, not an object with a role and a content.")
    keys = {str(key).strip().lower(): value for key, value in item.items()}
    written_role = keys.get("role") or keys.get("from")
    if written_role is None:
        raise BadRow(f"{name} has no 'role' (or 'from'); its keys are {excerpt(', '.join(map(str, item)))}.")
    written_role = str(written_role).strip().lower()
    if written_role not in _ROLES:
        raise BadRow(f"{name} has the role {excerpt(written_role)}. Use system, user, assistant or tool.")
    role = _ROLES[written_role]
    content = keys["content"] if keys.get("content") is not None else keys.get("value", keys.get("refusal"))
    calls = keys.get("tool_calls") or keys.get("function_call")
    if written_role in _CALL_ROLES and not calls:
        content, calls = None, content
    if not calls and not keys.keys() & {"content", "value", "refusal"}:
        raise BadRow(f"{name} has no 'content' (or 'value'); its keys are {excerpt(', '.join(map(str, item)))}.")

    message: Message = {"role": role, "content": _content(content, role, f"the content of {name}")}
    if calls:
        if role != "assistant":
            raise BadRow(f"{name} has tool calls, which only an assistant message may have.")
        calls = _from_json(calls, f"the tool call in {name}")
        if not isinstance(calls, list):
            calls = [calls]
        if calls:
            message["tool_calls"] = [_tool_call(call, name) for call in calls]
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if keys.get(key):
            message[key] = as_text(keys[key], f"the {key} of {name}")
    weight = keys.get("weight")
    if weight not in (None, 0, 1, "0", "1"):
        raise BadRow(f"{name} has the weight {excerpt(weight)}. Use 0 to leave an answer out, or 1.")
    if role == "assistant" and weight in (0, "0"):
        message["weight"] = 0
    return message


def _content(value: Any, role: str, name: str) -> str:
    """A message's content as one string. Text parts are joined, and a tool's structured result becomes JSON."""
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value)
    if role == "tool" and isinstance(value, dict | list) and not (is_parts and value):
        return as_text(json.dumps(value, ensure_ascii=False, default=str), name)
    if not isinstance(value, list):
        return as_text(value, name)
    texts = []
    for part in value:
        if isinstance(part, dict):
            if part.get("type", "text") not in ("text", "input_text", "output_text") or "text" not in part:
                raise BadRow(f"{name} has a part of type {excerpt(part.get('type'))}; only text can be trained on.")
            part = part["text"]
        texts.append(as_text(part, name))
    return "".join(texts)


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    call = _from_json(call, f"a tool call in {name}")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BadRow(f'a tool call in {name} has no name. Write {{"function": {{"name": ..., "arguments": ...}}}}.')
    what = f"the arguments of {excerpt(function['name'])} in {name}"
    arguments = _from_json(function.get("arguments", function.get("parameters")) or {}, what)
    if not isinstance(arguments, dict):
        raise BadRow(f"{what} are {kind_of(arguments)}, not a JSON object.")
    identity = {"id": as_text(call["id"], f"a call's id in {name}")} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
