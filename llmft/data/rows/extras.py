"""Reads the columns that any kind of row may add: earlier turns, a label for the answer, template arguments, media."""

import re
from dataclasses import dataclass, field
from typing import Any

from llmft.config.data import check_template_kwargs
from llmft.data.chat.messages import MEDIA_KEYS, has_known_role
from llmft.data.chat.parts import TEXT_AND_IMAGES
from llmft.data.readers.cells import as_truth, from_json, is_filled, nested
from llmft.data.readers.rows import BadRow, kind_of
from llmft.data.rows.column_advice import plain
from llmft.objectives.base import RowKind

_ZERO_AND_ONE = {"0": False, "0.0": False, "1": True, "1.0": True}
IMAGE_COLUMNS = frozenset(key for key in MEDIA_KEYS if key.startswith("image"))
_MEDIA_MARK = re.compile(r"<\|?(?:image|img|video|audio|vision|start_of_image)[\w ]*\|?>|\[IMG\]", re.IGNORECASE)


@dataclass
class Extras:
    columns: dict[str, str] = field(default_factory=dict)
    """The column that each of `history`, `label`, `chat_template_kwargs` and the images was read from."""
    history: list[Any] = field(default_factory=list)
    """The earlier turns, as messages that are not yet normalised."""
    label: bool | None = None
    class_cell: Any = None
    """The label as the file has it."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    media: dict[str, Any] = field(default_factory=dict)
    """The filled columns of images, video and audio that are not used."""
    images: dict[str, Any] = field(default_factory=dict)
    """The columns whose images the model gets, filled or not."""

    @classmethod
    def of(cls, row: dict[str, Any], mapped: set[str], label_column: str | None, kind: RowKind) -> "Extras":
        """Collects a row's extras. A column that `columns` maps to a field is that field, whatever its name.

        A column that is merely called `label` may hold a class, so it is a verdict only if the objective needs one.
        """
        extras = cls()
        if label_column:
            labels = [label_column]
        elif kind == RowKind.CLASS:
            labels = ["label"]
        elif kind == RowKind.LABELLED:
            labels = ["kto_tag", "label"]
        else:
            labels = ["kto_tag"]
        for column, value in row.items():
            name = plain(column)
            if name in labels and (name == label_column or name not in mapped):
                extras.class_cell = value
                extras.label = None if kind == RowKind.CLASS else _verdict(value, column)
                extras.columns["label"] = column
            elif name in mapped:
                continue
            elif name == "history" and (history := _history(nested(value))) is not None:
                extras.history = history
                extras.columns["history"] = column
            elif name == "chat_template_kwargs":
                extras.template_kwargs = _template_kwargs(value, column)
                extras.columns[name] = column
            elif name in MEDIA_KEYS and is_filled(value):
                extras.media[column] = value
        return extras

    def take_images(self, row: dict[str, Any], named: set[str]) -> None:
        """Takes the images of the columns that the recipe has `named` or, if it names none, of `IMAGE_COLUMNS`."""
        for column, value in row.items():
            if plain(column) in (named or IMAGE_COLUMNS):
                self.images[column] = value
                self.columns[f"images in {column}"] = column
                self.media.pop(column, None)

    def needed_media(self, cells: list[Any], is_mapped: bool) -> str | None:
        """Returns the column of media that these cells cannot do without, if there is one.

        Media that the recipe's `columns` leaves out may be a mere detail, as the pictures in a catalogue are.
        """
        for column, value in self.media.items():
            first = value[0] if isinstance(value, list) else value
            is_embedded = not isinstance(first, str | int | float | None) and not is_mapped
            if is_embedded or _MEDIA_MARK.search(str(cells)):
                return column
        return None


def _verdict(value: Any, column: str) -> bool | None:
    verdict = as_truth(value)
    if verdict is None and isinstance(value, str | int | float):
        verdict = _ZERO_AND_ONE.get(str(value.real if isinstance(value, int) else value).strip())
    if verdict is None and is_filled(value):
        raise BadRow(f"'{column}' should be true or false, or 1 or 0, which says whether the row's answer is good.")
    return verdict


def _history(value: Any) -> list[Any] | None:
    """Reads earlier turns, which are messages or pairs of a question and its answer.

    Returns None for anything else, such as a patient's history.
    """
    if not isinstance(value, list):
        return None
    if all(map(has_known_role, value)):
        return value
    turns = [list(turn.values()) if _is_named_pair(turn) else turn for turn in value]
    if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        return None
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]


def _is_named_pair(turn: Any) -> bool:
    asking = ("user", "human", "prompt", "instruction", "query")
    answering = ("assistant", "bot", "response", "output")
    names = list(turn) if isinstance(turn, dict) else []
    return len(names) == 2 and names[0] in asking and names[1] in answering


def _template_kwargs(value: Any, column: str) -> dict[str, Any]:
    kwargs = from_json(value, f"'{column}'") if is_filled(value) else {}
    if not isinstance(kwargs, dict):
        raise BadRow(f"'{column}' is {kind_of(kwargs)}, not an object like {{\"enable_thinking\": false}}.")
    kwargs = {str(name): value for name, value in kwargs.items() if value is not None}
    try:
        check_template_kwargs(kwargs)
    except ValueError as error:
        raise BadRow(f"in '{column}', {error}.") from None
    return kwargs


def why_unused(column: str) -> str:
    """Says why a column of media cannot be used, as the end of a sentence."""
    return "the model has no processor for images" if plain(column) in IMAGE_COLUMNS else TEXT_AND_IMAGES
