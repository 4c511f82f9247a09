"""YAML and `key=value` overrides in, plain dictionaries out. This is the only file that knows OmegaConf."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmft.errors import RecipeError, did_you_mean

_MAX_FILE_BYTES = 1 << 20
_MAX_CALLS = 600_000  # about a second; a long real recipe needs a tenth of this
_MAX_RESOLVED_CHARACTERS = 4 << 20


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise RecipeError(f"{path} is over 1 MiB, so it is not a recipe. Name data files in train_loader.dataset.")
        text = path.read_bytes()
    except OSError as error:
        siblings = (str(sibling) for sibling in path.parent.glob("*.y*ml"))
        raise RecipeError(
            f"cannot read the recipe {path}: {error.strerror}.{did_you_mean(str(path), siblings)}"
        ) from None
    try:
        source = text.decode("utf-16" if text[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = text[: error.start].count(b"\n") + 1
        raise RecipeError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None

    if spaced := re.search(r"^ *([\w-]+:)?\xa0", source, re.MULTILINE):
        line = source[: spaced.start()].count("\n") + 1
        raise RecipeError(f"{path}, line {line}: this has a no-break space, as pasted text can. Type a plain one.")

    def parse() -> dict[str, Any]:
        _refuse_misread_numbers(source, str(path))
        if not isinstance(yaml.compose(source, yaml.SafeLoader), yaml.MappingNode):
            raise RecipeError(f"{path} must hold keys and values, such as `model:` and `train_loader:`.")
        return _plain(OmegaConf.create(source), resolve=False)

    return _guarded(str(path), parse)


def apply_overrides(keys: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    config = _guarded("the recipe", OmegaConf.create, keys)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not re.fullmatch(r"\w[^\s=]*", key):
            raise RecipeError(f"'{override}' is not an override. Write key=value, as in optimizer.lr=1e-4.")
        _guarded(f"the override '{override}'", _refuse_misread_numbers, value, f"the override of {key}")
        _guarded(f"the override '{override}'", config.merge_with_dotlist, [override])
    return _plain(config, resolve=False)


def resolve(keys: dict[str, Any]) -> dict[str, Any]:
    return _guarded("the recipe", lambda: _plain(OmegaConf.create(keys), resolve=True))


def interpolated_paths(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The keys that some value refers to with `${...}`."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from interpolated_paths(child, (*path, str(key)))
    elif isinstance(node, str):
        for dots, target in re.findall(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)(?![\w:])", node):
            yield (*(path[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", target))


def _plain(config: Any, resolve: bool) -> dict[str, Any]:
    assert isinstance(config, DictConfig)
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve))


def _refuse_misread_numbers(source: str, where: str) -> None:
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


class _BlewUp(BaseException):
    """Not an Exception, so that OmegaConf does not catch and wrap it."""


def _guarded(where: str, work: Callable[..., Any], *args: Any) -> Any:
    """Bound the work, and turn what the parsers raise into one message.

    Anchors and interpolations can multiply. Counting calls stops every such form, nested and computed keys included.
    """
    calls = 0

    def count(frame: Any, event: str, result: Any) -> None:
        nonlocal calls
        calls += event == "call"
        if calls > _MAX_CALLS or (isinstance(result, str) and len(result) > _MAX_RESOLVED_CHARACTERS):
            raise _BlewUp

    def counted() -> Any:
        sys.setprofile(count)
        try:
            return work(*args)
        finally:
            sys.setprofile(None)

    try:
        with ThreadPoolExecutor(1) as thread:  # of its own, so that the caller's profiler is left alone
            return thread.submit(counted).result()
    except (_BlewUp, RecursionError):
        raise RecipeError(
            f"{where} expands without bound: its interpolations or anchors multiply or nest too deeply. "
            "Write the values out."
        ) from None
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
