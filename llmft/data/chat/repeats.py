"""Takes out what a row spells although the chat template writes it too, as rows in the Hermes format do."""

import re
from dataclasses import replace

from llmft.data.chat.messages import Conversation, Message
from llmft.data.chat.templates import Template
from llmft.data.chat.tools import tool_names
from llmft.data.tally import RowNotes

_OPENING_TAG = re.compile(r"\s*<(\w+)>")


def without_repeats(conversation: Conversation, template: Template, notes: RowNotes) -> Conversation:
    messages = [part for message in conversation.messages for part in _unwrapped(message, template, notes)]
    tools = conversation.tools
    if tools and _lists_all(messages[0], tool_names(tools)) and template.lists_tools:
        if any("tool_calls" in message for message in messages):  # a template may need the list to render calls
            notes.note("the tools are listed twice, by the system message and by the chat template; remove one list")
        else:
            notes.note("the system message lists the tools, so the chat template is not given them again")
            tools = []
    return replace(conversation, messages=messages, tools=tools)


def _lists_all(message: Message, names: list[str]) -> bool:
    if message["role"] not in ("system", "developer") or not names:
        return False
    listed = re.findall(r"""["']name["']\s*:\s*["']([^"']*)""", message["content"])
    return set(names) <= set(listed)


def _unwrapped(message: Message, template: Template, notes: RowNotes) -> list[Message]:
    """A message for each result that this one has between the tags which the template puts around a result."""
    tag = _OPENING_TAG.match(message["content"]) if message["role"] == "tool" else None
    if not tag or not template.wraps_results_in(tag[1]):
        return [message]
    opening, closing = f"<{tag[1]}>", f"</{tag[1]}>"
    *results, rest = (part.strip() for part in message["content"].split(closing))
    if rest or not all(result.startswith(opening) for result in results):
        notes.note(f"a tool result has its own {opening} among other text, and the chat template adds another")
        return [message]
    notes.note(f"a tool result's own {opening} is left out, because the chat template writes it")
    return [{**message, "content": result.removeprefix(opening).strip()} for result in results]
