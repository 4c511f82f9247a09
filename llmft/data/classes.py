"""Finds a classifier's classes in its data, and refuses labels that it could not learn or be judged on."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from llmft.data.readers.rows import excerpt
from llmft.data.rows.column_advice import listed
from llmft.data.store.example_set import ExampleSet
from llmft.errors import DataError, did_you_mean
from llmft.objectives.classify import MOST_CLASSES
from llmft.types.examples import DERIVED

_ROWS_SHOWN = 3
_FEWEST_ROWS_TO_JUDGE = 50


def count_classes(examples: ExampleSet) -> Counter[str]:
    return Counter(examples.values(index)["label"] for index in range(len(examples)))


def classes_in(train: ExampleSet) -> list[str]:
    """Returns the labels in the order of their numbers, which a `ClassLabel` also has, or else of their names."""
    first_rows: dict[str, int] = {}
    for index in range(len(train)):
        first_rows.setdefault(train.values(index)["label"], index)
    names = list(first_rows)
    if len(names) == 1:
        raise DataError(f"train_loader.dataset: every row is labelled {excerpt(names[0])}. Add rows of another class.")
    if len(names) > min(max(len(train), _FEWEST_ROWS_TO_JUDGE) / 2, MOST_CLASSES):
        raise DataError(
            f"train_loader.dataset: the {len(train):,} rows have {len(names):,} different labels, such as "
            f"{excerpt(names[0])}, which looks like free text or a measurement. Name the column of the classes in "
            "columns.label. If these are the classes, list them in objective.labels."
        )
    by_lowercase: dict[str, str] = {}
    for name in names:
        if (other := by_lowercase.setdefault(name.casefold(), name)) != name:
            raise DataError(
                f"{train.place(first_rows[name])}: the label is {excerpt(name)}, but in "
                f"{train.place(first_rows[other])} it is {excerpt(other)}. Spell them alike; or, if they are two "
                "classes, list all classes in objective.labels."
            )

    def order(name: str) -> tuple[float, str]:
        number = train.values(first_rows[name]).get(DERIVED, {}).get("class_number", math.inf)
        return (float(name) if name.removeprefix("-").isdecimal() else number), name

    return sorted(names, key=order)


def require_known_classes(labels: Sequence[str], sets: Iterable[ExampleSet]) -> None:
    known = set(labels)
    faults = [
        (examples, index, label)
        for examples in sets
        for index in range(len(examples))
        if (label := examples.values(index)["label"]) not in known
    ]
    if not faults:
        return
    lines = [
        f"{examples.place(index)}: the label {excerpt(label)} is not one of the classes.{did_you_mean(label, labels)}"
        for examples, index, label in faults[:_ROWS_SHOWN]
    ]
    total = f"In all, {len(faults):,} rows have such a label. " if len(faults) > _ROWS_SHOWN else ""
    raise DataError(
        "\n".join(lines) + f"\n{total}The classes are those that training has: {listed(labels)}. Correct the label, "
        "or give training rows of it. A new run can also list its classes in objective.labels."
    )
