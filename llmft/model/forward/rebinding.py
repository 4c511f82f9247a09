"""Copies a library's function so that the copy calls other helpers. The library itself is never patched."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any


def called_by(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The callables among its file's globals that the function refers to, by name."""
    unwrapped = inspect.unwrap(function)
    referenced = {name: unwrapped.__globals__.get(name) for name in unwrapped.__code__.co_names}
    return {name: value for name, value in referenced.items() if callable(value)}


def rebound(function: Callable[..., Any], replacements: dict[str, Any]) -> FunctionType:
    """Copies the function, without its decorators, so that it sees `replacements` in place of those globals."""
    unwrapped = inspect.unwrap(function)
    namespace = unwrapped.__globals__ | replacements
    copy = FunctionType(
        unwrapped.__code__, namespace, unwrapped.__name__, unwrapped.__defaults__, unwrapped.__closure__
    )
    copy.__kwdefaults__ = unwrapped.__kwdefaults__
    return copy
