"""Reads a row as a conversation, a completion or a document, according to the columns that it has.

A row as a prompt for the model to answer, with the columns that a reward gets.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llmft.config.data import DatasetKeys
from llmft.data.chat.messages import Conversation, Message, has_known_role, is_message, read_messages
from llmft.data.chat.parts import TEXT_ONLY, read_content
from llmft.data.chat.templates import Template
from llmft.data.chat.tools import read_tools
from llmft.data.readers.cells import as_text, from_json, nested
from llmft.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, ClassNumber, EmptyRow
from llmft.data.rows.column_advice import plain
from llmft.data.rows.columns import Columns
from llmft.data.rows.continuations import (
    asks_for_an_answer,
    join_answers,
    shared_prompt,
    transcript_messages,
    unlearned,
)
from llmft.data.rows.extras import Extras
from llmft.data.rows.providers import with_known_columns, with_swift_pair
from llmft.data.tally import RowNotes, Tally
from llmft.errors import DataError
from llmft.objectives.base import RowKind

_MESSAGES_AS_TEXT = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']""")


@dataclass(frozen=True)
class Completion:
    """A prompt and a response that no chat template touches."""

    prompt: str
    response: str
    is_alpaca: bool = False


@dataclass(frozen=True)
class Document:
    """Plain text, all of which is learned."""

    text: str


Sample = Conversation | Completion | Document


class ReadRow(NamedTuple):
    sides: tuple[Sample, ...]
    """One sample, or the two of a pair. None for a row that is dropped."""
    values: dict[str, Any] | None = None
    """What travels with the example."""


