"""Exports the tokenizer of training, in files that load wherever the original's do.

What transformers 5 saves does not load in transformers 4, and converters such as llama.cpp's no longer recognise it. So
an export holds the original files, with only what training changed written into them.
"""

import json
import os
from contextlib import suppress
from typing import Any

from llmft.checkpoint.reader import Checkpoint
from llmft.config import yaml_parsing
from llmft.data.encode.tokenizer import HfTokenizer, tokenizer_files, tokenizer_from_files
from llmft.data.encode.whole_texts import padding_id
from llmft.errors import ModelError
from llmft.export.base_files import TOKENIZER_FILES, read_those_present
from llmft.io.repository import Repository
from llmft.model.loading.base import Base

Files = dict[str, bytes]

_CONFIG = "tokenizer_config.json"
_BACKEND = "tokenizer.json"
_NOT_ABOUT_TOKENS = {_CONFIG: ("is_local", "local_files_only", "backend"), _BACKEND: ("padding", "truncation")}
_SOURCE_KEYS = ("tokenizer.name", "model.pretrained_lora_id_or_path")


def portable_tokenizer(checkpoint: Checkpoint, base: Base, is_adapter: bool, trained: Files) -> Files:
    """Returns the original files if they equal `trained`, else those files patched, else `trained` itself."""
    # AutoTokenizer also consults the model's config, which an adapter's folder lacks.
    model_config = {} if is_adapter else {"config.json": base.repository.require("config.json").read_bytes()}

    def as_saved(files: Files) -> Files:
        """Loads and saves the files with the installed transformers, which makes them comparable with `trained`."""
        return tokenizer_files(tokenizer_from_files(files | model_config, base.trust_remote_code))

    tokenizer = tokenizer_from_files(trained, base.trust_remote_code)
    for repository in _sources(checkpoint, base):
        with suppress(ModelError):  # The original files only make the export more portable, so it can do without them.
            original = read_those_present(repository, dict.fromkeys([*TOKENIZER_FILES, *trained]), "tokenizer")
            untouched = as_saved(original)
            if _are_same(untouched, trained) and (model_config or "tokenizer_class" in _parsed(original, _CONFIG)):
                return original
            if _parsed(untouched, _BACKEND).get("model") == _parsed(trained, _BACKEND).get("model"):
                changed = _for_both_versions(_with_changes(original, untouched, trained), tokenizer)
                if _are_same(as_saved(changed), as_saved(_for_both_versions(trained, tokenizer)), trained):
                    return changed
    return _for_both_versions(trained, tokenizer)


def for_padded_batches(files: Files, tokenizer: HfTokenizer) -> Files:
    """Lets a classifier's tokenizer pad. Padding on the left would move the positions of a row's tokens."""
    padding = {"pad_token": tokenizer.convert_ids_to_tokens(padding_id(tokenizer)), "padding_side": "right"}
    return files | {_CONFIG: _as_json(json.loads(files.get(_CONFIG, b"{}")) | padding)}


def _sources(checkpoint: Checkpoint, base: Base) -> list[Repository]:
    """Lists where training may have found its tokenizer. Guessing is safe, because the files are compared."""
    repositories = []
    for key in _SOURCE_KEYS:
        name = checkpoint.identity.input_folders.get(key) or yaml_parsing.select(checkpoint.recipe, key)
        # Reading a tokenizer from a folder that has since changed must not run its code.
        if name and not base.trust_remote_code:
            repositories.append(Repository(os.path.expanduser(name), key, token=base.repository.token))
    return [base.repository, *repositories]


def _are_same(files: Files, *alternatives: Files) -> bool:
    """Returns whether saved tokenizer files describe the same tokenizer as any of the alternatives."""

    def content(saved: Files) -> dict[str, Any]:
        return {name: _parsed(saved, name) if name in _NOT_ABOUT_TOKENS else data for name, data in saved.items()}

    return content(files) in map(content, alternatives)


def _parsed(files: Files, name: str) -> dict[str, Any]:
    keys = json.loads(files.get(name, b"{}"))
    return {key: value for key, value in keys.items() if key not in _NOT_ABOUT_TOKENS[name]}


def _with_changes(original: Files, untouched: Files, trained: Files) -> Files:
    """Applies to `original` each difference between `untouched` and `trained`, both of which transformers has saved."""
    files = trained | original
    for name in (_CONFIG, _BACKEND):
        before = _parsed(untouched, name)
        after = _parsed(trained, name)
        changes = {key: value for key, value in after.items() if key not in before or before[key] != value}
        if name == _CONFIG:  # These keys may have come from files that are dropped below.
            changes |= {key: value for key, value in after.items() if key.endswith(("_token", "_tokens", "_class"))}
        if changes and name in original:
            files[name] = _as_json(json.loads(original[name]) | changes)
    files.pop("special_tokens_map.json", None)

    def templates(saved: Files) -> Files:
        return {name: data for name, data in saved.items() if "chat_template" in name}

    if templates(untouched) != templates(trained):
        files = {name: data for name, data in files.items() if "chat_template" not in name} | templates(trained)
        files[_CONFIG] = _as_json({k: v for k, v in json.loads(files[_CONFIG]).items() if k != "chat_template"})
    elif "chat_template" in _parsed(original, _CONFIG):
        files = {name: data for name, data in files.items() if "chat_template" not in name or name in original}
    return files


def _for_both_versions(files: Files, tokenizer: HfTokenizer) -> Files:
    """Adjusts the files so that both transformers 4 and transformers 5 read them correctly."""
    config = _parsed(files, _CONFIG)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", tokenizer.model_input_names)  # Version 4 would add token_type_ids.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if "model_specific_special_tokens" in config:
        config["extra_special_tokens"] = config.pop("model_specific_special_tokens")
    # Version 4 rebuilds some tokenizers' templates from add_bos_token and add_eos_token, and llama.cpp reads them.
    ids = tokenizer("a")["input_ids"]
    for key, is_added in (("bos", ids[0] == tokenizer.bos_token_id), ("eos", ids[-1] == tokenizer.eos_token_id)):
        if is_added or f"add_{key}_token" in config or "Llama" in config.get("tokenizer_class", ""):
            config[f"add_{key}_token"] = is_added
    # A SentencePiece model does not know the added tokens, so its readers look for them in these two places.
    added = tokenizer.added_tokens_decoder
    config["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added.items()}
    files = files | {_CONFIG: _as_json(config)}
    if beyond_vocabulary := {token.content: index for index, token in added.items() if index >= tokenizer.vocab_size}:
        files["added_tokens.json"] = _as_json(beyond_vocabulary)
    return files


def _as_json(keys: dict[str, Any]) -> bytes:
    return (json.dumps(keys, indent=2, ensure_ascii=False) + "\n").encode()
