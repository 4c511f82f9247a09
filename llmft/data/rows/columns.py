"""Matches a row's columns to the fields of one kind of example, and says what to write when they match none."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llmft.config.data import DatasetKeys
from llmft.config.objective import first_name_for
from llmft.data.chat.messages import MEDIA_KEYS
from llmft.data.readers.cells import as_truth, is_filled, nested
from llmft.data.readers.rows import BadRow
from llmft.data.rows.column_advice import columns_line, is_context, is_metadata, listed, plain, suggest_columns
from llmft.data.rows.extras import IMAGE_COLUMNS, why_unused
from llmft.data.rows.providers import SWIFT_REJECTED
from llmft.data.tally import Tally
from llmft.errors import DataError, RecipeError, did_you_mean
from llmft.objectives.base import RowKind


class UnknownColumns(BadRow):
    """The columns match no kind of row. In a file's first row, that is a fault of the recipe rather than of the row."""


@dataclass(frozen=True)
class _Shape:
    """One way to write a row: the fields that it needs, and the optional ones that it takes."""

    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()


_CONVERSATION = _Shape(("messages",), ("system", "tools"))
_TEXT = _Shape(("text",))
_ANSWERED_SHAPES = (
    _CONVERSATION,
    _Shape(("prompt", "response"), ("system", "tools")),
    _Shape(("instruction", "output"), ("input", "system")),
)
_PAIR_SHAPES = (
    _Shape(("prompt", "chosen", "rejected"), ("system", "tools")),
    _Shape(("instruction", "chosen", "rejected"), ("input", "system")),
    _Shape(("messages", "chosen", "rejected"), ("system", "tools")),
    _Shape(("chosen", "rejected"), ("system", "tools")),
)
_PROMPT_SHAPES = (
    _Shape(("prompt",), ("system", "tools", "response")),
    _Shape(("instruction",), ("input", "system", "output")),
)
_SHAPES = {
    RowKind.SINGLE: (*_ANSWERED_SHAPES, _TEXT),
    RowKind.PAIR: _PAIR_SHAPES,
    RowKind.LABELLED: _ANSWERED_SHAPES,
    RowKind.PROMPT: (_Shape(("messages",), ("system", "tools", "response")), *_PROMPT_SHAPES),
    RowKind.CLASS: (_CONVERSATION, *_PROMPT_SHAPES, _TEXT),
    RowKind.RANKED: _PAIR_SHAPES,
}
"""The shapes that each kind of row may have. The first that a row's columns fit is taken."""
_FOR_PAIRS = first_name_for(RowKind.PAIR)
_SYNONYMS = {
    "messages": ("conversations", "conversation"),
    "response": ("completion",),
    "output": ("response",),
    "input": ("context",),
    "tools": ("functions",),
    "system": ("system_prompt",),
}
CONVERSATION_COLUMNS = ("messages", *_SYNONYMS["messages"])
_NOT_BESIDE_TEXT = {"prompt", "response", "completion", "instruction", "output", "chosen", "rejected"}
"""A row that has one of these columns is not plain text, even if it has a `text` column too."""
_MOST_LAYOUTS = 64
"""Keys that differ in every row must not fill the memory with layouts, or the screen with notices."""


