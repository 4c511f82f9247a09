"""Reads a message's content as a list of parts, as OpenAI, Anthropic, Bedrock, Gemini and LLaMA-Factory write it."""

import json
from dataclasses import dataclass, field
from typing import Any

from llmft.data.chat.tools import is_only_key
from llmft.data.readers.cells import as_text, is_filled
from llmft.data.readers.rows import BadRow, excerpt
from llmft.data.tally import RowNotes

TEXT_AND_IMAGES = "only text and images can be trained on"
IMAGE_MARK = "\ufdd0"
"""Stands for an image in a message's content. Unicode keeps this character for use inside programs."""

# A part says what it is by its `type`, or else by having one of these as a key.
_TEXT = ("text", "input_text", "output_text")
_REASONING = ("thinking", "reasoning", "reasoningContent")
_CALL = ("tool_use", "tool_call", "toolUse", "functionCall", "function_call")
_RESULT = ("tool_result", "toolResult", "functionResponse", "function_response")
_IMAGE = ("image", "image_url", "input_image")
_MEDIA = (*_IMAGE, "video", "video_url", "audio", "audio_url", "input_audio")
_IGNORED = ("cachePoint", "redacted_thinking")


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    """The tool calls, as they were written."""
    results: list[dict[str, Any]] = field(default_factory=list)
    """The tool results, as messages. Anthropic, Bedrock and Gemini put them inside a user's message."""
    images: list[dict[str, Any]] = field(default_factory=list)
    """The parts that are images, as they were written."""

    @property
    def text(self) -> str:
        return "".join(self.texts)


def read_content(value: Any, role: str, name: str, notes: RowNotes) -> Content:
    if role == "tool" and isinstance(value, dict | list) and not _are_parts(value):
        return Content([_as_json(value, name)])
    if not isinstance(value, list):
        return Content([as_text(value, name)])
    content = Content()
    for part in value:
        if isinstance(part, dict):
            _add_part(content, part, name, notes)
        else:
            content.texts.append(as_text(part, name))
    return content


def _are_parts(value: Any) -> bool:
    """Whether a tool message's content is a list of parts, rather than the structured result of the tool."""

    def is_part(part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        is_text = "text" in part or (part.get("type") == "text" and part.keys() == {"type", "value"})
        is_media = part.get("type") in _MEDIA and part.keys() <= {"type", "source", "value", *_MEDIA}
        return is_text or is_media or _kind(part) in _RESULT

    return isinstance(value, list) and bool(value) and all(map(is_part, value))


def _kind(part: dict[str, Any]) -> Any:
    if part.get("type") is not None:
        return part["type"]
    for kind in (*_TEXT, *_REASONING, *_CALL, *_RESULT):
        if part.get(kind) is not None:
            return kind
    return next(iter(part), None)


def _add_part(content: Content, part: dict[str, Any], name: str, notes: RowNotes) -> None:
    kind = _kind(part)
    # A part's body is under the name of its kind, `text` or `value`. Failing those, the part itself is the body.
    key = next((key for key in (kind, "text", "value") if isinstance(key, str) and key in part), None)
    body = part[key] if key else part
    if kind in _TEXT and key:
        texts = content.reasoning if part.get("thought") is True else content.texts
        texts.append(as_text(body, name))
        for other in sorted(part.keys() - {"type", key, "thought"}, key=str):
            if is_filled(part[other]):
                notes.note(f"the key {excerpt(other)} in a part of a message is not used")
    elif kind in _REASONING:
        if isinstance(body, dict) and isinstance(body.get("reasoningText"), dict):
            body = body["reasoningText"].get("text")
        content.reasoning.append(as_text(body, f"the reasoning in {name}"))
    elif kind in _CALL:
        content.calls += body if isinstance(body, list) else [body]
    elif kind in _RESULT and isinstance(body, dict):
        content.results.append(_result(body, f"a tool result in {name}", notes))
    elif kind in _IMAGE or _is_inline_image(kind, body):
        content.texts.append(IMAGE_MARK)
        content.images.append(part if kind in _IMAGE else body)
    elif kind in _IGNORED:
        notes.note(f"a part of type {excerpt(kind)} has no text, and is left out")
    else:
        raise BadRow(f"{name} has a part of type {excerpt(kind)}; {TEXT_AND_IMAGES}.")


def _is_inline_image(kind: Any, body: Any) -> bool:
    """Whether a part of Gemini's is an image. It has one kind of part for all media, so the MIME type decides."""
    if kind not in ("inlineData", "inline_data") or not isinstance(body, dict):
        return False
    return str(body.get("mimeType", body.get("mime_type"))).startswith("image/")


def _result(block: dict[str, Any], name: str, notes: RowNotes) -> dict[str, Any]:
    value = block.get("content", block.get("response"))
    if "toolUseId" in block and isinstance(value, list):  # Bedrock always writes parts, some with an object in them.
        parts = [_as_json(part["json"], name) if is_only_key("json", part) else part for part in value]
        content = read_content(parts, "user", name, notes)
    else:
        content = read_content(value, "tool", name, notes)
    message: dict[str, Any] = {"role": "tool", "content": content.text}
    if content.images:
        message["images"] = content.images
    if tool_name := block.get("name"):
        message["name"] = as_text(tool_name, name)
    if call_id := block.get("tool_use_id") or block.get("toolUseId") or block.get("id"):
        message["tool_call_id"] = as_text(call_id, name)
    return message


def _as_json(value: Any, name: str) -> str:
    return as_text(json.dumps(value, ensure_ascii=False, default=str), name)


def with_parts(message: dict[str, Any], always: bool = False) -> dict[str, Any]:
    """Returns the message as chat templates and TRL take it, with a list of parts if it has images or `always`."""
    if "images" not in message:
        is_converted = always and "content" in message
        return message | {"content": [{"type": "text", "text": message["content"]}]} if is_converted else message
    parts: list[dict[str, str]] = []
    for text in message["content"].split(IMAGE_MARK):
        parts += [{"type": "text", "text": text}, {"type": "image"}] if text else [{"type": "image"}]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts[:-1]}