def alpaca_prompt(instruction: str, context: str = "") -> str:
    """The prompt of Stanford Alpaca, for a tokenizer without a chat template."""
    paired = ", paired with an input that provides further context" if context else ""
    return (
        f"Below is an instruction that describes a task{paired}. Write a response that appropriately completes the "
        f"request.\n\n### Instruction:\n{instruction}\n\n"
        + (f"### Input:\n{context}\n\n" if context else "")
        + "### Response:\n"
    )


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Puts `system` in front, unless the messages already start with a system message."""
    has_one = bool(messages) and messages[0]["role"] in ("system", "developer")
    return [{"role": "system", "content": system}, *messages] if system and not has_one else messages


class SampleReader:
    """Reads each row as one sample, or as a chosen and a rejected one."""

    def __init__(
        self,
        dataset: DatasetKeys,
        key: str,
        kind: RowKind,
        objective_name: str,
        template: Template | None,
        tally: Tally,
    ) -> None:
        """`template` is the tokenizer's, if it has one."""
        self._dataset, self._key, self._pairs = dataset, key, kind == RowKind.PAIR
        self._kind, self._template, self._tally = kind, template, tally
        self.columns = Columns(dataset, key, kind, objective_name, tally)

    def reads(self, row: dict[str, Any]) -> bool:
        """Whether it knows what to make of this row's columns."""
        return self.columns.fits(row) or self.columns.fits(with_known_columns(row))

    def read(self, row: dict[str, Any], place: str) -> ReadRow:
        """Raises `BadRow` or `EmptyRow`."""
        cells = self._cells(row, RowNotes(self._tally, place))
        if self._kind == RowKind.PROMPT:
            return self._prompt(row, cells)
        if self._kind != RowKind.LABELLED:
            return ReadRow(self._sides(cells))
        if cells.extras.label is None:
            raise BadRow(
                "the row needs a `label` that is true or false, or 1 or 0, which says whether its answer is good. If "
                f"that column has another name, give it as {self._key}.columns.label."
            )
        (sample,) = self._sides(cells)
        if isinstance(sample, Conversation) and not cells.layout.keys() & {"response", "output"}:
            sample = replace(sample, messages=[*unlearned(sample.messages[:-1]), sample.messages[-1]])
        return ReadRow((sample,), {"label": cells.extras.label})

    def _prompt(self, row: dict[str, Any], cells: "_Cells") -> ReadRow:
        cells.parse_messages_in_text(())
        field, answer = next(name for name in ("messages", "prompt", "instruction") if name in cells.layout), None
        asked: Any
        sample: Sample
        if field == "messages" or cells.is_messages(field):
            messages, answer = split_off_answer(cells.messages(field))
            sample = self._conversation(cells, [*messages, {"role": "assistant", "content": PLACEHOLDER}])
            asked = sample.messages[:-1]
        else:
            answer_field, read = (
                ("response", self._from_prompt) if field == "prompt" else ("output", self._from_instruction)
            )
            (sample,) = read(replace(cells, values=cells.values | {answer_field: PLACEHOLDER}), (answer_field,))
            asked = cells.text(field) if field == "prompt" else cells.instruction()
        return ReadRow((sample,), reward_values(row, cells.layout, asked, answer))

    def _sides(self, cells: "_Cells") -> tuple[Sample, ...]:
        if "text" in cells.layout:
            longest = math.inf if self._dataset.overlong == "split" else MAX_ROW_CHARACTERS
            return (Document(cells.required_text("text", longest)),)
        if cells.extras.label is False and self._kind == RowKind.SINGLE:
            self._tally.counts.labelled_false += 1
            return ()
        answers = ("chosen", "rejected") if self._pairs else tuple(cells.layout.keys() & {"response", "output"})
        if not answers:
            return (self._conversation(cells, cells.messages("messages")),)
        cells.parse_messages_in_text(answers)
        if "messages" in cells.layout or any(cells.is_messages(field) for field in ("prompt", *answers)):
            return self._from_messages(cells, answers)
        if "instruction" in cells.layout:
            return self._from_instruction(cells, answers)
        return self._from_prompt(cells, answers)

    def _cells(self, written: dict[str, Any], notes: RowNotes) -> "_Cells":
        row = with_known_columns(with_swift_pair(written) if self._pairs else written)
        if row is not written and self.columns.mapped & set(map(plain, written.keys() - row.keys())):
            row = written  # the recipe names these columns itself
        extras = Extras.of(row, self.columns.mapped, self.columns.label, self._kind == RowKind.LABELLED)
        layout = self.columns.layout(row, extras.columns.values())
        self.columns.refuse_doubtful(row, layout, extras.columns.values(), notes.place)
        if extras.media and (media := extras.needed_media([row[name] for name in layout.values()], self._is_mapped)):
            raise BadRow(f"the row comes with the media in '{media}', and {TEXT_ONLY}.")
        return _Cells({field: row[column] for field, column in layout.items()}, layout, list(row), extras, notes)

    @property
    def _is_mapped(self) -> bool:
        return bool(self.columns.mapped)

    def _from_messages(self, cells: "_Cells", answers: tuple[str, ...]) -> tuple[Sample, ...]:
        sides = [cells.turns(field, "assistant") for field in answers]
        prompt: list[Message] = []
        if all(side[0]["role"] in ("assistant", "tool") for side in sides):
            if "messages" in cells.layout:
                prompt = cells.messages("messages")
            elif "prompt" in cells.layout:
                prompt = cells.turns("prompt", "user")
            elif "instruction" in cells.layout:
                prompt = [{"role": "user", "content": cells.instruction()}]
        conversations = join_answers(prompt, sides, " and ".join(map(cells.name, answers)), cells.notes)
        return tuple(self._conversation(cells, messages) for messages in conversations)

    def _from_instruction(self, cells: "_Cells", answers: tuple[str, ...]) -> tuple[Sample, ...]:
        if self._template or self.columns.is_chat:
            return self._as_chats(cells, cells.instruction(), [cells.required_text(field) for field in answers])
        self._tally.tell("the tokenizer has no chat template, so Alpaca rows get Stanford Alpaca's prompt")
        earlier = "".join(
            alpaca_prompt(turn["content"]) if turn["role"] == "user" else f"{turn['content']}\n\n"
            for turn in cells.history()
        )
        context = cells.text("input") if cells.text("input").strip() else ""
        asked = earlier + alpaca_prompt(cells.required_text("instruction"), context)
        prompt = "\n\n".join(filter(None, (cells.system(), asked)))
        return tuple(Completion(prompt, cells.required_text(field), is_alpaca=True) for field in answers)

    def _from_prompt(self, cells: "_Cells", answers: tuple[str, ...]) -> tuple[Sample, ...]:
        prompt = cells.required_text("prompt") if "prompt" in cells.layout else ""
        texts = [cells.required_text(field) for field in answers]
        # Anthropic's pairs are two whole transcripts. Some copies have the prompt, or a part of it, beside them.
        shared = shared_prompt(texts) if self._pairs else ""
        if shared and prompt.strip() in shared:
            self._tally.tell("chosen and rejected are whole transcripts, so the turns that they share are the prompt")
            turns = [transcript_messages(text) or [] for text in texts]
            prompt, texts = shared, [text[len(shared) :] for text in texts]
            if not all(text.strip() for text in texts):
                raise EmptyRow
            if self._takes_template("") and all(turns):
                conversations = join_answers([], turns, "'chosen' and 'rejected'", cells.notes)
                return tuple(self._conversation(cells, messages) for messages in conversations)
            if self.columns.is_chat:
                cells.notes.note("the transcripts have a chat format of their own, so the template is not applied")
        elif not prompt:
            raise self.columns.without_prompt(cells.columns)
        elif self._takes_template(prompt):
            return self._as_chats(cells, prompt, texts)
        for column in cells.only_for_chats():
            if self._dataset.chat is None:
                cause = "the prompt is formatted already" if self._template else "the tokenizer has no chat template"
                fix = f"{self._key}.chat: true" if self._template else "tokenizer.chat_template"
                raise DataError(
                    f"{cells.notes.place}: the column '{column}' has a place only in a chat, and {cause}. Set {fix}, "
                    f"or train without that column with {self._key}.chat: false."
                )
            cells.notes.note(f"the column '{column}' is not used, because the row does not go through the template")
        return tuple(Completion(prompt, text) for text in texts)

    def _takes_template(self, prompt: str) -> bool:
        """A model with a template will be served through it, so it is trained through it, but never twice over."""
        if self.columns.is_chat or self._dataset.chat is False or not self._template:
            return self.columns.is_chat
        opening = self._template.answer_opening
        return not (asks_for_an_answer(prompt) or (opening and opening in prompt))

    def _as_chats(self, cells: "_Cells", prompt: str, answers: list[str]) -> tuple[Sample, ...]:
        question = {"role": "user", "content": prompt}
        return tuple(self._conversation(cells, [question, {"role": "assistant", "content": text}]) for text in answers)

    def _conversation(self, cells: "_Cells", messages: list[Message]) -> Conversation:
        if history := cells.history():
            opening = 1 if messages[0]["role"] in ("system", "developer") else 0
            messages = [
                *messages[:opening],
                *(history if self._kind == RowKind.SINGLE else unlearned(history)),
                *messages[opening:],
            ]
        row_system = cells.system()
        messages = with_system(messages, row_system if row_system.strip() else self._dataset.system)
        if row_system.strip() and messages[0]["content"] != row_system:
            cells.notes.note("the system column is left out where the messages have a system message")
        tools = read_tools(cells.values.get("tools"), cells.name("tools"))
        return Conversation(messages, tools, self._dataset.chat_template_kwargs | cells.extras.template_kwargs)


