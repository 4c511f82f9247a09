"""Which of a folder's files an earlier export wrote. An export replaces those, and never anyone else's."""

import re
from contextlib import suppress

from llmft import storage
from llmft.export import usage
from llmft.export.base_files import PROCESSOR_FILES, TOKENIZER_FILES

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


def exported_files(folder: str) -> list[str]:
    """Those that are still there. Empty for a folder that holds no export."""
    record = {}
    with suppress(storage.MissingFile):
        record = usage.parse_usage(storage.read_bytes(storage.join(folder, usage.NAME)))
    if not record:
        return []
    if "files" not in record:
        return _written_by_the_first_release(folder)
    is_inside = [isinstance(name, str) and not {"", ".", ".."} & set(name.split("/")) for name in record["files"]]
    names = [name for name, inside in zip(record["files"], is_inside, strict=True) if inside]
    return [name for name in names if storage.exists(storage.join(folder, name))]


def _written_by_the_first_release(folder: str) -> list[str]:
    """It kept no list, but it replaced every model file in the folder."""
    names = _shallow_listing(folder)
    configs = [storage.read_bytes(storage.join(folder, name)) for name in names if name.endswith("config.json")]
    has_own_code = any(b'"auto_map"' in config for config in configs)
    return [
        name
        for name in names
        if is_model_file(name)
        or name in (CARD, "loss.png", usage.NAME, *PROCESSOR_FILES, *TOKENIZER_FILES)
        or (has_own_code and re.fullmatch(r"(base_config/)?(configuration|modeling|tokenization)_\w+\.py", name))
    ]


def _shallow_listing(folder: str) -> list[str]:
    """The folder may be a home directory, so only the subfolders that an export makes are entered."""
    names = []
    for entry in storage.list_folder(folder):
        if not entry.is_folder:
            names.append(entry.name)
        elif entry.name in _SUBFOLDERS:
            names += [f"{entry.name}/{file.name}" for file in storage.list_folder(storage.join(folder, entry.name))]
    return names
