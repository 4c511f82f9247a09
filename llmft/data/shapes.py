"""Tells from a row's columns what kind of example it is, and reads it as that."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llmft.config.data import Dataset
from llmft.data.messages import Conversation, Message, as_text, read_messages, read_tools
from llmft.data.rows import BadRow, EmptyRow
from llmft.data.tally import Tally
from llmft.errors import RecipeError, did_you_mean


@dataclass(frozen=True)
class Completion:
    """A prompt and a response that no chat template touches."""

    prompt: str
    response: str
    is_alpaca: bool = False


@dataclass(frozen=True)
class Document:
    text: str


Sample = Conversation | Completion | Document


class UnknownColumns(BadRow):
    """In a file's first row this is a fault of the recipe rather than of the row."""


@dataclass(frozen=True)
class _Shape:
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()


_SFT_SHAPES = (
    _Shape(("messages",), ("system", "tools")),
    _Shape(("prompt", "response"), ("system", "tools")),
    _Shape(("instruction", "output"), ("input", "system")),
    _Shape(("text",)),
)
_PAIR_SHAPES = (
    _Shape(("prompt", "chosen", "rejected"), ("system", "tools")),
    _Shape(("instruction", "chosen", "rejected"), ("input", "system")),
    _Shape(("messages", "chosen", "rejected"), ("system", "tools")),
    _Shape(("chosen", "rejected"), ("system", "tools")),
)
_SYNONYMS = {
    "messages": ("conversations", "conversation"),
    "response": ("completion",),
    "output": ("response",),
    "input": ("context",),
    "tools": ("functions",),
    "system": ("system_prompt",),
}
_LIKELY = {
    "prompt": ("prompt", "question", "instruction", "input", "query", "problem", "user", "source", "text"),
    "response": ("response", "completion", "answer", "output", "solution", "assistant", "target", "label", "chosen"),
}
_NOT_BESIDE_TEXT = {"prompt", "response", "completion", "instruction", "output", "chosen", "rejected"}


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
    has_one = bool(messages) and messages[0]["role"] in ("system", "developer")
    return [{"role": "system", "content": system}, *messages] if system and not has_one else messages


def _plain(name: object) -> str:
    return "_".join(str(name).replace("\ufeff", "").lower().split())


def _listed(names: Iterable[object]) -> str:
    names = [str(name)[:40] for name in names]
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "") if names else "none"


def _in_yaml(name: str) -> str:
    is_safe = name.isidentifier() and name.lower() not in ("no", "yes", "on", "off", "true", "false", "null")
    return name if is_safe else json.dumps(name, ensure_ascii=False)


