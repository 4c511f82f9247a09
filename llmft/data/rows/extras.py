"""The columns that qualify a row of any kind: earlier turns, a verdict on the answer, template arguments, images."""

import re
from dataclasses import dataclass, field
from typing import Any

from llmft.config.data import check_template_kwargs
from llmft.data.chat.messages import MEDIA_KEYS, has_known_role
from llmft.data.readers.cells import as_truth, from_json, is_filled, nested
from llmft.data.readers.rows import BadRow, kind_of
from llmft.data.rows.column_advice import plain

_ZERO_AND_ONE = {"0": False, "0.0": False, "1": True, "1.0": True}
_MEDIA_MARK = re.compile(r"<\|?(?:image|img|video|audio|vision|start_of_image)[\w ]*\|?>|\[IMG\]", re.IGNORECASE)


@dataclass
class Extras:
    columns: dict[str, str] = field(default_factory=dict)
    """The column that each of `history`, `label` and `chat_template_kwargs` was read from."""
    history: list[Any] = field(default_factory=list)
    """Messages, as they were written."""
    label: bool | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    media: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, row: dict[str, Any], mapped: set[str], label_column: str | None, needs_label: bool) -> "Extras":
        """A column that `columns` maps to a field is that field, whatever its name.

        A column that is merely called `label` may hold a class, so it is a verdict only if the objective needs one.
        """
        extras = cls()
        labels = [label_column] if label_column else ["kto_tag", *["label"] * needs_label]
        for column, value in row.items():
            name = plain(column)
            if name in labels and (name == label_column or name not in mapped):
                extras.label, extras.columns["label"] = _verdict(value, column), column
            elif name in mapped:
                continue
            elif name == "history" and (history := _history(nested(value))) is not None:
                extras.history, extras.columns["history"] = history, column
            elif name == "chat_template_kwargs":
                extras.template_kwargs, extras.columns[name] = _template_kwargs(value, column), column
            elif name in MEDIA_KEYS and is_filled(value):
                extras.media[column] = value
        return extras

    def needed_media(self, cells: list[Any], is_mapped: bool) -> str | None:
        """The column of images that these cells cannot do without.

        A column that `columns` passes over may be a mere detail, as in a catalogue.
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
    """Pairs of a question and its answer, or messages. Anything else, such as a patient's history, is no turns."""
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
    asking, answering = ("user", "human", "prompt", "instruction", "query"), ("assistant", "bot", "response", "output")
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
