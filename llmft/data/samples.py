"""Reads a row as a conversation, a completion or a document, according to the columns that it has."""

from dataclasses import dataclass
from typing import Any

from llmft.config.data import Dataset
from llmft.data.chat.messages import Conversation, Message, as_text, read_messages, read_tools
from llmft.data.columns import Columns
from llmft.data.readers.rows import BadRow, EmptyRow
from llmft.data.tally import Tally
from llmft.objectives.base import Objective, RowKind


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

    def __init__(self, dataset: Dataset, key: str, objective: Objective, *, has_template: bool, tally: Tally) -> None:
        self._pairs = objective.rows == RowKind.PAIR
        self._has_template, self._tally, self._system = has_template, tally, dataset.system
        self.columns = Columns(dataset, key, objective, tally)

    def read(self, row: dict[str, Any], place: str) -> tuple[Sample, ...]:
        layout = self.columns.layout(row)
        cells = _Cells(row, layout)
        if "text" in layout:
            return (Document(cells.required_text("text")),)
        answer_fields = ("chosen", "rejected") if self._pairs else tuple(layout.keys() & {"response", "output"})
        if not answer_fields:
            return (self._conversation(cells, cells.messages("messages"), place),)
        if "messages" in layout or any(cells.is_messages(field) for field in ("prompt", *answer_fields)):
            return tuple(self._conversation(cells, turns, place) for turns in _continuations(cells, answer_fields))

        if "instruction" in layout:
            instruction, context = cells.required_text("instruction"), cells.text("input")
            context = context if context.strip() else ""
            if not (self._has_template or self.columns.is_chat):
                self._tally.tell("the tokenizer has no chat template, so Alpaca rows get Stanford Alpaca's prompt")
                prompt = "\n\n".join(filter(None, (cells.text("system"), alpaca_prompt(instruction, context))))
                return tuple(Completion(prompt, cells.required_text(field), is_alpaca=True) for field in answer_fields)
            prompt = f"{instruction}\n\n{context}" if context else instruction
        elif "prompt" not in layout:
            raise self.columns.without_prompt(row)
        else:
            prompt = cells.required_text("prompt")
            if not self.columns.is_chat:
                for field in ("system", "tools"):
                    if cells.get(field):
                        self._tally.note(f"the column '{layout[field]}' is used only with `chat: true`", place)
                return tuple(Completion(prompt, cells.required_text(field)) for field in answer_fields)
        question = {"role": "user", "content": prompt}
        return tuple(
            self._conversation(cells, [question, {"role": "assistant", "content": cells.required_text(field)}], place)
            for field in answer_fields
        )

    def _conversation(self, cells: "_Cells", messages: list[Message], place: str) -> Conversation:
        row_system = cells.text("system")
        messages = with_system(messages, row_system if row_system.strip() else self._system)
        if row_system.strip() and messages[0]["content"] != row_system:
            self._tally.note("the system column is left out where the messages have a system message", place)
        return Conversation(messages, read_tools(cells.get("tools"), cells.name("tools")))


@dataclass(frozen=True)
class _Cells:
    """A row's values by field, with faults reported under the user's own column names."""

    row: dict[str, Any]
    layout: dict[str, str]

    def get(self, field: str) -> Any:
        return self.row[self.layout[field]] if field in self.layout else None

    def name(self, field: str) -> str:
        return f"'{self.layout.get(field, field)}'"

    def text(self, field: str) -> str:
        return as_text(self.get(field), self.name(field))

    def required_text(self, field: str) -> str:
        """Raises `EmptyRow` if the cell is blank."""
        text = self.text(field)
        if not text.strip():
            raise EmptyRow
        return text

    def is_messages(self, field: str) -> bool:
        value = self.get(field)
        first = value[0] if isinstance(value, list) and value else value
        return isinstance(first, dict) and ("role" in first or "from" in first)

    def messages(self, field: str) -> list[Message]:
        value = self.get(field)
        if isinstance(value, dict) and self.is_messages(field):  # one message, without a list around it
            value = [value]
        return read_messages(value, self.name(field))

    def turns(self, field: str, role: str) -> list[Message]:
        return (
            self.messages(field) if self.is_messages(field) else [{"role": role, "content": self.required_text(field)}]
        )


def _continuations(cells: _Cells, answer_fields: tuple[str, ...]) -> list[list[Message]]:
    """Joins the prompt to each answer, giving one whole conversation for each.

    Assistant messages inside the prompt get `weight: 0`, so that only the answer is learned.
    """
    sides = [cells.turns(field, "assistant") for field in answer_fields]
    prompt: list[Message] = []
    if all(side[0]["role"] in ("assistant", "tool") for side in sides):
        if "messages" in cells.layout:
            prompt = cells.messages("messages")
        elif "prompt" in cells.layout:
            prompt = cells.turns("prompt", "user")
        elif "instruction" in cells.layout:
            parts = (cells.required_text("instruction"), cells.text("input"))
            prompt = [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]
    if not prompt:  # Each answer is a whole conversation, so the prompt is the messages that they all start with.
        shared = 0
        while shared < min(map(len, sides)) - 1 and all(side[shared] == sides[0][shared] for side in sides):
            shared += 1
        prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
    if not prompt or any(side[0]["role"] != "assistant" for side in sides):
        names = " and ".join(map(cells.name, answer_fields))
        raise BadRow(f"{names} must follow one prompt, and go on from it with an assistant message.")
    prompt = [{**message, "weight": 0} if message["role"] == "assistant" else message for message in prompt]
    return [prompt + side for side in sides]