class Shapes:
    """Reads each row as one sample, or as a chosen and a rejected one."""

    def __init__(self, dataset: Dataset, key: str, *, pairs: bool, has_template: bool, tally: Tally) -> None:
        self._key, self._pairs, self._has_template, self._tally = key, pairs, has_template, tally
        self._system = dataset.system
        self._columns: dict[str, str] = {str(field): column for field, column in dataset.columns.items()}
        if isinstance(dataset.preprocessing_fn, dict):
            if self._columns:
                raise RecipeError(f"{key}: columns, and preprocessing_fn as a map, are the same thing; keep one.")
            self._columns = dict(dataset.preprocessing_fn)
        self._chat = dataset.chat or bool(dataset.system) or bool(self._columns.keys() & {"system", "tools"})
        self._shapes = [shape for shape in (_PAIR_SHAPES if pairs else _SFT_SHAPES) if self._uses_mapping(shape)]
        if not self._shapes:
            raise RecipeError(
                f"{key}.columns: {_listed(self._columns)} do not belong to one kind of row. {self._kinds()}"
                + (" Pairs need objective.name: dpo." if "chosen" in self._columns and not pairs else "")
            )
        self._layouts: dict[tuple[tuple[str, ...], tuple[str, ...]], dict[str, str]] = {}
        self._unseen = set(map(_plain, self._columns.values()))

    def check_columns_were_found(self) -> None:
        """After the last row: an optional column may be missing from some rows, but not from all."""
        for names, _ in self._layouts if self._unseen else ():
            raise RecipeError(f"{self._key}: {self._advice(names)}")

    def fits(self, names: Iterable[str]) -> bool:
        """Whether these could be a table's header."""
        try:
            return self._match(tuple(names)) is not None
        except BadRow:
            return True

    def read(self, row: dict[str, Any], place: str) -> tuple[Sample, ...]:
        layout = self._layout(row)
        cells = _Cells(row, layout)
        if "text" in layout:
            return (Document(cells.filled("text")),)
        answers = ("chosen", "rejected") if self._pairs else tuple(layout.keys() & {"response", "output"})
        if not answers:
            return (self._conversation(cells, cells.messages("messages"), place),)
        if "messages" in layout or any(cells.is_messages(field) for field in ("prompt", *answers)):
            return tuple(self._conversation(cells, turns, place) for turns in _continuations(cells, answers))

        if "instruction" in layout:
            instruction, context = cells.filled("instruction"), cells.text("input")
            context = context if context.strip() else ""
            if not (self._has_template or self._chat):
                self._tally.tell("the tokenizer has no chat template, so Alpaca rows get Stanford Alpaca's prompt")
                prompt = "\n\n".join(filter(None, (cells.text("system"), alpaca_prompt(instruction, context))))
                return tuple(Completion(prompt, cells.filled(field), is_alpaca=True) for field in answers)
            prompt = f"{instruction}\n\n{context}" if context else instruction
        elif "prompt" not in layout:
            raise UnknownColumns(
                f"chosen and rejected are text, so they need a prompt beside them. The columns are: {_listed(row)}. "
                f"Name the prompt's under {self._key}, as in `columns: {{prompt: {self._guess(row)[0]}}}`."
            )
        else:
            prompt = cells.filled("prompt")
            if not self._chat:
                for field in ("system", "tools"):
                    if cells.get(field):
                        self._tally.note(f"the column '{layout[field]}' is used only with `chat: true`", place)
                return tuple(Completion(prompt, cells.filled(field)) for field in answers)
        question = {"role": "user", "content": prompt}
        return tuple(
            self._conversation(cells, [question, {"role": "assistant", "content": cells.filled(field)}], place)
            for field in answers
        )

    def _conversation(self, cells: "_Cells", messages: list[Message], place: str) -> Conversation:
        own = cells.text("system")
        messages = with_system(messages, own if own.strip() else self._system)
        if own.strip() and messages[0]["content"] != own:
            self._tally.note("the system column is left out where the messages have a system message", place)
        return Conversation(messages, read_tools(cells.get("tools"), cells.name("tools")))

    def _layout(self, row: dict[str, Any]) -> dict[str, str]:
        """Which column holds each field."""
        names = tuple(row)
        filled = tuple(name for name, value in row.items() if (value if isinstance(value, str) else value is not None))
        if layout := self._layouts.get((names, filled)):
            return layout
        # A table that mixes kinds of row has every column in every row, so the filled ones decide.
        layout = self._match(filled)
        if layout is None or "text" in layout:
            whole = self._match(names)
            is_only_text = layout and not (whole and set(whole.values()) & set(filled))
            layout = layout if is_only_text and not _NOT_BESIDE_TEXT & set(map(_plain, filled)) else whole
        if layout is None:
            for earlier in self._layouts.values():
                lacks = [column for column in earlier.values() if column not in names]
                raise BadRow(
                    f"the row lacks {_listed(map(repr, lacks))}, which earlier rows have. It has: {_listed(names)}."
                )
            raise UnknownColumns(self._advice(names))
        self._unseen -= set(map(_plain, names))
        if len(self._layouts) < 64:  # keys that differ in every row must not fill the memory, or the screen
            self._layouts[names, filled] = layout
            self._tell_unused([name for name in names if name not in layout.values()], layout, filled)
        return layout

    def _uses_mapping(self, shape: _Shape) -> bool:
        fields = {*shape.needs, *shape.takes}
        return self._columns.keys() <= fields | {name for field in fields for name in _SYNONYMS.get(field, ())}

    def _match(self, names: tuple[str, ...]) -> dict[str, str] | None:
        def find(wanted: str) -> str | None:
            found = [wanted] if wanted in names else [name for name in names if _plain(name) == _plain(wanted)]
            if len(found) > 1:
                raise UnknownColumns(f"the columns {_listed(map(repr, found))} all mean '{wanted}'. Keep one.")
            return found[0] if found else None

        mapped = {field: find(column) for field, column in self._columns.items()}
        for shape in self._shapes:
            layout = {}
            for field in (*shape.needs, *shape.takes):
                spellings = (field, *_SYNONYMS.get(field, ()))
                columns = [mapped[name] for name in spellings if name in mapped]
                columns = columns or [found for found in map(find, spellings) if found not in mapped.values()]
                if column := next((column for column in columns if column is not None), None):
                    layout[field] = column
            if not layout.keys() >= set(shape.needs):
                continue
            # Half a prompt/response row must not pass as plain text.
            if "text" not in layout or mapped or not _NOT_BESIDE_TEXT & set(map(_plain, names)):
                return layout
        return None

    def _tell_unused(self, unused: list[str], layout: dict[str, str], filled: tuple[str, ...]) -> None:
        unused = [name for name in unused if name in filled]
        if "text" in layout and self._chat:
            self._tally.tell("chat and system have no effect on rows that have only a text")
        if not self._pairs and {"chosen", "rejected"} <= set(map(_plain, unused)):
            self._tally.tell(
                "the rows have chosen and rejected, but the objective is sft, which does not use them. To train on "
                "the pairs, set objective.name: dpo"
            )
        elif unused and "text" in layout and not self._columns:
            self._tally.tell(
                f"all of the column '{layout['text']}' is trained on, and these are not used: {_listed(unused)}. To "
                f"learn an answer instead, add {self._columns_line(filled)}"
            )
        elif unused:
            self._tally.tell(f"these columns are not used: {_listed(unused)}")

    def _advice(self, names: tuple[str, ...]) -> str:
        have = f"The columns are: {_listed(names)}."
        plain = set(map(_plain, names))
        for field, column in self._columns.items():
            if _plain(column) in self._unseen - plain:
                suggestion = did_you_mean(column, map(str, names))
                return f"there is no column '{column}', which {self._key}.columns.{field} names. {have}{suggestion}"
        if not self._pairs and plain >= {"chosen", "rejected"}:
            field = "response" if plain & {"prompt", "instruction"} else "messages"
            return (
                f"these are preference pairs, but the objective is sft. {have} Set `objective: {{name: dpo}}`, or "
                f"learn only the chosen answers with `columns: {{{field}: chosen}}` under {self._key}."
            )
        return (
            f"the columns fit no kind of row. {have} {self._kinds()} To use other names, add a line like this under "
            f"{self._key}: {self._columns_line(names)}"
        )

    def _kinds(self) -> str:
        shapes = _PAIR_SHAPES if self._pairs else _SFT_SHAPES
        kinds = "; or ".join(" + ".join(shape.needs) for shape in shapes)
        return f"{'With objective dpo, a' if self._pairs else 'A'} row needs {kinds}."

    def _guess(self, names: Iterable[str]) -> list[str]:
        """The likeliest prompt, then the likeliest answers."""
        left = [str(name) for name in names if _plain(name) not in ("id", "idx", "index", "")]
        likely = [_LIKELY["prompt"], *([("chosen",), ("rejected",)] if self._pairs else [_LIKELY["response"]])]
        picks = []
        for words in likely:
            picks.append(next((name for word in words for name in left if _plain(name) == word), None))
            left = [name for name in left if name != picks[-1]]
        return [_in_yaml(pick or (left.pop(0) if left else "YOUR_COLUMN")) for pick in picks]

    def _columns_line(self, names: tuple[str, ...]) -> str:
        fields = ("prompt", "chosen", "rejected") if self._pairs else ("prompt", "response")
        if len(names) == 1 and not self._pairs and _plain(names[0]) not in _NOT_BESIDE_TEXT:
            return f"`columns: {{text: {_in_yaml(str(names[0]))}}}`"
        pairs = ", ".join(f"{field}: {name}" for field, name in zip(fields, self._guess(names), strict=True))
        return f"`columns: {{{pairs}}}`"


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

    def filled(self, field: str) -> str:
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
        return read_messages(
            [value] if isinstance(value, dict) and self.is_messages(field) else value, self.name(field)
        )

    def turns(self, field: str, role: str) -> list[Message]:
        return self.messages(field) if self.is_messages(field) else [{"role": role, "content": self.filled(field)}]


def _continuations(cells: _Cells, answers: tuple[str, ...]) -> list[list[Message]]:
    """A whole conversation for each answer, in which nothing of the prompt is learned."""
    sides = [cells.turns(field, "assistant") for field in answers]
    prompt: list[Message] = []
    if all(side[0]["role"] in ("assistant", "tool") for side in sides):
        if "messages" in cells.layout:
            prompt = cells.messages("messages")
        elif "prompt" in cells.layout:
            prompt = cells.turns("prompt", "user")
        elif "instruction" in cells.layout:
            parts = (cells.filled("instruction"), cells.text("input"))
            prompt = [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]
    if not prompt:  # The answers repeat the prompt: it is all that they start with.
        shared = 0
        while shared < min(map(len, sides)) - 1 and all(side[shared] == sides[0][shared] for side in sides):
            shared += 1
        prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
    if not prompt or any(side[0]["role"] != "assistant" for side in sides):
        names = " and ".join(map(cells.name, answers))
        raise BadRow(f"{names} must follow one prompt, and go on from it with an assistant message.")
    prompt = [{**message, "weight": 0} if message["role"] == "assistant" else message for message in prompt]
    return [prompt + side for side in sides]
