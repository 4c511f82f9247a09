"""Reads a row as a conversation, a completion or a document, according to the columns that it has.

The objective's `RowKind` decides what a row must give: one sample, a chosen and a rejected one, a sample with a label
or a class, or a prompt for the model to answer. A prompt also keeps its row's other columns, for the rewards.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llmft.config.data import DatasetKeys
from llmft.data.chat.messages import SYSTEM_ROLES, Conversation, Message
from llmft.data.chat.parts import with_parts
from llmft.data.chat.templates import Template
from llmft.data.chat.tools import read_tools
from llmft.data.images import marks
from llmft.data.images.processor import ImageProcessor
from llmft.data.readers.cells import as_text, is_filled
from llmft.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, ClassNumber, EmptyRow
from llmft.data.rows.column_advice import columns_line, listed, plain
from llmft.data.rows.columns import CONVERSATION_COLUMNS, Columns, UnknownColumns
from llmft.data.rows.continuations import (
    asks_for_an_answer,
    join_answers,
    shared_prompt,
    transcript_messages,
    unlearned,
)
from llmft.data.rows.extras import IMAGE_COLUMNS, Extras, why_unused
from llmft.data.rows.providers import with_known_columns, with_swift_pair
from llmft.data.rows.row_cells import RowCells, with_class_name
from llmft.data.tally import RowNotes, Tally
from llmft.errors import DataError
from llmft.objectives.base import RowKind
from llmft.objectives.classify import class_name
from llmft.types.examples import DERIVED

_PLACEHOLDER = "Yes."
"""The answer that a prompt gets while it is read and rendered, so that it is checked as any other row is."""
_MARK_WITHOUT_IMAGE = f"the row has the mark {marks.WRITTEN_MARK}, but no image. Give it one, or remove the mark."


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
    """One sample, or the two of a pair. A row that is dropped has none."""
    values: dict[str, Any] | None = None
    """The values that travel with the example, such as its label."""


def alpaca_prompt(instruction: str, context: str = "") -> str:
    """Returns the prompt of Stanford Alpaca, for a tokenizer without a chat template."""
    paired = ", paired with an input that provides further context" if context else ""
    return (
        f"Below is an instruction that describes a task{paired}. Write a response that appropriately completes the "
        f"request.\n\n### Instruction:\n{instruction}\n\n"
        + (f"### Input:\n{context}\n\n" if context else "")
        + "### Response:\n"
    )


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """Puts `system` in front, unless the messages already start with a system message."""
    if not system or (messages and messages[0]["role"] in SYSTEM_ROLES):
        return messages
    return [{"role": "system", "content": system}, *messages]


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
        processor: ImageProcessor,
        *,
        needs_classes: bool = True,
        keeps_columns: bool = False,
    ) -> None:
        """`template` is the tokenizer's chat template, if it has one.

        `needs_classes` is false for rows whose class is to be predicted. With `keeps_columns`, each row keeps what
        `eval_metrics` get from it, as a row that is only a prompt always does.
        """
        self._dataset = dataset
        self._key = key
        self._kind = kind
        self._pairs = kind.sequences == 2
        self._template = template
        self._tally = tally
        self.columns = Columns(dataset, key, kind, objective_name, tally)
        self._processor = processor
        self._needs_classes = needs_classes
        self._keeps_columns = keeps_columns
        self.has_met_images = False
        """Whether some row came with images, used or not, so that the result depends on the model's processor."""
        self._first_row_with_images = ""
        self._first_row_with_only_a_mark = ""

    def reads(self, row: dict[str, Any]) -> bool:
        """Whether this reader recognises the row's columns."""
        return self.columns.fits(row) or self.columns.fits(with_known_columns(row))

    def read(self, row: dict[str, Any], place: str, folder: str) -> ReadRow:
        """Raises `BadRow` or `EmptyRow`. `folder` is where the paths of images start."""
        cells = self._cells(row, RowNotes(self._tally, place), folder)
        read = self._read(row, cells)
        if self._kind.is_judged and (cells.images or self._first_row_with_images):
            raise DataError(f"{place}: the row has an image, but a classifier or a reward model takes only text.")
        if cells.images and not all(isinstance(sample, Conversation) for sample in read.sides):
            raise self._images_need_a_chat()
        if self._keeps_columns and self._kind != RowKind.PROMPT and "text" not in cells.layout:
            return ReadRow(read.sides, (read.values or {}) | {DERIVED: self._for_metrics(row, cells)})
        return read

    def _for_metrics(self, row: dict[str, Any], cells: RowCells) -> dict[str, Any]:
        """Returns what `eval_metrics` need of a row. Its `prompt` is None unless the row has it as text."""
        prompt = cells.instruction() if "instruction" in cells.layout else cells.values.get("prompt")
        return {"prompt": prompt if isinstance(prompt, str) else None, "columns": cells.columns_for_rewards(row)}

    def _images_need_a_chat(self) -> BadRow:
        return BadRow(
            "images need a prompt and an answer that go through the chat template. Give the row as messages, or as a "
            f"prompt and a response that are not templated; or set {self._key}.ignore_images: true."
        )

    def _read(self, row: dict[str, Any], cells: RowCells) -> ReadRow:
        if self._kind == RowKind.PROMPT:
            return self._prompt(row, cells)
        if self._kind == RowKind.CLASS:
            return ReadRow((self._judged_sample(cells),), self._class_of(cells) if self._needs_classes else None)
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

    def _judged_sample(self, cells: RowCells) -> Sample:
        """Reads what a head judges. A lone text stays plain, as a classification pipeline would give it."""
        if any(is_filled(cells.values.get(field)) for field in ("response", "output")):
            return self._sides(cells)[0]
        cells.parse_messages_in_text(())
        field = next(name for name in ("messages", "prompt", "instruction", "text") if name in cells.layout)
        if field == "messages" or cells.is_messages(field):
            return self._conversation(cells, cells.messages(field))
        text = cells.instruction() if field == "instruction" else cells.required_text(field)
        if self.columns.is_chat or cells.only_for_chats():
            return self._conversation(cells, [{"role": "user", "content": text}])
        return Document(text)

    def _class_of(self, cells: RowCells) -> dict[str, Any]:
        """Returns the values that travel with a classifier's example. A `ClassLabel`'s number orders the classes."""
        if (column := cells.extras.columns.get("label")) is None:
            others = [name for name in cells.columns if name not in cells.layout.values()]
            example = columns_line({"label": others[0] if len(others) == 1 else "NAME"})
            raise UnknownColumns(
                f"the row needs a `label`, which is its class. The columns are: {listed(cells.columns)}. To use "
                f"another, add {example} under {self._key}."
            )
        cell = cells.extras.class_cell
        if isinstance(cell, list):
            raise BadRow(f"'{column}' is a list, but a row has one class.")
        if not (name := class_name(as_text(cell, f"'{column}'"))):
            raise BadRow(f"'{column}' is empty, but the row needs a class.")
        return {"label": name} | ({DERIVED: {"class_number": cell.real}} if isinstance(cell, ClassNumber) else {})

    def _prompt(self, row: dict[str, Any], cells: RowCells) -> ReadRow:
        """Reads a prompt for the model to answer, with a placeholder where the answer would be."""
        cells.parse_messages_in_text(())
        field = next(name for name in ("messages", "prompt", "instruction") if name in cells.layout)
        answer = None
        prompt: Any
        sample: Sample
        if field == "messages" or cells.is_messages(field):
            messages, answer = _split_off_answer(cells.messages(field))
            sample = self._conversation(cells, [*messages, {"role": "assistant", "content": _PLACEHOLDER}])
            prompt = sample.messages[:-1]
            # As in TRL, a column of whole conversations ends with the right answer, and a prompt with a started one.
            is_prompt = field == "prompt" and plain(cells.layout[field]) not in CONVERSATION_COLUMNS
            if answer and is_prompt and "tool_calls" not in answer:
                cells.notes.note("the prompt ends with an assistant message, which the model is asked to continue")
                sample = replace(sample, prefill=answer)
                prompt.append(answer)
                answer = None
        elif field == "prompt":
            (sample,) = self._from_prompt(cells.with_value("response", _PLACEHOLDER), ("response",))
            prompt = cells.text(field)
        else:
            (sample,) = self._from_instruction(cells.with_value("output", _PLACEHOLDER), ("output",))
            prompt = cells.instruction()
        derived: dict[str, Any] = {}
        if isinstance(sample, Conversation):
            derived["conversation"] = marks.as_stored(sample)
        if isinstance(prompt, list):
            prompt = list(map(with_parts, prompt))
        if self.columns.names_the_answer:
            given = cells.values.get("response", cells.values.get("output"))
            derived["named_answer"] = "" if given is None else with_class_name(given)
        elif answer and "tool_calls" in answer and "response" not in cells.layout:
            derived["reference"] = [answer]
        columns = cells.columns_for_rewards(row, answer["content"] if answer else None)
        return ReadRow((sample,), {"prompt": prompt, "columns": columns, DERIVED: derived})

    def _sides(self, cells: RowCells) -> tuple[Sample, ...]:
        """Reads a row that has its answers: one sample, the two of a pair, or none if the row is labelled false."""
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

    def _cells(self, written: dict[str, Any], notes: RowNotes, folder: str) -> RowCells:
        """Matches the row's columns to fields, and refuses a row of which something important would go unused."""
        row = with_known_columns(with_swift_pair(written) if self._pairs else written)
        if row is not written and self.columns.mapped & set(map(plain, written.keys() - row.keys())):
            row = written  # The recipe names the columns as they were written, so they must not be converted.
        row = self.columns.with_nested_columns(row)
        extras = Extras.of(row, self.columns.mapped, self.columns.label, self._kind)
        if self._dataset.ignore_images:
            extras.media = {name: cell for name, cell in extras.media.items() if plain(name) not in IMAGE_COLUMNS}
        elif self.columns.images or any(plain(name) in IMAGE_COLUMNS for name in extras.media):
            self.has_met_images = True
            if self.columns.images or self._processor.exists:
                extras.take_images(row, self.columns.images)
        layout = self.columns.layout(row, extras.columns.values())
        if "text" in layout and any(map(is_filled, extras.images.values())):
            raise self._images_need_a_chat()
        self.columns.refuse_doubtful(row, layout, extras.columns.values(), notes.place)
        if extras.media:
            used_cells = [row[column] for column in layout.values()]
            if media := extras.needed_media(used_cells, is_mapped=bool(self.columns.mapped)):
                raise BadRow(f"the row comes with the media in '{media}', and {why_unused(media)}.")
        values = {field: row[column] for field, column in layout.items()}
        images = [source for cell in extras.images.values() for source in marks.sources_in(cell, folder)]
        return RowCells(values, layout, list(row), extras, notes, images, folder)

    def _from_messages(self, cells: RowCells, answers: tuple[str, ...]) -> tuple[Sample, ...]:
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

    def _from_instruction(self, cells: RowCells, answers: tuple[str, ...]) -> tuple[Sample, ...]:
        if self._template or self.columns.is_chat:
            return self._as_chats(cells, cells.instruction(), [cells.required_text(field) for field in answers])
        self._tally.tell("the tokenizer has no chat template, so Alpaca rows get Stanford Alpaca's prompt")
        earlier = "".join(
            alpaca_prompt(turn["content"]) if turn["role"] == "user" else f"{turn['content']}\n\n"
            for turn in cells.history()
        )
        context = cells.text("input") if cells.text("input").strip() else ""
        turns = earlier + alpaca_prompt(cells.required_text("instruction"), context)
        prompt = "\n\n".join(filter(None, (cells.system(), turns)))
        return tuple(Completion(prompt, cells.required_text(field), is_alpaca=True) for field in answers)

    def _from_prompt(self, cells: RowCells, answers: tuple[str, ...]) -> tuple[Sample, ...]:
        prompt = cells.required_text("prompt") if "prompt" in cells.layout else ""
        texts = [cells.required_text(field) for field in answers]
        # Anthropic's pairs are two whole transcripts. Some copies have the prompt, or a part of it, beside them.
        shared = shared_prompt(texts) if self._pairs else ""
        if shared and prompt.strip() in shared:
            self._tally.tell("chosen and rejected are whole transcripts, so the turns that they share are the prompt")
            turns = [transcript_messages(text) or [] for text in texts]
            prompt = shared
            texts = [text[len(shared) :] for text in texts]
            if not all(text.strip() for text in texts):
                raise EmptyRow
            if self._takes_template("") and all(turns):
                conversations = join_answers([], turns, "'chosen' and 'rejected'", cells.notes)
                return tuple(self._conversation(cells, messages) for messages in conversations)
            if self.columns.is_chat:
                cells.notes.note("the transcripts have a chat format of their own, so the template is not applied")
        elif not prompt:
            if self._kind != RowKind.RANKED:  # a reward model can rank two texts that have no prompt
                raise self.columns.missing_prompt_fault(cells.columns)
        elif self._takes_template(prompt):
            return self._as_chats(cells, prompt, texts)
        self._check_chat_only_columns(cells)
        return tuple(Completion(prompt, text) for text in texts)

    def _check_chat_only_columns(self, cells: RowCells) -> None:
        """Refuses a column that only a chat has a place for. If the recipe sets `chat`, there is only a notice."""
        for column in cells.only_for_chats():
            if self._dataset.chat is None:
                cause = "the prompt is formatted already" if self._template else "the tokenizer has no chat template"
                fix = f"{self._key}.chat: true" if self._template else "tokenizer.chat_template"
                raise DataError(
                    f"{cells.notes.place}: the column '{column}' has a place only in a chat, and {cause}. Set {fix}, "
                    f"or train without that column with {self._key}.chat: false."
                )
            cells.notes.note(f"the column '{column}' is not used, because the row does not go through the template")

    def _takes_template(self, prompt: str) -> bool:
        """Whether a prompt goes through the chat template.

        A model that has a template is served through it, and so is trained through it, unless the prompt is already
        formatted.
        """
        if self.columns.is_chat:
            return True
        if self._dataset.chat is False or not self._template:
            return False
        opening = self._template.answer_opening
        return not (asks_for_an_answer(prompt) or (opening and opening in prompt))

    def _as_chats(self, cells: RowCells, prompt: str, answers: list[str]) -> tuple[Sample, ...]:
        question = {"role": "user", "content": prompt}
        return tuple(self._conversation(cells, [question, {"role": "assistant", "content": text}]) for text in answers)

    def _conversation(self, cells: RowCells, messages: list[Message]) -> Conversation:
        """Completes the messages with the row's history, system message, tools and template arguments."""
        if history := cells.history():
            if self._kind != RowKind.SINGLE:
                history = unlearned(history)
            after_system = 1 if messages[0]["role"] in SYSTEM_ROLES else 0
            messages = [*messages[:after_system], *history, *messages[after_system:]]
        row_system = cells.system()
        messages = with_system(messages, row_system if row_system.strip() else self._dataset.system)
        if row_system.strip() and messages[0]["content"] != row_system:
            cells.notes.note("the system column is left out where the messages have a system message")
        tools = read_tools(cells.values.get("tools"), cells.name("tools"))
        template_kwargs = self._dataset.chat_template_kwargs | cells.extras.template_kwargs
        return Conversation(self._with_images(messages, cells), tools, template_kwargs)

    def _with_images(self, messages: list[Message], cells: RowCells) -> list[Message]:
        """Puts the row's images into its messages.

        In a file without images, `<image>` is only text. In any other, a mark without an image shows that one is lost.
        """
        place = cells.notes.place
        if cells.images or any("images" in message for message in messages):
            self.has_met_images = True
            if not self._processor.exists:
                raise DataError(
                    f"{place}: the row has an image, and the model has no processor for images. Name a "
                    "vision-language model, or remove the images."
                )
            self._first_row_with_images = self._first_row_with_images or place
            messages = marks.with_images(messages, cells.images, cells.folder)
        elif marks.has_written_marks(messages):
            if self._first_row_with_images:
                raise BadRow(_MARK_WITHOUT_IMAGE)
            self._first_row_with_only_a_mark = self._first_row_with_only_a_mark or place
        if self._first_row_with_images and self._first_row_with_only_a_mark:
            raise DataError(f"{self._first_row_with_only_a_mark}: {_MARK_WITHOUT_IMAGE}")
        return messages


def _split_off_answer(messages: list[Message]) -> tuple[list[Message], Message | None]:
    """Separates the prompt from the answer with which a conversation ends if it was written for SFT."""
    answer = None
    while messages and messages[-1]["role"] == "assistant":
        answer = answer or messages[-1]
        messages = messages[:-1]
    if all(message["role"] in SYSTEM_ROLES for message in messages):
        raise BadRow("the prompt has no message to answer.")
    return messages, answer
