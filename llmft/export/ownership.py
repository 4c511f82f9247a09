"""Which of a folder's files an earlier export wrote. An export replaces those, and never anyone else's."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from llmft import storage
from llmft.export import usage
from llmft.records import Record

CARD = "README.md"
_MODEL_FILE = re.compile(
    r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_|generation_|tokenizer_|base_config/)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json|tokenizer\.model|merges\.txt"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_SUBFOLDERS = ("base_config", "additional_chat_templates")


def is_model_file(name: str) -> bool:
    """Whether a file would be loaded together with, or instead of, a new export's."""
    return bool(_MODEL_FILE.fullmatch(name))


def model_files(folder: str) -> list[str]:
    return list(filter(is_model_file, _shallow_listing(folder)))


def read_record(folder: str) -> dict[str, Any]:
    """The folder's `llmft.json`. Empty for a folder that holds no export."""
    with suppress(storage.MissingFile):
        return usage.parse_usage(storage.read_bytes(storage.join(folder, usage.NAME)))
    return {}


def record_of(folder: str) -> Record:
    """An export's record is its `llmft.json`, which goes wherever the export does."""
    return Record(folder, usage.NAME)


def exported_files(folder: str) -> list[str]:
    """Those that the export lists, and that are still there."""
    names = record_of(folder).names() if read_record(folder) else []
    return [name for name in names if storage.exists(storage.join(folder, name))]


def listed(names: Collection[str]) -> str:
    """For a message."""
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _shallow_listing(folder: str) -> list[str]:
    """The folder may be a home directory, so only the subfolders that an export makes are entered."""
    names = []
    for entry in storage.list_folder(folder):
        if not entry.is_folder:
            names.append(entry.name)
        elif entry.name in _SUBFOLDERS:
            names += [f"{entry.name}/{file.name}" for file in storage.list_folder(storage.join(folder, entry.name))]
    return names
