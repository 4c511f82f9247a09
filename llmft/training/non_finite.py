"""Finds the data rows that make a loss NaN or infinite, and names them for the user."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from llmft.data.store.example_source import ExampleSource
from llmft.engine import Engine

_MOST_TRIED_ALONE = 64
_MOST_NAMED = 64


def rows_to_blame(engine: Engine, source: ExampleSource, indices: Sequence[int]) -> list[int]:
    """Returns the indices of the examples whose scores are not finite. Collective."""

    def failing(tried: Sequence[int]) -> list[int]:
        results = engine.score(source.take(tried), engine.scorer.default_head).by_example()
        is_finite = [all(output.isfinite().all() for output in scores.outputs.values()) for scores in results]
        return [index for index, is_fine in zip(tried, is_finite, strict=True) if not is_fine]

    suspects = failing(indices)
    if len(suspects) > _MOST_TRIED_ALONE:
        return suspects
    # NaN may spread to the rest of a microbatch, so each suspect is scored again alone.
    return [index for index in suspects if failing([index])]


def describe_step(source: ExampleSource, indices: Sequence[int], culprits: Sequence[int]) -> str:
    rows = name_rows(source, indices)
    if not culprits:
        return f"Its rows are {rows}; each has a finite loss without dropout, so the fault may be in the gradients."
    if len(culprits) == len(indices) > 1:
        return f"Its rows are {rows}; none has a finite loss, so the weights have probably diverged."
    return f"The cause is {name_rows(source, culprits)}. The step's rows are {rows}."


def name_rows(source: ExampleSource, indices: Iterable[int]) -> str:
    """Lists the rows by file, as in `a.jsonl, line 3, line 7; b.csv, line 2`."""
    ordered = sorted(indices)
    places = [source.data.place(index).rpartition(", ") for index in ordered[:_MOST_NAMED]]
    by_file = []
    for file, file_places in groupby(places, key=lambda place: place[0]):
        lines = [line for _, _, line in file_places]
        by_file.append(", ".join(filter(None, [file, *lines])))
    text = "; ".join(by_file)
    return text if len(ordered) <= _MOST_NAMED else f"{text} and {len(ordered) - _MOST_NAMED:,} more"
