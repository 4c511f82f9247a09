"""Turns the objects in a recipe from Python into text, which is all that a recipe can store or send to its ranks.

Rows go to the cache, and are named by their digest. A function or a class gets the name that imports it, or if there
is none, as in a notebook, a name under which this process keeps it.
"""

import itertools
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from llmft.config.yaml_parsing import as_yaml
from llmft.errors import RecipeError
from llmft.io import storage
from llmft.io.user_code import IN_MEMORY

Overrides = Sequence[str] | Mapping[str, Any]
"""`key=value` texts as on the command line, or values by dotted key."""

InMemory = dict[str, Callable[..., Any]]
"""Functions and classes that cannot be imported, by the names that a recipe has for them."""

# In a sweep's grid, the key has a list of such values.
_ROWS_KEY = re.compile(r"(?!sweep\.)(.*\.)?dataset(\.mix\.\d+)?\.rows|sweep\..*\.rows\.\d+")
_CODE_KEY = re.compile(
    r"(.*\.)?(preprocessing_fn|callbacks|eval_metrics|objective\.(name|rewards|tools|environment))(\.\d+)*"
)


_by_folder: dict[str, InMemory] = {}


def keep_for_run(save_folder: str, objects: InMemory) -> None:
    """Keeps a run's objects for as long as this process lives, so that its folder is enough to evaluate it."""
    _by_folder[_resolved(save_folder)] = objects


def kept_for(source: str) -> InMemory:
    """Returns the objects of the run that this process has last trained in the folder that `source` is, or lies in."""
    folders = [folder for folder in _by_folder if f"{_resolved(source)}/".startswith(f"{folder}/")]
    return _by_folder[max(folders, key=len)] if folders else {}


def _resolved(path: str) -> str:
    return storage.normalize(path) if storage.is_remote(path) else os.path.realpath(storage.normalize(path))


class Objects:
    """Converts the parts of one recipe, so that each of its functions gets a name of its own."""

    def __init__(self, known: InMemory | None = None) -> None:
        """`known` are the objects of the recipe that this one's overrides will change."""
        self.in_memory = dict(known or {})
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
        name = next(free for free in _numbered(name, "_") if free not in taken)
        taken.add(name)
        module = next(free for free in _numbered(IN_MEMORY, ".") if f"{free}:{name}" not in self.in_memory)
        self.in_memory[f"{module}:{name}"] = code
        return f"{module}:{name}"


def _numbered(name: str, separator: str) -> Iterator[str]:
    yield name
    yield from (f"{name}{separator}{number}" for number in itertools.count(2))


def _module_that_has(code: Any, name: str) -> str | None:
    """Returns the shortest module name that another process could import the object from, if there is one."""
    parts = str(getattr(code, "__module__", "__main__")).split(".")
    for module_name in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
        module = sys.modules.get(module_name)
        if module_name != "__main__" and getattr(module, "__spec__", None) and vars(module).get(name) is code:
            return module_name
    return None
