"""Converts tool definitions and tool calls from any provider's format into OpenAI's, which chat templates take."""

from typing import Any

from llmft.data.readers.cells import as_text, from_json, nested
from llmft.data.readers.rows import BadRow, excerpt, kind_of

_GROUP_KEYS = ("functionDeclarations", "function_declarations")  # Gemini
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")  # Anthropic, Bedrock and MCP, Gemini


def read_tools(value: Any, name: str) -> list[dict[str, Any]]:
    items = from_json(value, name) if value else []
    if isinstance(items, dict) and items.keys() & _GROUP_KEYS:
        items = [items]
    if not isinstance(items, list):
        raise BadRow(f"{name} is {kind_of(items)}, not a list of tool definitions.")
    tools = []
    for written in items:
        item = from_json(written, name)
        group = next((item[key] for key in _GROUP_KEYS if key in item), None) if isinstance(item, dict) else None
        tools += group if isinstance(group, list) else [item]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"each item of {name} must be an object that describes one tool.")
    return [_tool(tool) for tool in tools]


def tool_names(tools: list[dict[str, Any]]) -> list[str]:
    functions = (tool.get("function", tool) for tool in tools)
    return [str(function.get("name", "")) for function in functions if isinstance(function, dict)]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if isinstance(tool.get("toolSpec"), dict):  # Bedrock
        tool = tool["toolSpec"]
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": _with_parameters(tool["function"])}
    if "function" in tool or "name" not in tool:
        return tool
    function = {key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": _with_parameters(function)}


def _with_parameters(function: dict[str, Any]) -> dict[str, Any]:
    """Templates look for the schema of the arguments under `parameters`, and as an object."""
    converted = {}
    for key, value in function.items():
        if key == "parameters" or (key in _SCHEMA_KEYS and "parameters" not in function):
            if key == "inputSchema" and is_only_key("json", value):
                value = value["json"]
            value = nested(value)
            key = "parameters"
        converted[key] = value
    return converted


def is_only_key(key: str, value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {key}


def read_call(call: Any, name: str) -> dict[str, Any]:
    """Normalises one tool call. `name` is how errors refer to the message that holds it."""
    call = from_json(call, f"a tool call in {name}")
    function = nested(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BadRow(f'a tool call in {name} has no name. Write {{"function": {{"name": ..., "arguments": ...}}}}.')
    what = f"the arguments of {excerpt(function['name'])} in {name}"
    written = next((function[key] for key in ("arguments", "parameters", "args", "input") if key in function), None)
    arguments = from_json(written or {}, what)
    if not isinstance(arguments, dict):
        raise BadRow(f"{what} are {kind_of(arguments)}, not a JSON object.")
    id_ = next((call[key] for key in ("call_id", "id", "toolUseId") if call.get(key) is not None), None)
    identity = {} if id_ is None else {"id": as_text(id_, f"a call's id in {name}")}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
