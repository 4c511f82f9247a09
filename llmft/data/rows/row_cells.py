"""Gives a row's cells by field, such as `prompt`, as text or as messages. Faults name the user's own columns."""

import re
from dataclasses import dataclass, replace
from typing import Any

from llmft.data.chat.messages import Message, has_known_role, is_message, read_messages
from llmft.data.chat.parts import read_content
from llmft.data.readers.cells import as_text, from_json, nested
from llmft.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, ClassNumber, EmptyRow
from llmft.data.rows.extras import Extras
from llmft.data.tally import RowNotes
from llmft.types.examples import ImageSource

_MESSAGES_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']""")


@dataclass(frozen=True)
class RowCells:
    values: dict[str, Any]
    """The value of each field."""
    layout: dict[str, str]
    """The column that holds each field."""
    columns: list[str]
    """All of the row's columns, used or not."""
    extras: Extras
    notes: RowNotes
    images: list[ImageSource]
    """The images that the row's image columns give."""
    folder: str
    """Where the paths of images start."""

    def with_value(self, field: str, value: Any) -> "RowCells":
        return replace(self, values=self.values | {field: value})

    def columns_for_rewards(self, row: dict[str, Any], last_answer: str | None = None) -> dict[str, Any]:
        """Returns the columns of the row, as its file has them, that reward functions and metrics get.

        The row's response, or else the conversation's `last_answer`, is also passed as `response`.
        """
        if not all(isinstance(source, str) for source in self.images):  # They get images' paths, but never their bytes.
            row = {name: value for name, value in row.items() if name not in self.extras.images}
        layout = self.layout
        passed_as_prompts = {field for field in ("prompt", "messages") if layout.get(field) == field}
        columns = {str(name): value for name, value in row.items() if name not in passed_as_prompts}
        given = next((row[layout[field]] for field in ("response", "output") if layout.get(field) in row), last_answer)
        if given is not None:
            columns.setdefault("response", with_class_name(given))
        return columns

    def name(self, field: str) -> str:
        """Returns the field's column in quotes, for a message."""
        return f"'{self.layout.get(field, field)}'"

    def text(self, field: str, longest: float = MAX_ROW_CHARACTERS) -> str:
        return as_text(self.values.get(field), self.name(field), longest)

    def required_text(self, field: str, longest: float = MAX_ROW_CHARACTERS) -> str:
        """Raises `EmptyRow` if the cell is blank."""
        text = self.text(field, longest)
        if not text or text.isspace():
            raise EmptyRow
        return text

    def instruction(self) -> str:
        return "\n\n".join(part for part in (self.required_text("instruction"), self.text("input")) if part.strip())

    def system(self) -> str:
        content = read_content(self.values.get("system"), "system", self.name("system"), self.notes)
        if content.images:
            raise BadRow(f"{self.name('system')} has an image. Move it into a message.")
        return content.text

    def history(self) -> list[Message]:
        if not self.extras.history:
            return []
        return read_messages(self.extras.history, f"'{self.extras.columns['history']}'", self.notes)

    def only_for_chats(self) -> list[str]:
        """Returns the filled columns that only a conversation has a place for."""
        columns = [self.layout[field] for field in ("system", "tools") if self.values.get(field)]
        if self.extras.history:
            columns.append(self.extras.columns["history"])
        if self.extras.template_kwargs:
            columns.append(self.extras.columns["chat_template_kwargs"])
        return columns

    def is_messages(self, field: str) -> bool:
        value = self.values.get(field)
        return is_message(value[0] if isinstance(value, list) and value else value)

    def messages(self, field: str) -> list[Message]:
        value = self.values.get(field)
        return read_messages([value] if is_message(value) else value, self.name(field), self.notes)

    def turns(self, field: str, role: str) -> list[Message]:
        """Returns the field's messages, or its text as one message of `role`."""
        if self.is_messages(field):
            return self.messages(field)
        return [{"role": role, "content": self.required_text(field)}]

    def parse_messages_in_text(self, answers: tuple[str, ...]) -> None:
        """Parses, in place, the cells that hold messages as JSON text, which is the only way that a table can.

        Other JSON stays text, since it may be the very answer to learn.
        """
        for field in ("prompt", *answers):
            text = self.values.get(field)
            if not (isinstance(text, str) and _MESSAGES_AS_TEXT.match(text)):
                continue
            # In a pair, a broken list of messages is a fault. A single answer may be meant to be such a text.
            is_list_of_a_pair = len(answers) > 1 and text.lstrip().startswith("[")
            value = from_json(text, self.name(field)) if is_list_of_a_pair else nested(text)
            items = value if isinstance(value, list) else [value]
            if not all(map(has_known_role, items)):
                continue
            if len(answers) == 1 and field != "prompt" and not self._answers_the_prompt(value):
                self.notes.note(
                    f"{self.name(field)} holds messages that do not answer the prompt; it is learned as text"
                )
                continue
            self.values[field] = items
            self.notes.note(f"{self.name(field)} holds messages as JSON text, and is read as messages")

    def _answers_the_prompt(self, value: Any) -> bool:
        """Whether these messages answer the prompt. If not, the row teaches the model to write a dialogue as JSON."""
        if self.is_messages("prompt"):
            return True
        if not isinstance(value, list):
            return False
        roles = [message["role"] for message in read_messages(value, "the answer", RowNotes())]
        prompt = self.values.get("prompt", self.values.get("instruction"))
        return roles == ["assistant"] or any(prompt in message.values() for message in value)


def with_class_name(cell: Any) -> Any:
    """Replaces a `ClassLabel`'s number with its name, which is what the model writes. Other cells stay as they are."""
    return str(cell) if isinstance(cell, ClassNumber) else cell
