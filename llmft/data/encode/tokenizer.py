"""Loads the recipe's tokenizer, and converts a tokenizer to and from the files that a checkpoint holds."""

import hashlib
import inspect
import json
import os
import re
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
from transformers import AddedToken, AutoTokenizer

from llmft.config.recipe import Recipe
from llmft.config.secrets import is_public
from llmft.errors import ModelError, RecipeError
from llmft.io import hub_errors
from llmft.io.repository import Repository
from llmft.io.user_code import HOW_TO_TRUST

HfTokenizer = Any
"""Any tokenizer of transformers."""
_LOCATION_KWARGS = ("revision", "subfolder", "gguf_file")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tiktoken.model")


@dataclass(frozen=True)
class LoadedTokenizer:
    tokenizer: HfTokenizer
    new_token_ids: list[int]
    """The ids that `tokenizer.add_tokens` added. A token that the vocabulary already had is not here."""
    saved_files: dict[str, bytes] | None = None
    """The checkpoint's tokenizer files, if the tokenizer was loaded from them and the recipe changed nothing in it."""


def load_tokenizer(recipe: Recipe, saved_files: dict[str, bytes] | None = None) -> LoadedTokenizer:
    """Loads the tokenizer that the recipe names, or the one in a checkpoint's `saved_files`, and applies the recipe."""
    if saved_files:
        kwargs = {key: value for key, value in recipe.tokenizer.kwargs.items() if key not in _LOCATION_KWARGS}
        tokenizer = tokenizer_from_files(saved_files, recipe.model.trust_remote_code, kwargs)
    else:
        tokenizer = _from_pretrained(recipe)
    _forget_unused_arguments(tokenizer, recipe.tokenizer.kwargs)
    loaded_template = tokenizer.chat_template
    loaded_token_count = len(tokenizer.added_tokens_decoder)
    if tokenizer.eos_token_id is None:
        raise ModelError(
            f"The tokenizer of '{tokenizer.name_or_path}' has no EOS token, so answers could not end. "
            "Name one of its tokens in tokenizer.kwargs.eos_token."
        )
    tokens = recipe.tokenizer.add_tokens
    if recipe.tokenizer.has_named_template:
        named = Path(__file__).parents[1] / "chat" / "named" / f"{recipe.tokenizer.chat_template}.jinja"
        tokenizer.chat_template = named.read_text(encoding="utf-8")
        tokens += tuple(re.findall(r"<\|\w+\|>", tokenizer.chat_template))  # its control tokens, if they are new
    elif recipe.tokenizer.chat_template:
        _replace_template(tokenizer, recipe.tokenizer.chat_template)
    new_token_ids = _add_tokens(tokenizer, tokens)
    is_unchanged = loaded_template == tokenizer.chat_template and loaded_token_count == len(
        tokenizer.added_tokens_decoder
    )
    if not is_unchanged or recipe.tokenizer.kwargs:
        return LoadedTokenizer(tokenizer, new_token_ids)
    return LoadedTokenizer(tokenizer, new_token_ids, saved_files)


def _forget_unused_arguments(tokenizer: HfTokenizer, kwargs: dict[str, Any]) -> None:
    """Drops the arguments that the tokenizer does not use. transformers would save them, even a proxy's password."""
    used: set[str] = set()
    for cls in type(tokenizer).__mro__:
        used.update(inspect.signature(vars(cls).get("__init__", id)).parameters)
    for name, value in kwargs.items():
        is_a_token = isinstance(value, str) and name.endswith("_token") and value in tokenizer.get_vocab()
        if not (name in used or is_a_token or isinstance(value, bool) or is_public(("tokenizer", "kwargs", name))):
            tokenizer.init_kwargs.pop(name, None)


def template_texts(tokenizer: HfTokenizer) -> list[str]:
    template = tokenizer.chat_template
    if isinstance(template, dict):  # There are several named templates, such as one for tool use.
        return list(template.values())
    return [template] if template else []


