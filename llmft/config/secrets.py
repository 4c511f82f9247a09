"""Decides which of a recipe's values may be stored and logged. A secret can have any name, so none is guessed.

A key of llmft's own has a known meaning, and only `model.use_auth_token` is a secret. Other keys are the user's: the
arguments of a plug-in or a library, `variables`, and keys that only another program uses. Their text is withheld,
unless it is listed below or a known key takes its value from there. URLs lose their credentials.
"""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from llmft.config.expansion import KeyPath, children, interpolated_paths, walk, where_written
from llmft.config.recipe import Recipe
from llmft.config.validation_errors import section_type
from llmft.io import console

_SECRET_FIELDS = ("use_auth_token",)
_KNOWN_ARGUMENTS = {
    "hf_kwargs": r"name|data_files|data_dir|cache_dir|revision|field|sep|delimiter|encoding\w*|quotechar|escapechar"
    r"|comment|decimal|thousands|lineterminator|column_names|names|usecols|columns|na_values|true_values|false_values"
    r"|header|on_bad_lines|engine|sample_by|filters|verification_mode|download_mode",
    "kwargs": r"(bos|eos|pad|unk|sep|cls|mask)_token|(additional|extra)_special_tokens|(padding|truncation)_side"
    r"|chat_template|revision|subfolder|gguf_file|model_max_length",
    # These are a part of the model or of its prompts, so whoever uses the model needs them.
    "config_overrides": ".*",
    "processor_kwargs": ".*",
    "chat_template_kwargs": ".*",
}
"""For each field that takes any keys, those that are known to be safe."""
_PROMPT_FIELDS = {"system", "chat_template_kwargs", "prompts"}
_SMALLEST_SECRET_NUMBER = 100_000
SHORTEST_HIDDEN = 6  # a shorter text would also match ordinary words of a message
_REFERENCE = re.compile(r"\$\{\s*(oc\.env:\s*)?[\w.\[\]-]+\s*\}")
_WITH_DEFAULT = re.compile(r"\$\{\s*(oc\.env:\s*\w+)\s*,[^{}]*\}")
_LOGIN_FROM_ENVIRONMENT = re.compile(r"(?<=://)([\w.-]+:|\$\{oc\.env:\w+\}:)?\$\{oc\.env:\w+\}@")
_QUERY_IN_PIECES = re.compile(r"(?<!\()\?(?:[\w.%-]+=|\$\{(?!\s*oc\.env:))[^\s'\"]*")
_INNER_REFERENCE = re.compile(r"(\$\{\s*(?:oc\.select:\s*)?[\w.\[\]-]*)(\$\{\s*[\w.\[\]-]+\s*\})")
_START_OF_COMPUTED_KEY = re.compile(r"\$\{\s*(?:oc\.select:\s*)?[\w.\[\]-]*(?=\$\{)")
_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")


def is_public(path: KeyPath) -> bool:
    """Returns whether the value at this place of a recipe is known to be no secret.

    >>> [is_public(tuple(key.split("."))) for key in ("optimizer.lr", "variables.lr", "tokenizer.kwargs.token")]
    [True, False, False]
    """
    names = [name for part in path for name in part.split(".") if not name.isdigit()]
    if names[:2] == ["model", "peft_config"]:
        names[1:2] = ["lora", "args"]
    section: type[BaseModel] | None = Recipe
    for depth, name in enumerate(names):
        if section is None:  # inside a field's own value
            return True
        if name not in section.model_fields or name in _SECRET_FIELDS:
            return False
        annotation = section.model_fields[name].annotation
        if annotation == dict[str, Any] and names[depth + 1 :]:
            return bool(re.fullmatch(_KNOWN_ARGUMENTS.get(name, ""), names[depth + 1]))
        section = section_type(annotation)
    return True