@dataclass(frozen=True)
class _Cells:
    """A row's values by field, with faults reported under the user's own column names."""

    values: dict[str, Any]
    layout: dict[str, str]
    columns: list[str]
    """All of the row's, used or not."""
    extras: Extras
    notes: RowNotes

    def name(self, field: str) -> str:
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
        return read_content(self.values.get("system"), "system", self.name("system"), self.notes).text

    def history(self) -> list[Message]:
        if not self.extras.history:
            return []
        return read_messages(self.extras.history, f"'{self.extras.columns['history']}'", self.notes)

    def only_for_chats(self) -> list[str]:
        """The filled columns that only a conversation has a place for."""
        extras = {"history": self.extras.history, "chat_template_kwargs": self.extras.template_kwargs}
        columns = [self.layout[field] for field in ("system", "tools") if self.values.get(field)]
        return columns + [self.extras.columns[name] for name, value in extras.items() if value]

    def is_messages(self, field: str) -> bool:
        value = self.values.get(field)
        return is_message(value[0] if isinstance(value, list) and value else value)

    def messages(self, field: str) -> list[Message]:
        value = self.values.get(field)
        return read_messages([value] if is_message(value) else value, self.name(field), self.notes)

    def turns(self, field: str, role: str) -> list[Message]:
        return (
            self.messages(field) if self.is_messages(field) else [{"role": role, "content": self.required_text(field)}]
        )

    def parse_messages_in_text(self, answers: tuple[str, ...]) -> None:
        """A table can hold messages only as JSON text. Other JSON stays text, since it may be the very answer."""
        for field in ("prompt", *answers):
            text = self.values.get(field)
            if not (isinstance(text, str) and _MESSAGES_AS_TEXT.match(text)):
                continue
            # A pair's broken list of messages is a fault. A single answer may be meant to be such a text.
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
        """Or else the row teaches a model to write a dialogue as JSON."""
        if self.is_messages("prompt"):
            return True
        if not isinstance(value, list):
            return False
        roles = [message["role"] for message in read_messages(value, "the answer", RowNotes())]
        prompt = self.values.get("prompt", self.values.get("instruction"))
        return roles == ["assistant"] or any(prompt in message.values() for message in value)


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
