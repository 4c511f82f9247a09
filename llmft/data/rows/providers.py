"""Converts rows in the formats of Gemini, Bedrock, OpenAI and ms-swift to the columns that llmft knows."""

from typing import Any

from llmft.data.chat.messages import is_message, role_of
from llmft.data.readers.cells import nested

SWIFT_REJECTED = "rejected_response"


def with_known_columns(row: dict[str, Any]) -> dict[str, Any]:
    """Converts a row of Gemini or Bedrock, or a pair of OpenAI. For any other row, it returns the same object."""
    if "contents" in row and "messages" not in row:
        return _from_gemini(row)
    if "toolConfig" in row and not row.get("tools"):
        return _from_bedrock(row)
    if "preferred_output" in row and "non_preferred_output" in row:
        return _from_openai_pair(row)
    return row


def _from_gemini(row: dict[str, Any]) -> dict[str, Any]:
    contents = nested(row["contents"])
    if not (isinstance(contents, list) and contents and isinstance(contents[0], dict) and "parts" in contents[0]):
        return row
    renamed = _without(row, "contents", "systemInstruction", "system_instruction") | {"messages": contents}
    if system := nested(row.get("systemInstruction") or row.get("system_instruction")):
        renamed["system"] = system.get("parts", system) if isinstance(system, dict) else system
    return renamed


def _from_bedrock(row: dict[str, Any]) -> dict[str, Any]:
    config = nested(row["toolConfig"])
    if not (isinstance(config, dict) and "tools" in config):
        return row
    return _without(row, "toolConfig") | {"tools": config["tools"]}


def _from_openai_pair(row: dict[str, Any]) -> dict[str, Any]:
    request = nested(row.get("input"))
    if not (isinstance(request, dict) and "messages" in request):
        return row
    pair = {"prompt": request["messages"], "chosen": row["preferred_output"], "rejected": row["non_preferred_output"]}
    return _without(row, "input", "preferred_output", "non_preferred_output") | _without(request, "messages") | pair


def with_swift_pair(row: dict[str, Any]) -> dict[str, Any]:
    """Converts a pair of ms-swift, which is a row for supervised training with a `rejected_response` beside it.

    That response replaces all that follows the last question, so any tool calls belong to the chosen answer alone.
    """
    if SWIFT_REJECTED not in row or "chosen" in row:
        return row
    pair = _without(row, SWIFT_REJECTED) | {"rejected": row[SWIFT_REJECTED]}
    messages = nested(row.get("messages"))
    if isinstance(messages, list) and len(messages) > 1 and is_message(messages[-1]):
        questions = [at for at, message in enumerate(messages[:-1]) if role_of(message) == "user"]
        end = questions[-1] + 1 if questions else -1
        return pair | {"messages": messages[:end], "chosen": messages[end:]}
    if "response" in row:
        return _without(pair, "response") | {"chosen": row["response"]}
    return row


def _without(row: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in names}