def without_secrets(written: dict[str, Any], withheld: Any = None) -> dict[str, Any]:
    """Copies a recipe's keys, or dotted overrides, with `withheld` in place of each value that may be a secret."""
    public = _public_places(written)

    def cleaned(node: Any, path: KeyPath) -> Any:
        if isinstance(node, dict):
            return {name: cleaned(value, (*path, str(name))) for name, value in node.items()}
        if isinstance(node, list):
            return [cleaned(item, (*path, str(index))) for index, item in enumerate(node)]
        if path in public:
            return _cleaned_text(node, public[path], is_a_piece=public[path] != path) if isinstance(node, str) else node
        if isinstance(node, str) and (variable := _WITH_DEFAULT.fullmatch(node)):
            return f"${{{variable[1]},null}}"
        return withheld if _may_be_secret(node) and not _REFERENCE.fullmatch(str(node)) else node

    return dict(cleaned(written, ()))


def is_withheld(value: Any, written: dict[str, Any]) -> bool:
    """Returns whether a value that stands in this recipe has a part that a message would not quote."""
    stored = [node for _, node in walk(without_secrets(written))]
    parts = [node for _, node in walk(value) if _may_be_secret(node) and len(str(node)) >= SHORTEST_HIDDEN]
    return any(part not in stored for part in parts)


def secret_values(resolved: dict[str, Any]) -> dict[str, str]:
    """Returns each value that a message must not quote, with its key, as `console.keep_secret` takes them."""
    values = {path: value for path, value in walk(resolved) if _may_be_secret(value)}
    shown = "\n".join(_cleaned_text(str(value), path) for path, value in values.items() if is_public(path))
    hidden = {str(value): ".".join(path) for path, value in values.items() if not is_public(path)}
    return {text: key for text, key in hidden.items() if len(text) >= SHORTEST_HIDDEN and text not in shown}


def _may_be_secret(value: Any) -> bool:
    """Any text or large whole number may be a secret. A switch, a fraction or a small number is taken for none."""
    return isinstance(value, str | bytes) or (isinstance(value, int) and abs(value) >= _SMALLEST_SECRET_NUMBER)


def _public_places(written: dict[str, Any]) -> dict[KeyPath, KeyPath]:
    """Maps the place where each public value is written to the key that it ends up under, through any `${...}`."""
    nodes = dict(walk(written))

    def follow(place: KeyPath, key: KeyPath, passed: frozenset[KeyPath]) -> Iterator[tuple[KeyPath, KeyPath]]:
        if place not in nodes or place in passed:
            return
        node = nodes[place]
        if isinstance(node, dict | list):
            for name, _ in children(node):
                yield from follow((*place, name), (*key, name), passed)
        elif is_public(key):
            yield place, key
            for target in _references(_cleaned_text(str(node), key, is_a_piece=key != place), place, nodes):
                yield from follow(where_written(target, nodes), key, passed | {place})

    return dict(follow((), (), frozenset()))


def _references(text: str, place: KeyPath, nodes: dict[KeyPath, Any]) -> Iterator[KeyPath]:
    """Yields the keys whose values a text takes. `${files.${size}}` takes one of `files`, and not that whole section.

    Where only the environment could say which one that is, it takes none.
    """
    while inner := _INNER_REFERENCE.search(text):
        target = next(interpolated_paths(inner[2], place))
        yield target
        name = str(nodes.get(where_written(target, nodes)))
        text = text[: inner.start(2)] + (name if "${" not in name else "${}") + text[inner.end(2) :]
    yield from interpolated_paths(_START_OF_COMPUTED_KEY.sub("", text), place)


def _cleaned_text(text: str, key: KeyPath, is_a_piece: bool = False) -> str:
    """Removes from a public value what is secret all the same: a Hub token, and the credentials of a URL.

    `is_a_piece` says that the text reaches its key through a `${...}`.
    """
    text = _HUB_TOKEN.sub("", text)
    is_prompt = any(name in _PROMPT_FIELDS for part in key for name in part.split("."))
    is_unresolved = _LOGIN_FROM_ENVIRONMENT.search(text) and "?" not in text
    if is_prompt or is_unresolved:  # a prompt must stay as the model has learned it
        return text
    shorter = console.without_credentials(text)
    if (is_a_piece or "${" in text) and not text.startswith("s3://"):  # a URL's scheme may be in another piece
        shorter = _QUERY_IN_PIECES.sub("", shorter)
    # An expression that had the query inside it must still be closed.
    return shorter + "}" * (shorter.count("${") - shorter.count("}")) if shorter != text else text
