"""Reads YAML and `key=value` overrides into plain dictionaries. This is the only file that imports OmegaConf."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmft.config import expansion
from llmft.errors import RecipeError, did_you_mean

_MAX_FILE_BYTES = 1 << 20
_NOT_TEXT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
"""YAML refuses these characters, or takes them for line breaks and folds them into spaces."""


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise RecipeError(f"{path} is over 1 MiB, so it is not a recipe. Name data files in train_loader.dataset.")
        content = path.read_bytes()
    except OSError as error:
        siblings = (str(sibling) for sibling in path.parent.glob("*.y*ml"))
        raise RecipeError(
            f"cannot read the recipe {path}: {error.strerror}.{did_you_mean(str(path), siblings)}"
        ) from None
    with _explained(str(path)):
        source = _decoded(content, path)
        _refuse_no_break_spaces(source, path)
        if not isinstance(yaml.compose(source, yaml.SafeLoader), yaml.MappingNode):
            raise RecipeError(f"{path} must hold keys and values, such as `model:` and `train_loader:`.")
        _refuse_misread_numbers(source, str(path))
        return _plain(OmegaConf.create(source), resolve=False)


def apply_overrides(keys: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    with _explained("the recipe"):
        config = OmegaConf.create(keys)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not re.fullmatch(r"\w[^\s=]*", key):
            raise RecipeError(f"'{key}{equals}' is not an override. Write key=value, as in optimizer.lr=1e-4.")
        if _NOT_TEXT_IN_YAML.search(value) and not value.startswith(("[", "{", "'", '"')):
            value = as_yaml(value)
        with _explained(f"the override of {key}"):
            _refuse_misread_numbers(value, f"the override of {key}")
            config.merge_with_dotlist([f"{key}={value}"])
    return _plain(config, resolve=False)


def as_file(keys: dict[str, Any]) -> str:
    """Returns the text of a recipe file from which `read_yaml` gives these keys."""
    return OmegaConf.to_yaml(OmegaConf.create(keys))


def as_yaml(value: Any) -> str:
    """Returns the text with which an override gives this very value."""
    return _NOT_TEXT_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def resolve(keys: dict[str, Any]) -> dict[str, Any]:
    with _explained("the recipe"):
        expansion.require_bounded(keys)
        return _plain(OmegaConf.create(keys), resolve=True)


def resolve_each(keys: dict[str, Any], otherwise: Callable[[str], Any]) -> dict[str, Any]:
    """Works like `resolve`, but an expression that cannot be resolved becomes what `otherwise` makes of it."""

    def resolved(section: Any, key: Any, written: Any) -> Any:
        if isinstance(written, dict):
            return {name: resolved(section[key], name, value) for name, value in written.items()}
        if isinstance(written, list):
            return [resolved(section[key], index, item) for index, item in enumerate(written)]
        try:
            return _as_plain_value(section[key])
        except OmegaConfBaseException:
            return otherwise(written)

    with _explained("the recipe"):
        expansion.require_bounded(keys)
        return dict(resolved([OmegaConf.create(keys)], 0, keys))


def select(keys: dict[str, Any], dotted_key: str) -> Any:
    """Returns one key's value, or None if it is absent or cannot be resolved, as when its variable is not set."""
    with suppress(OmegaConfBaseException):
        expansion.require_bounded(keys)
        return _as_plain_value(OmegaConf.select(OmegaConf.create(keys), dotted_key))
    return None


def literal(value: Any) -> Any:
    """Escapes the text in a value, so that resolving gives the same value back."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\\*\?\?\?", value):  # OmegaConf's mark for a missing value
        return f"\\{value}"
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value)


def _as_plain_value(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _decoded(content: bytes, path: Path) -> str:
    """Decodes a file in the encoding that PyYAML finds: UTF-8, or UTF-16 as Windows writes it."""
    try:
        stream_start = next(yaml.parse(content, yaml.SafeLoader))
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":  # it did decode, and holds a control character
            raise
        line = content[: error.position].count(b"\n") + 1
        raise RecipeError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    return content.decode(stream_start.encoding).removeprefix("\N{BYTE ORDER MARK}")


def _plain(config: Any, resolve: bool) -> dict[str, Any]:
    assert isinstance(config, DictConfig)
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve))


def _refuse_no_break_spaces(source: str, path: Path) -> None:
    if spaced := re.search(r"^ *([\w-]+:)?\xa0", source, re.MULTILINE):
        line = source[: spaced.start()].count("\n") + 1
        raise RecipeError(f"{path}, line {line}: this has a no-break space, as pasted text can. Type a plain one.")


def _refuse_misread_numbers(source: str, where: str) -> None:
    """YAML reads `010` in base 8 and `1:30` in base 60, which a recipe's author never means."""
    for token in yaml.scan(source, yaml.SafeLoader):
        if (
            isinstance(token, yaml.ScalarToken)
            and token.plain
            and re.fullmatch(r"0[0-7]+|\d+(:[0-5]?\d)+", token.value)
        ):
            raise RecipeError(
                f"{where}, line {token.start_mark.line + 1}: YAML reads {token.value} as "
                f"{yaml.safe_load(token.value)}. Drop the leading zero, or put it in quotes if it is text."
            )


@contextmanager
def _explained(where: str) -> Iterator[None]:
    """Turns what the parsers raise into one `RecipeError`."""
    try:
        yield
    except RecursionError:
        raise RecipeError(f"{where} nests its sections or interpolations too deeply. Write the values out.") from None
    except yaml.YAMLError as error:
        raise RecipeError(_yaml_message(where, error)) from None
    except (OmegaConfBaseException, ValueError) as error:
        key = getattr(error, "full_key", None)
        raise RecipeError(f"{key or where}: {str(error).splitlines()[0]}") from None


def _yaml_message(where: str, error: yaml.YAMLError) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{where} is not valid YAML: {str(error).splitlines()[0]}"
    context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    advice = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
    return f"{where}, line {error.problem_mark.line + 1}: not valid YAML: {error.problem}{context}.{advice}"
