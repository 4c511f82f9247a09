"""Copies of a library's function that call other functions than it does. The library itself stays as it is."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any


def called_by(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """By name, what the function calls of its own file's."""
    plain = inspect.unwrap(function)
    found = {name: plain.__globals__.get(name) for name in plain.__code__.co_names}
    return {name: value for name, value in found.items() if callable(value)}


def rebound(function: Callable[..., Any], replacements: dict[str, Any]) -> FunctionType:
    """Without its decorators."""
    plain = inspect.unwrap(function)
    names = plain.__globals__ | replacements
    copy = FunctionType(plain.__code__, names, plain.__name__, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy
