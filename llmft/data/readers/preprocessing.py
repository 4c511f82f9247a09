"""Applies the user's `preprocessing_fn` to each row of any source."""

import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llmft.data.images.files import with_pictures_as_bytes
from llmft.data.readers.rows import BadRow, ReadOptions, Row, check_depth, kind_of
from llmft.data.readers.sources import Source
from llmft.data.tally import Tally
from llmft.errors import RecipeError
from llmft.io.user_code import calling, import_named


@dataclass(frozen=True)
class Preprocessed:
    """A source whose rows are what `function` makes of another source's rows."""

    source: Source
    function: Callable[[dict[str, Any]], Any]
    seed: int

    @property
    def name(self) -> str:
        return self.source.name

    def digest(self, options: ReadOptions) -> str:
        # A function may depend on any module or file, so only its results show whether it has changed.
        digest = hashlib.sha256(self.source.digest(options).encode())
        for row in self.rows(options, Tally()):
            digest.update(ascii((row.place, row.content)).encode())
        return digest.hexdigest()

    def rows(self, options: ReadOptions, tally: Tally) -> Iterator[Row]:
        # A function that draws a prompt at random must draw the same on every node and at every start.
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        random.seed(self.seed)
        np.random.seed(self.seed % 2**32)
        try:
            # `columns` names the function's results, and so says nothing about the files.
            for row in self.source.rows(replace(options, is_header=None, names_columns=False), tally):
                if isinstance(row.content, BadRow):
                    yield row
                else:
                    yield from (replace(part, folder=row.folder) for part in self._apply(row.content, row.place, tally))
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def _apply(self, row: dict[str, Any], place: str, tally: Tally) -> list[Row]:
        """Returns the rows that the function makes of one row, which may be none or several."""
        columns = ", ".join(map(str, row))[:200]

        def failure(error: BaseException) -> BadRow:
            return BadRow(f"preprocessing_fn raised {type(error).__name__}: {error}. The columns are: {columns}.")

        try:
            with calling(failure):
                result = self.function(row)
        except BadRow as fault:
            return [Row(place, fault)]
        results = result if isinstance(result, list) else [result]
        parts = [_checked(part) for part in results if part is not None]
        if not parts:
            tally.counts.filtered += 1
            tally.note("dropped, because preprocessing_fn returned None or an empty list", place)
        elif isinstance(result, list):
            return [Row(f"{place} (part {number})", part) for number, part in enumerate(parts, 1)]
        return [Row(place, part) for part in parts]


def _checked(result: Any) -> dict[str, Any] | BadRow:
    if not isinstance(result, Mapping):
        return BadRow(
            f"preprocessing_fn returned {kind_of(result)} for a row. It must return a dict of columns, a list of such "
            "dicts, or None."
        )
    try:
        check_depth(dict(result))
        return dict(with_pictures_as_bytes(dict(result)))
    except BadRow as fault:
        return fault


def import_function(name: str, key: str) -> Callable[[dict[str, Any]], Any]:
    """Imports the function that the recipe's `key` names as `module:function`."""
    module_name, _, function_name = name.partition(":")
    if not module_name or not function_name:
        raise RecipeError(
            f"{key}: '{name}' is not module:function. No functions are registered by a data set's name; to rename "
            "columns, use `columns`."
        )
    function: Callable[[dict[str, Any]], Any] = import_named(name, key)
    return function
