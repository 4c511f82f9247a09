"""Reads rows from Parquet and Arrow files."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from llmft.data.readers.files import DataFile
from llmft.data.readers.rows import BadRow, ClassNumber, Row, parse_json
from llmft.errors import DataError


def read_parquet(file: DataFile) -> Iterator[Row]:
    """Yields the rows of a Parquet file, and holds only a small batch of them at a time."""
    import pyarrow
    import pyarrow.parquet

    try:
        with file.open() as source:
            parquet = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            yield from _rows(file, parquet.iter_batches(_rows_at_once(parquet.schema_arrow), use_threads=False))
    except (pyarrow.ArrowException, UnicodeDecodeError, KeyError) as error:
        raise DataError(f"{file.name} is not a readable Parquet file: {error} Copy or write it again.") from None


def read_arrow(file: DataFile) -> Iterator[Row]:
    """Yields the rows of Arrow's stream format, which `datasets` writes, or of its file format, also called Feather."""
    import pyarrow

    is_stream = not file.head().startswith(b"ARROW1")
    try:
        with file.open() as source:
            if is_stream:
                batches = pyarrow.ipc.open_stream(source)
            else:
                reader = pyarrow.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            yield from _rows(file, _small_batches(batches))
    except (pyarrow.ArrowException, UnicodeDecodeError, KeyError) as error:
        raise DataError(f"{file.name} is not a readable Arrow file: {error}. Copy or write it again.") from None


def _small_batches(batches: Iterable[Any]) -> Iterator[Any]:
    """Slices the batches, because a file may be one batch, which takes far more memory as Python objects."""
    for batch in batches:
        size = _rows_at_once(batch.schema)
        for start in range(0, len(batch), size):
            yield batch.slice(start, size)


def _rows_at_once(schema: Any) -> int:
    """Returns a batch size, which is small if a column holds bytes, since each may be a photograph of megabytes."""
    return 8 if any("binary" in str(type_) for type_ in schema.types) else 256


def class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the class names of each `ClassLabel` column, which `datasets` keeps in the schema's metadata."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            column: feature["names"]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (KeyError, TypeError, ValueError):
        return {}


def from_arrow(row: dict[str, Any], classes: dict[str, list[str]]) -> dict[str, Any]:
    """Cleans a row that Arrow read. A NaN becomes None, because pandas writes NaN for a missing cell."""
    for name, names in classes.items():
        if isinstance(number := row.get(name), int):  # A row without a label has -1.
            row[name] = ClassNumber(number, names[number]) if 0 <= number < len(names) else None
    return {
        name: None if isinstance(value, float) and math.isnan(value) else _without_nulls(value)
        for name, value in row.items()
    }


def _without_nulls(value: Any) -> Any:
    """Removes the null keys of nested objects, because Arrow gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _rows(file: DataFile, batches: Iterable[Any]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        json_columns = {field.name: field.type for field in batch.schema if "arrow.json" in str(field.type)}
        classes = class_names(batch.schema)
        for cells in batch.to_pylist(maps_as_pydicts="strict"):
            row = from_arrow(cells, classes)
            number += 1
            place = f"{file.name}, row {number}"
            try:
                decoded = row | {name: _decoded_cell(row[name], type_) for name, type_ in json_columns.items()}
            except (json.JSONDecodeError, BadRow) as error:
                yield Row(place, BadRow(f"a value of Arrow's JSON type cannot be read: {error}. Mend it."))
                continue
            yield Row(place, decoded)


def _decoded_cell(value: Any, type_: Any) -> Any:
    """Parses the JSON in a cell, unless the whole cell is one object or list.

    Such a cell stays text, since it may be the answer to learn, and a `messages` cell is taken as text too.
    """
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        return value
    return _decoded(value, type_)


def _decoded(value: Any, type_: Any) -> Any:
    """Parses the values of Arrow's JSON type, in which `datasets` stores its `Json()` feature as text."""
    import pyarrow

    if isinstance(value, str) and isinstance(type_, pyarrow.JsonType):
        return parse_json(value)
    if isinstance(value, dict) and isinstance(type_, pyarrow.StructType):
        return {key: _decoded(item, type_.field(key).type) for key, item in value.items()}
    if isinstance(value, dict) and isinstance(type_, pyarrow.MapType):
        return {key: _decoded(item, type_.item_type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(type_, "value_type"):
        return [_decoded(item, type_.value_type) for item in value]
    return value
