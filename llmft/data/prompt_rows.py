"""A row as a prompt for the model to answer, with the columns that a reward gets."""

from typing import Any

from llmft.data.chat.messages import Message
from llmft.data.readers.rows import BadRow, ClassNumber

PLACEHOLDER = "Yes."
"""Stands in for the answer while such a row is read and rendered, so that it is checked as any other row is."""


def split_off_answer(messages: list[Message]) -> tuple[list[Message], str | None]:
    """A conversation that was written for SFT ends with an answer. That is not part of the prompt."""
    answer = None
    while messages and messages[-1]["role"] == "assistant":
        messages, answer = messages[:-1], answer or messages[-1]["content"]
    if all(message["role"] in ("system", "developer") for message in messages):
        raise BadRow("the prompt has no message to answer.")
    return messages, answer


def reward_values(row: dict[str, Any], layout: dict[str, str], prompt: Any, answer: str | None) -> dict[str, Any]:
    """`columns.response`, or a conversation's own last answer, is also passed as `response`."""
    asked = {field for field in ("prompt", "messages") if layout.get(field) == field}  # passed as `prompts`
    columns = {str(name): value for name, value in row.items() if name not in asked}
    given = next((row[layout[field]] for field in ("response", "output") if layout.get(field) in row), answer)
    if given is not None:
        columns.setdefault("response", str(given) if isinstance(given, ClassNumber) else given)
    return {"prompt": prompt, "columns": columns}
