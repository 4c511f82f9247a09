"""Prints the tables of docs/reference/evidence.md: how the time and memory of preparing data grow.

    python scripts/measure_data_scale.py rows      # processor time and memory, by the number of rows
    python scripts/measure_data_scale.py growth    # the same, by the size of one row
    python scripts/measure_data_scale.py cores     # time on the clock, on one core and on all; needs an idle machine

Each figure is a forked process on generated rows, so it leaves out the imports. Linux only.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from llmft.config.loader import recipe_from_keys
from llmft.data.preparation import prepare_data

SENTENCE = (
    "the farmer sells 16 eggs at market every morning and keeps three for breakfast while her neighbour bakes bread "
    "with four of them so how much money does she make in a week if each costs 2 dollars"
)
DRAW = random.Random(0)
Row = dict[str, Any]


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    """Of all processes together."""
    peak_mib: float
    """Of the largest process."""


def words(fewest: int, most: int) -> str:
    return " ".join(DRAW.choices(SENTENCE.split(), k=DRAW.randint(fewest, most)))


def chat(roles: Iterable[str]) -> Row:
    lengths = {"user": (10, 50), "assistant": (20, 100)}
    return {"messages": [{"role": role, "content": words(*lengths[role])} for role in roles]}


def long_text(characters: int) -> str:
    return (SENTENCE + "\n") * (characters // (len(SENTENCE) + 1))


SHAPES: dict[str, Callable[[], Row]] = {
    "prompt/response": lambda: {"prompt": words(10, 50), "response": words(20, 100)},
    "messages": lambda: chat(["user", "assistant"]),
}
GROWING_ROWS: dict[str, tuple[int, Callable[[int], Row]]] = {
    "Turns of a chat": (500, lambda size: chat(["user", "assistant"] * (size // 2))),
    "Assistant messages in a row": (500, lambda size: chat(["user", *["assistant"] * (size - 1)])),
    "Characters of a response": (790_000, lambda size: {"prompt": "Go on.", "response": long_text(size)}),
    "Characters of a split document": (790_000, lambda size: {"text": long_text(size)}),
}


def measure(folder: Path, tokenizer: Any, cores: int, cache: str, **dataset: Any) -> Cost:
    keys = {"dataset": {"path": str(folder / "rows.jsonl"), **dataset}}
    recipe = recipe_from_keys({"model": {"pretrained_model_name_or_path": "unused"}, "train_loader": keys})
    began = time.perf_counter()
    if not (child := os.fork()):
        try:
            os.environ["LLMFT_CACHE"] = str(folder / cache)
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
            prepare_data(recipe, tokenizer)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit("preparing the data failed")
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def write_rows(folder: Path, rows: Iterable[Row]) -> None:
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def print_rows_table(folder: Path, tokenizer: Any, count: int) -> None:
    cores = len(os.sched_getaffinity(0))
    print("| Shape | Rows | Processor time | Peak memory | From the cache |")
    print("|---|--:|--:|--:|--:|")
    for shape, make_row in SHAPES.items():
        for rows in (count // 10, count):
            write_rows(folder, (make_row() for _ in range(rows)))
            first, second = (measure(folder, tokenizer, cores, "all") for _ in range(2))
            cost = f"{first.processor_seconds:.1f} s | {first.peak_mib:,.0f} MiB | {second.processor_seconds:.2f} s"
            print(f"| {shape} | {rows:,} | {cost} |", flush=True)


def print_cores_table(folder: Path, tokenizer: Any, count: int) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"| {count:,} rows | One core | {cores} cores | Speed-up |")
    print("|---|--:|--:|--:|")
    for shape, make_row in SHAPES.items():
        write_rows(folder, (make_row() for _ in range(count)))
        one, every = measure(folder, tokenizer, 1, "one").seconds, measure(folder, tokenizer, cores, "all").seconds
        print(f"| {shape} | {one:.1f} s | {every:.1f} s | {one / every:.2f}x |", flush=True)


def print_growth_table(folder: Path, tokenizer: Any) -> None:
    print("| One row | Size | Processor time | Peak memory | Ten times the size | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (size, make_row) in GROWING_ROWS.items():
        cells = []
        for factor in (1, 10):
            write_rows(folder, [make_row(size * factor)])
            cost = measure(folder, tokenizer, 1, "one", overlong="split")
            cells += [f"{cost.processor_seconds:.1f} s", f"{cost.peak_mib:,.0f} MiB"]
        print(f"| {name} | {size:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["rows", "growth", "cores"])
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.table == "rows":
            print_rows_table(Path(folder), tokenizer, arguments.rows)
        elif arguments.table == "cores":
            print_cores_table(Path(folder), tokenizer, arguments.rows)
        else:
            print_growth_table(Path(folder), tokenizer)


if __name__ == "__main__":
    main()