class Columns:
    """Finds each row's layout, which maps fields such as `prompt` to the columns that hold them."""

    def __init__(self, dataset: DatasetKeys, key: str, kind: RowKind, objective_name: str, tally: Tally) -> None:
        pairs = kind.sequences == 2
        self._key = key
        self._kind = kind
        self._objective_name = objective_name
        self._pairs = pairs
        self._tally = tally
        self._columns: dict[str, str] = {str(field): column for field, column in dataset.columns.items()}
        if isinstance(dataset.preprocessing_fn, dict):
            if self._columns:
                raise RecipeError(f"{key}: columns, and preprocessing_fn as a map, are the same thing; keep one.")
            self._columns = dict(dataset.preprocessing_fn)
        label = self._columns.pop("label", None)
        self.label = label and plain(label)
        """The column that the recipe names as the verdict on each answer, or as each row's class."""
        for_images = {field: self._columns.pop(field) for field in ("image", "images") if field in self._columns}
        self.images = set(map(plain, for_images.values()))
        """The columns that the recipe names as the rows' images."""
        self._ignores_images = dataset.ignore_images
        self.is_chat = bool(dataset.chat or dataset.system or self._columns.keys() & {"system", "tools"})
        """Whether the recipe itself asks for the chat template."""
        self._shapes = [shape for shape in _SHAPES[self._kind] if self._uses_mapping(shape)]
        if not self._shapes:
            raise RecipeError(
                f"{key}.columns: {listed(self._columns)} do not belong to one kind of row. {self._kinds()}"
                + (f" Pairs need objective.name: {_FOR_PAIRS}." if "chosen" in self._columns and not pairs else "")
            )
        self._layouts: dict[tuple[tuple[str, ...], tuple[str, ...]], dict[str, str]] = {}
        self.mapped = set(map(plain, self._columns.values()))
        """The columns that the recipe names."""
        self._named = self._columns | ({"label": label} if label else {}) | for_images
        self._dotted = [name for name in self._named.values() if "." in name]
        self._unseen = set(map(plain, self._named.values()))
        self._recipe_chose_columns = bool(self._columns or dataset.preprocessing_fn)

    @property
    def names_the_answer(self) -> bool:
        return bool(self._columns.keys() & {"response", "completion", "output"})

    def with_nested_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        """Adds a column for each name in the recipe that leads into an object, as `reward_model.ground_truth` does."""
        for name in self._dotted:
            value: Any = {plain(column): cell for column, cell in row.items()}
            first, *inner = name.split(".")
            if plain(name) in value:
                continue
            for key in (plain(first), *inner):
                value = nested(value)
                if not (isinstance(value, dict) and key in value):
                    break
                value = value[key]
            else:
                row = row | {name: value}
        return row

    def check_all_were_found(self) -> None:
        """Call this after the last row. A column that the recipe names may be missing from some rows, but not all."""
        if self._unseen and self._layouts:
            names, _ = next(iter(self._layouts))
            raise RecipeError(f"{self._key}: {self._advice(names)}")

    def fits(self, names: Iterable[str]) -> bool:
        """Whether these names could be a table's header."""
        names = tuple(names)
        outer = set(map(plain, names)) if self._dotted else set()
        names += tuple(name for name in self._dotted if plain(name.partition(".")[0]) in outer and name not in names)
        try:
            return self._match(names) is not None or (self._pairs and SWIFT_REJECTED in names)
        except BadRow:
            return True

    def layout(self, row: dict[str, Any], extras: Iterable[str]) -> dict[str, str]:
        """Returns the column that holds each field. `extras` are the columns that `Extras` has read."""
        names = tuple(row)
        filled = tuple(name for name, value in row.items() if (value if isinstance(value, str) else value is not None))
        if layout := self._layouts.get((names, filled)):
            return layout
        # A table that mixes kinds of row has every column in every row, so the filled ones decide.
        layout = self._match(filled)
        if layout is None or "text" in layout:
            # But a half-filled row of another kind must not pass as plain text.
            by_all_names = self._match(names)
            uses_filled_column = by_all_names and set(by_all_names.values()) & set(filled)
            if layout is None or uses_filled_column or _NOT_BESIDE_TEXT & set(map(plain, filled)):
                layout = by_all_names
        if layout is None:
            if not self._layouts:
                raise UnknownColumns(self._advice(names))
            first_layout = next(iter(self._layouts.values()))
            lacks = [column for column in first_layout.values() if column not in names]
            raise BadRow(f"the row lacks {listed(map(repr, lacks))}, which earlier rows have. It has: {listed(names)}.")
        self._unseen -= set(map(plain, names))
        if len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[names, filled] = layout
            used = self._used_columns(layout, extras)
            self._tell_unused([name for name in names if name not in used], layout, filled)
        return layout

    def refuse_doubtful(self, row: dict[str, Any], layout: dict[str, str], extras: Iterable[str], place: str) -> None:
        """Raises `DataError` for a column that would be left out, though the user may well mean it to count.

        A recipe that has `columns` or a `preprocessing_fn` has said which columns it means.
        """
        if self._recipe_chose_columns or len(row) == len(layout):
            return
        used = self._used_columns(layout, extras)
        as_it_is = columns_line(layout)
        for name, value in row.items():
            if name not in used and is_filled(value) and (doubt := self._doubt(name, row, layout)):
                raise DataError(f"{place}: {doubt} To leave '{name}' out, add {as_it_is} under {self._key}.")

    def _doubt(self, name: str, row: dict[str, Any], layout: dict[str, str]) -> str | None:
        """Says why this unused column may matter and how to use it, or returns None if it is safe to leave out."""
        value = row[name]
        if plain(name) in MEDIA_KEYS:
            is_ignored = self._ignores_images and plain(name) in IMAGE_COLUMNS
            return None if is_ignored else f"the row comes with the media in '{name}', and {why_unused(name)}."
        if self._is_document(layout):
            if is_metadata(name) or isinstance(value, list | dict):
                return None
            line = columns_line(suggest_columns(row, pairs=False) or {"prompt": layout["text"], "response": name})
            return f"only '{layout['text']}' would be learned, without '{name}'. To learn an answer, add {line}."
        if plain(name) == "label" and self._kind == RowKind.SINGLE and as_truth(value) is False:
            return (
                f"'{name}' is false, which may mark an answer to avoid. To learn only the true rows, add "
                f"{columns_line({'label': name})}. To learn from both kinds, set objective.name: "
                f"{first_name_for(RowKind.LABELLED)}."
            )
        used_text = str([row[column] for column in layout.values()])
        if not is_context(name) or (isinstance(value, str) and repr(value.strip())[1:-1] in used_text):
            return None
        doubt = f"the model would not see '{name}', which the answer may depend on."
        if "prompt" not in layout or not isinstance(value, str):
            return f"{doubt} Put it into the prompt with a preprocessing_fn."
        renamed = {"prompt": "instruction", "response": "output"}
        with_it = {renamed.get(field, field): column for field, column in layout.items()} | {"input": name}
        return f"{doubt} To put it after the prompt, add {columns_line(with_it)}."

    def _is_document(self, layout: dict[str, str]) -> bool:
        return "text" in layout and self._kind != RowKind.CLASS

    def _used_columns(self, layout: dict[str, str], extras: Iterable[str]) -> set[str]:
        """Returns the columns that a row's example is made from. A document uses no extras, such as a history."""
        return set(layout.values()) if self._is_document(layout) else {*layout.values(), *extras}

    def _uses_mapping(self, shape: _Shape) -> bool:
        """Whether the shape has a place for every field that the recipe's `columns` names."""
        fields = {*shape.needs, *shape.takes}
        return self._columns.keys() <= fields | {name for field in fields for name in _SYNONYMS.get(field, ())}

    def _match(self, names: tuple[str, ...]) -> dict[str, str] | None:
        """Returns the layout of the first shape whose required fields are all among these columns."""
        by_plain_name = defaultdict(list)
        for name in names:
            by_plain_name[plain(name)].append(name)

        def find(wanted: str) -> str | None:
            found = by_plain_name[plain(wanted)]
            if wanted in found:
                return wanted
            if len(found) > 1:
                raise UnknownColumns(f"the columns {listed(map(repr, found))} all mean '{wanted}'. Keep one.")
            return found[0] if found else None

        mapped = {field: find(column) for field, column in self._columns.items()}
        for shape in self._shapes:
            layout = {}
            for field in (*shape.needs, *shape.takes):
                spellings = (field, *_SYNONYMS.get(field, ()))
                columns = [mapped[name] for name in spellings if name in mapped]
                if not columns:
                    columns = [found for found in map(find, spellings) if found not in mapped.values()]
                if column := next((column for column in columns if column is not None), None):
                    layout[field] = column
            if not layout.keys() >= set(shape.needs):
                continue
            # Half a prompt/response row must not pass as plain text.
            if "text" not in layout or mapped or not _NOT_BESIDE_TEXT & set(map(plain, names)):
                return layout
        return None

    def _tell_unused(self, unused: list[str], layout: dict[str, str], filled: tuple[str, ...]) -> None:
        if self._kind == RowKind.PROMPT:  # The other columns go to the reward functions.
            return
        unused = [name for name in unused if name in filled]
        if self._is_document(layout) and self.is_chat:
            self._tally.tell("chat and system have no effect on rows that have only a text")
        if not self._pairs and {"chosen", "rejected"} <= set(map(plain, unused)):
            self._tally.tell(
                f"the rows have chosen and rejected, but the objective is {self._objective_name}, which does not use "
                f"them. To train on the pairs, set objective.name: {_FOR_PAIRS}"
            )
        elif unused:
            self._tally.tell(f"these columns are not used: {listed(unused)}")

    def _advice(self, names: tuple[str, ...]) -> str:
        """Explains why these columns cannot be read, and what to write in the recipe."""
        have = f"The columns are: {listed(names)}."
        present = set(map(plain, names))
        for field, column in self._named.items():
            if plain(column) in self._unseen - present:
                suggestion = did_you_mean(column, map(str, names))
                return f"there is no column '{column}', which {self._key}.columns.{field} names. {have}{suggestion}"
        if not self._pairs and present >= {"chosen", "rejected"}:
            return (
                f"these are preference pairs, but the objective is {self._objective_name}. {have} Set "
                f"`objective: {{name: {_FOR_PAIRS}}}`, or learn only the chosen answers with "
                f"{columns_line(_chosen_only(names))} under {self._key}."
            )
        return f"the columns fit no kind of row. {have} {self._kinds()} {self._how_to_map(names)}"

    def _how_to_map(self, names: tuple[str, ...]) -> str:
        if self._kind == RowKind.CLASS:
            return f"Name the columns under {self._key}, as in {columns_line({'text': 'review', 'label': 'rating'})}."
        suggestion = suggest_columns(names, self._pairs)
        if len(names) == 1 and not self._pairs and plain(names[0]) not in _NOT_BESIDE_TEXT:
            suggestion = {"prompt" if self._kind == RowKind.PROMPT else "text": str(names[0])}
        if not suggestion:
            return f"Say which column is which in {self._key}.columns, or build the row in a preprocessing_fn."
        others = [name for name in names if name not in suggestion.values()]
        line = f"To use other names, add this line under {self._key}: {columns_line(suggestion)}"
        return f"{line}. It does not use: {listed(others)}." if others else line

    def _kinds(self) -> str:
        shapes = _SHAPES[self._kind]
        kinds = "; or ".join(" + ".join(shape.needs) for shape in shapes)
        subject = "A row" if self._kind == RowKind.SINGLE else f"With objective {self._objective_name}, a row"
        return f"{subject} needs {kinds}."

    def missing_prompt_fault(self, names: Iterable[str]) -> UnknownColumns:
        suggestion = suggest_columns(names, pairs=True) or {}
        renamed = {field: column for field, column in suggestion.items() if self._columns.get(field, field) != column}
        example = f", as in {columns_line(self._columns | renamed)}" if renamed else ""
        return UnknownColumns(
            "chosen and rejected are text, and do not start with the same turns, so they need a prompt beside them. "
            f"The columns are: {listed(names)}. Name the prompt's in {self._key}.columns{example}."
        )


def _chosen_only(names: tuple[str, ...]) -> dict[str, str]:
    """Returns the `columns` that read a pair as its prompt and its chosen answer."""
    if set(map(plain, names)) & {"prompt", "instruction"}:
        return {"response": "chosen"}
    if not (pair := suggest_columns(names, pairs=True)):
        return {"messages": "chosen"}
    prompt_fields = {field: column for field, column in pair.items() if field not in ("chosen", "rejected")}
    return prompt_fields | {"response": "chosen"}
