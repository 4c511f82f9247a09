"""Prints the table of docs/data.md: how the time and memory of `llmft data` grow with the rows.

    python scripts/measure_data_scale.py [--rows 100000 1000000]

Each figure is a new process on generated rows. A one-row file gives the cost of starting, which the others include.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SENTENCE = (
    "the farmer sells 16 eggs at market every morning and keeps three for breakfast while her neighbour bakes bread "
    "with four of them so how much money does she make in a week if each costs 2 dollars"
)
WORDS = SENTENCE.split()


def write_rows(path: Path, count: int, shape: str) -> None:
    draw = random.Random(0)

    def words(fewest: int, most: int) -> str:
        return " ".join(draw.choices(WORDS, k=draw.randint(fewest, most)))

    with path.open("w") as file:
        for _ in range(count):
            prompt, response = words(10, 50), words(20, 100)
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            row = {"messages": messages} if shape == "messages" else {"prompt": prompt, "response": response}
            file.write(json.dumps(row) + "\n")


def measure(recipe: Path, cache: Path) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    command = [sys.executable, "-m", "llmft", "data", str(recipe)]
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, "LLMFT_CACHE": str(cache)})
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - began, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def table_row(shape: str, count: int, tokenizer: str) -> str:
    with tempfile.TemporaryDirectory() as name:
        rows, recipe, cache = Path(name, "rows.jsonl"), Path(name, "recipe.yaml"), Path(name, "cache")
        write_rows(rows, count, shape)
        keys = {"model": {"pretrained_model_name_or_path": tokenizer}, "train_loader": {"dataset": {"path": str(rows)}}}
        recipe.write_text(json.dumps(keys))
        (first, memory), (second, _) = measure(recipe, cache), measure(recipe, cache)
        sizes = rows.stat().st_size, sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    file_size, cache_size = (f"{size / 2**20:,.0f} MiB" for size in sizes)
    return f"| {shape} | {count:,} | {file_size} | {first:.1f} s | {memory:,.0f} MiB | {second:.1f} s | {cache_size} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    print("| Shape | Rows | File | First start | Peak memory | Second start | Cache |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for shape in ("prompt/response", "messages"):
        for count in (1, *arguments.rows):
            print(table_row(shape, count, arguments.tokenizer), flush=True)


if __name__ == "__main__":
    main()
