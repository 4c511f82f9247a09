"""Turns the objects in a recipe from Python into text, which is all that a recipe can store or send to its ranks.

Rows go to the cache, and are named by their digest. A function or a class gets the name that imports it, or if there
is none, as in a notebook, a name under which this process keeps it.
"""

import hashlib
import itertools
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llmft.config.yaml_parsing import as_yaml
from llmft.errors import RecipeError
from llmft.io.user_code import IN_MEMORY

Overrides = Sequence[str] | Mapping[str, Any]
"""`key=value` texts as on the command line, or values by dotted key."""

_ROWS_KEY = re.compile(r"(.*\.)?dataset(\.mix\.\d+)?\.rows")
_CODE_KEY = re.compile(
    r"(.*\.)?(preprocessing_fn|callbacks|eval_metrics|objective\.(name|rewards|tools|environment))(\.\d+)*"
)


class Objects:
    """Converts the parts of one recipe, so that each of its functions gets a name of its own."""

    def __init__(self) -> None:
        self.in_memory: dict[str, Callable[..., Any]] = {}
        self._taken: dict[str, set[str]] = defaultdict(set)

    def as_overrides(self, overrides: Overrides) -> list[str]:
        if isinstance(overrides, Mapping):
            values = self.as_text(overrides).items()
            return [f"{key}={as_yaml(value)}" for key, value in values]
        return [overrides] if isinstance(overrides, str) else list(overrides)

    def as_text(self, value: Any, key: str = "") -> Any:
        """Returns a copy of the value under `key` that JSON can hold."""
        if value is None or isinstance(value, str | int | float):
            return json.loads(json.dumps(value))  # which makes a subclass, such as numpy's float64, plain
        if _ROWS_KEY.fullmatch(key):
            from llmft.data.readers.stored_rows import store_rows

            return store_rows(value, key)
        if isinstance(value, Mapping):
            names = [self._name_of(name, key) if callable(name) else str(name) for name in value]
            items = zip(names, value.values(), strict=True)
            return {name: self.as_text(item, f"{key}.{name}".removeprefix(".")) for name, item in items}
        if isinstance(value, list | tuple):
            return [self.as_text(item, f"{key}.{index}") for index, item in enumerate(value)]
        if isinstance(value, os.PathLike):
            return str(os.fspath(value))
        if hasattr(value, "tolist"):  # numpy's numbers
            return value.tolist()
        return self._name_of(value, key)

    def _name_of(self, code: Any, key: str) -> str:
        if not (callable(code) and _CODE_KEY.fullmatch(key)):
            raise RecipeError(
                f"{key}: a recipe cannot hold a {type(code).__name__} here. Give a model or a tokenizer by its id or "
                "folder, data as dataset.rows, and a plug-in as its class."
            )
        named = getattr(code, "func", code)  # `functools.partial`
        name = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))
        if module := _module_that_has(code, name):
            return f"{module}:{name}"
        if known := next((known for known, other in self.in_memory.items() if other == code), None):
            return known
        # Rewards and metrics are logged by the part after the colon, so that must differ within one list.
        taken = self._taken[key.rstrip(".0123456789")]
        module = IN_MEMORY + _mark_of(named)
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(free for free in candidates if free not in taken and f"{module}:{free}" not in self.in_memory)
        taken.add(name)
        self.in_memory[f"{module}:{name}"] = code
        return f"{module}:{name}"


def _mark_of(function: Any) -> str:
    """A function that is defined again replaces its earlier self, but one lambda must not replace another."""
    if getattr(function, "__name__", "") != "<lambda>":
        return ""
    code = function.__code__
    constants = [value for value in code.co_consts if isinstance(value, str | int | float)]
    return "." + hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:6]


def _module_that_has(code: Any, name: str) -> str | None:
    """Returns the shortest module name that another process could import the object from, if there is one."""
    parts = str(getattr(code, "__module__", "__main__")).split(".")
    for module_name in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
        module = sys.modules.get(module_name)
        if module_name != "__main__" and getattr(module, "__spec__", None) and vars(module).get(name) is code:
            return module_name
    return None
