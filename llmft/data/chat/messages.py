"""Normalises conversations, as any tool writes them, to the one message format that chat templates take."""

from dataclasses import dataclass, field
from typing import Any

from llmft.data.chat.parts import TEXT_AND_IMAGES, read_content
from llmft.data.chat.tools import read_call
from llmft.data.readers.cells import as_text, as_truth, from_json, is_filled, nested
from llmft.data.readers.rows import MAX_MESSAGES, BadRow, EmptyRow, excerpt, kind_of
from llmft.data.tally import RowNotes

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
SYSTEM_ROLES = ("system", "developer")
MEDIA_KEYS = frozenset(
    f"{medium}{ending}"
    for medium in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths")
)
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "parts", "refusal")
_PASSED_ON = ("name", "tool_call_id", *REASONING_KEYS)
# The keys with which tools say whether to learn a message, and the value that means "learn it".
_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "learn"), True),
    "masked": False,
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """An assistant message that must not be learned has `weight: 0`. If only its first characters must not, as when a
    prompt starts the answer, `given` is their number. `data/images/marks.py` describes a message's `images`."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    prefill: Message | None = None
    """The start of an answer that the model is asked to continue, in place of the last message."""


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def has_known_role(value: Any) -> bool:
    """Tells a message from other JSON that has a `role`."""
    return role_of(value) is not None


def role_of(value: Any) -> str | None:
    """Returns the role of a message that is not yet normalised, under the name that chat templates use."""
    if not is_message(value):
        return None
    return _ROLES.get(str(value.get("role") or value.get("from")).strip().lower())


def read_messages(value: Any, name: str, notes: RowNotes) -> list[Message]:
    if value is None or value == "":
        raise EmptyRow
    items = from_json(value, name)
    if not isinstance(items, list):
        raise BadRow(f'{name} is {kind_of(items)}, not a list like [{{"role": "user", "content": "..."}}, ...].')
    if len(items) > MAX_MESSAGES:
        raise BadRow(f"{name} has more than the limit of {MAX_MESSAGES:,} messages. Split the conversation.")
    messages: list[Message] = []
    tool_names: dict[str, str] = {}
    for number, item in enumerate(map(nested, items), 1):
        messages += _read_item(item, f"message {number} of {name}", notes, tool_names)
    messages = in_whole_turns(messages, notes)
    if not messages or any(_is_blank(message) for message in messages if message["role"] in ("user", "assistant")):
        raise EmptyRow
    return messages


def _is_blank(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message)


def in_whole_turns(messages: list[Message], notes: RowNotes) -> list[Message]:
    """Joins assistant messages that follow each other. As turns of their own, each would teach stopping after it."""
    joined: list[Message] = []
    for message in messages:
        before = joined[-1] if joined else {}
        follows_calls = "tool_calls" in before
        are_both_answers = before.get("role") == "assistant" and message["role"] == "assistant"
        if not are_both_answers or (follows_calls and message["content"].strip()):
            joined.append(message)
        elif before.get("weight") == message.get("weight"):
            joined[-1] = _as_one(before, message, _separator(before["content"], message["content"]))
        elif before.get("weight") == 0 and not follows_calls:
            # The prompt starts the answer, and only the rest is learned.
            joined[-1] = _as_one(before, message, "") | {"given": len(before["content"])}
            del joined[-1]["weight"]
        else:
            notes.note("two assistant messages in a row stay two turns, because only one of them is learned")
            joined.append(message)
    return joined


def _as_one(first: Message, second: Message, separator: str) -> Message:
    text = second["content"] if second["content"].strip() else ""
    turn = second | first | {"content": first["content"] + separator + text}
    if images := [*first.get("images", ()), *second.get("images", ())]:
        turn["images"] = images
    if calls := [*first.get("tool_calls", ()), *second.get("tool_calls", ())]:
        turn["tool_calls"] = calls
    for key in first.keys() & second.keys() & set(REASONING_KEYS):
        turn[key] = f"{first[key]}\n\n{second[key]}"
    return turn


def _separator(first: str, second: str) -> str:
    """Returns a line break if two sentences would otherwise run together."""
    return "\n" if first[-1:].strip() not in ("", ">") and second[:1].strip() else ""


def _read_item(item: Any, name: str, notes: RowNotes, tool_names: dict[str, str]) -> list[Message]:
    """Reads one item of a conversation. Any tool results inside it become messages that go before it.

    `tool_names` collects the tool's name for the id of each call so far.
    """
    if not isinstance(item, dict):
        raise BadRow(f"{name} is {kind_of(item)}, not an object with a role and a content.")
    # Each key is removed as it is read, so that the user can be told about the rest.
    unread = _as_chat_message({str(key).strip().lower(): value for key, value in item.items()})
    for key in sorted(unread.keys() & MEDIA_KEYS):
        if is_filled(unread[key]):
            fix = "give images as parts of its content, or in a column" if "image" in key else TEXT_AND_IMAGES
            raise BadRow(f"{name} has {excerpt(key)}; {fix}.")
    written_role = _take(unread, "role", "from", skips_empty=True)
    if written_role is None and "parts" in unread:
        written_role = "user"  # This is Gemini's default.
    if written_role is None:
        raise BadRow(f"{name} has no 'role' (or 'from'); its keys are {excerpt(', '.join(map(str, item)))}.")
    written_role = str(written_role).strip().lower()
    if written_role not in _ROLES:
        raise BadRow(f"{name} has the role {excerpt(written_role)}. Use system, user, assistant or tool.")
    role = _ROLES[written_role]
    has_content = bool(unread.keys() & _CONTENT_KEYS)
    written = _take(unread, *_CONTENT_KEYS)
    calls = _take(unread, "tool_calls", "function_call", skips_empty=True)
    if not calls and not has_content:
        raise BadRow(f"{name} has no 'content' (or 'value'); its keys are {excerpt(', '.join(map(str, item)))}.")
    if written_role in _CALL_ROLES and not calls:  # With such a role, the content is the call.
        calls = written
        written = None

    content = read_content(written, role, f"the content of {name}", notes)
    message: Message = {"role": role, "content": content.text}
    if content.images:
        message["images"] = content.images
    calls = from_json(calls, f"the tool call in {name}") if calls else []
    if not isinstance(calls, list):
        calls = [calls]
    if calls := calls or content.calls:
        if role != "assistant":
            raise BadRow(f"{name} has tool calls, which only an assistant message may have.")
        message["tool_calls"] = [read_call(call, name) for call in calls]
        tool_names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"] if "id" in call}
    if content.reasoning:
        message["reasoning_content"] = "\n\n".join(content.reasoning)
    for key in _PASSED_ON:
        if value := unread.pop(key, None):
            message[key] = as_text(value, f"the {key} of {name}")
    if not _is_learned(unread, role, name, notes) and role == "assistant":
        message["weight"] = 0
    for key, value in unread.items():
        if is_filled(value):
            notes.note(f"the key {excerpt(key)} in a message is not used")

    for result in content.results:
        if result.get("tool_call_id") in tool_names:  # Some templates name the tool above its result.
            result.setdefault("name", tool_names[result["tool_call_id"]])
    return content.results if content.results and _is_blank(message) else [*content.results, message]


def _as_chat_message(keys: dict[str, Any]) -> dict[str, Any]:
    """Turns a call or a result of OpenAI's Responses API, which has no role, into a message."""
    if keys.get("type") == "function_call" and not is_message(keys):
        flags = {key: value for key, value in keys.items() if key in _FLAGS}
        return {"role": "assistant", "tool_calls": [keys], **flags}
    if keys.get("type") == "function_call_output" and not is_message(keys):
        return {"role": "tool", "content": keys.get("output"), "tool_call_id": keys.get("call_id")}
    return {key: value for key, value in keys.items() if key != "type" or value != "message"}


def _take(keys: dict[str, Any], *spellings: str, skips_empty: bool = False) -> Any:
    """Removes and returns the first of these keys that has a value."""
    for key in spellings:
        value = keys.get(key)
        if value is not None and (value or not skips_empty):
            return keys.pop(key)
    return None


def _is_learned(keys: dict[str, Any], role: str, name: str, notes: RowNotes) -> bool:
    """Reads a message's flags, and removes them from `keys`. A value such as `loss: 0.73` is no flag, and stays."""
    is_learned = True
    for key in [key for key in keys if key in _FLAGS and keys[key] is not None]:
        value = keys[key]
        truth = bool(float(value)) if value in (0, 1, "0", "1", "0.0", "1.0") else as_truth(value)
        if truth is None:
            if key == "weight":
                raise BadRow(f"{name} has the weight {excerpt(value)}. Use 0 to leave an answer out, or 1.")
            continue
        del keys[key]
        if truth != _FLAGS[key]:
            is_learned = False
        elif role != "assistant":
            notes.note(f"the key '{key}' has no effect on a prompt; to learn prompts, set target_prompts")
    return is_learned
