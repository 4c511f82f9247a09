"""Prints the tables of docs/data.md: how the time and memory of preparing data grow.

    python scripts/measure_data_scale.py rows [--shape messages] [--rows 5000 50000]
    python scripts/measure_data_scale.py growth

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

from llmft.config.loading import recipe_from_keys
from llmft.data.preparing import prepare_data

SENTENCE = (
    "the farmer sells 16 eggs at market every morning and keeps three for breakfast while her neighbour bakes bread "
    "with four of them so how much money does she make in a week if each costs 2 dollars"
)
DRAW = random.Random(0)
Row = dict[str, Any]


class Cost(NamedTuple):
    seconds: float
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
    return Cost(time.perf_counter() - began, usage.ru_maxrss / 1024)


def write_rows(folder: Path, rows: Iterable[Row]) -> None:
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def print_rows_table(folder: Path, tokenizer: Any, shapes: list[str], counts: list[int]) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"| Shape | Rows | One core | {cores} cores | Speed-up | Peak memory | From the cache |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for shape in shapes:
        for count in counts:
            write_rows(folder, (SHAPES[shape]() for _ in range(count)))
            one = measure(folder, tokenizer, 1, "one")
            first, second = (measure(folder, tokenizer, cores, "all") for _ in range(2))
            times = f"{one.seconds:.1f} s | {first.seconds:.1f} s | {one.seconds / first.seconds:.2f}x"
            print(f"| {shape} | {count:,} | {times} | {first.peak_mib:,.0f} MiB | {second.seconds:.1f} s |", flush=True)


def print_growth_table(folder: Path, tokenizer: Any) -> None:
    print("| One row | Size | Time | Peak memory | Ten times the size | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (size, make_row) in GROWING_ROWS.items():
        cells = []
        for factor in (1, 10):
            write_rows(folder, [make_row(size * factor)])
            cost = measure(folder, tokenizer, 1, "one", overlong="split")
            cells += [f"{cost.seconds:.1f} s", f"{cost.peak_mib:,.0f} MiB"]
        print(f"| {name} | {size:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["rows", "growth"])
    parser.add_argument("--shape", choices=list(SHAPES), nargs="+", default=list(SHAPES))
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000, 50_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.table == "rows":
            print_rows_table(Path(folder), tokenizer, arguments.shape, arguments.rows)
        else:
            print_growth_table(Path(folder), tokenizer)


if __name__ == "__main__":
    main()