def tokenizer_files(tokenizer: HfTokenizer) -> dict[str, bytes]:
    """Returns the files that are needed to load this tokenizer offline, by relative path."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = [path for path in sorted(Path(folder).rglob("*")) if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    # transformers leaves the SentencePiece file behind, but converters such as llama.cpp's read it.
    for source in (getattr(tokenizer, "vocab_file", None), tokenizer.init_kwargs.get("vocab_file")):
        if isinstance(source, str) and source.endswith(".model") and os.path.isfile(source):
            files.setdefault(Path(source).name, Path(source).read_bytes())
    return files


def tokenizer_from_files(
    files: dict[str, bytes], trust_remote_code: bool = False, kwargs: dict[str, Any] | None = None
) -> HfTokenizer:
    folder = tempfile.TemporaryDirectory()
    for name, content in files.items():
        path = Path(folder.name, name).resolve()
        if not path.is_relative_to(Path(folder.name).resolve()):
            raise ModelError(f"The saved tokenizer names a file outside its folder: '{name}'. It is damaged.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder.name, **{"trust_remote_code": trust_remote_code} | (kwargs or {})
        )
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file
        folder.cleanup()
        raise ModelError(f"The saved tokenizer cannot be loaded: {_explain(error, 'model')}") from error
    # Saving the tokenizer again copies its vocabulary file from here.
    weakref.finalize(tokenizer, folder.cleanup)
    return tokenizer


def tokenizer_digest(tokenizer: HfTokenizer) -> str:
    """Digests everything that could change a token id. It ignores where the tokenizer was loaded from."""
    sample = tokenizer(" A sample,\n1 ")["input_ids"]  # This also clears an earlier call's truncation and padding.
    switches: dict[str, Any] = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
    for key in ("is_local", "local_files_only"):
        switches.pop(key, None)
    switches |= {key: getattr(tokenizer, key, None) for key in ("split_special_tokens", "sanitize_control_tokens")}
    settings = [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.chat_template, switches, sample]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    if tokenizer.is_fast:
        digest.update(tokenizer.backend_tokenizer.to_str().encode())
    else:
        for content in tokenizer_files(tokenizer).values():
            digest.update(content)
    digest.update(Path(inspect.getfile(type(tokenizer))).read_bytes())
    return digest.hexdigest()


def _source(recipe: Recipe) -> Repository:
    """Returns the repository that the recipe takes its tokenizer from."""
    base = Repository.of_base(recipe.model)
    adapter = Repository.of_adapter(recipe.model)
    if recipe.tokenizer.name:
        name = os.path.expanduser(recipe.tokenizer.name)
        # A revision belongs to one repository.
        same = next((named for named in (base, adapter) if named and named.name == name), None)
        if same and same.is_run:
            return same
        return replace(base, name=name, key="tokenizer.name", revision=same.revision if same else None)
    # An adapter may have been trained with other tokens, or another template.
    if adapter and adapter.find("tokenizer_config.json") and adapter.find_first(*_VOCABULARIES):
        return adapter
    return base


def _from_pretrained(recipe: Recipe) -> HfTokenizer:
    repository = _source(recipe)
    key = repository.key
    name = repository.name
    location = repository.location
    arguments: dict[str, Any] = {"trust_remote_code": repository.trusts_code, "token": repository.token or None}
    if repository.revision and repository.is_on_hub:
        arguments["revision"] = repository.revision
    try:
        tokenizer = AutoTokenizer.from_pretrained(location, **arguments | recipe.tokenizer.kwargs)
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file
        raise ModelError(f"{key}: no tokenizer can be loaded from '{name}': {_explain(error, name)}") from error
    # Given a folder with only a config, transformers builds a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 2:
        raise ModelError(f"{key}: '{name}' has no tokenizer files. Set tokenizer.name to a folder or id that has.")
    # Older uploads have the template with images in a file that only the processor reads. Servers use that one.
    has_processor = tokenizer.init_kwargs.get("processor_class")
    writes_images = any("image" in text for text in template_texts(tokenizer))
    if has_processor and not writes_images and (path := repository.find("chat_template.json")):
        tokenizer.chat_template = json.loads(path.read_text(encoding="utf-8"))["chat_template"]
    return tokenizer


def _explain(error: BaseException, name: str) -> str:
    if "trust_remote_code" in str(error):
        return f"it comes with Python code. {HOW_TO_TRUST}"
    fix = "Check the name and the connection, or set tokenizer.name to a folder with tokenizer files."
    return hub_errors.explain_download(error, name, "model.revision", fix)


def _replace_template(tokenizer: HfTokenizer, path: str) -> None:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise RecipeError(f"tokenizer.chat_template: '{path}' is not a readable UTF-8 file: {error}.") from None
    if "messages" not in text or "{" not in text:
        raise RecipeError(f"tokenizer.chat_template: '{path}' never uses `messages`; give a Jinja chat template.")
    tokenizer.chat_template = text
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise RecipeError(f"tokenizer.chat_template: {path}, line {error.lineno}: {error.message}") from None
    except Exception:  # The template compiles. Whether it suits the data is judged later, row by row.
        return


def _add_tokens(tokenizer: HfTokenizer, tokens: tuple[str, ...]) -> list[int]:
    if not tokens:
        return []
    known = tokenizer.get_vocab()
    already_added = {token.content for token in tokenizer.added_tokens_decoder.values()}
    wanted = [token for token in dict.fromkeys(tokens) if token not in already_added]
    delimiters = _turn_delimiters(tokenizer, wanted)
    tokenizer.add_tokens([AddedToken(token, special=token in delimiters, normalized=False) for token in wanted])
    return sorted(tokenizer.convert_tokens_to_ids(token) for token in wanted if token not in known)


def _turn_delimiters(tokenizer: HfTokenizer, tokens: list[str]) -> set[str]:
    """Returns those of `tokens` that the chat template writes around turns.

    Only these become special tokens, since decoding leaves those out, and `<think>` is a part of an answer.
    """
    turns = [{"role": role, "content": "."} for role in ("system", "user", "assistant", "user", "assistant")]
    for messages in (turns, turns[1:], turns[3:]):
        with suppress(Exception):  # The template may refuse a role, or there may be no template.
            text = tokenizer.apply_chat_template(messages, tokenize=False)
            # Some templates write an empty block of reasoning into every answer.
            return {token for token in tokens if token in text and not re.search("think|reason", token.lower())}
    return set()
