"""Input past a stated limit is refused, in little memory. Below the limits, no work is repeated."""

import io
import json
import resource
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import psutil
import pytest

from llmft.config.durations import Duration
from llmft.data import order
from llmft.data.order import StepOrder
from tests.support.reference import write_recipe
from tests.support.running import command_line, on_ranks


def with_little_to_spare(*arguments):
    """The kernel ends the command if it takes 2 GiB more, or 30 seconds of the processor."""
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    command_line(*arguments)


def workbook(path, cell_range):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in (["prompt", "response"], ["a", "b"]):
        book.active.append(row)
    book.active.merge_cells("D1:E2")
    book.save(content)
    with zipfile.ZipFile(content) as small, zipfile.ZipFile(path, "w") as large:
        for name in small.namelist():
            large.writestr(name, small.read(name).replace(b"D1:E2", cell_range))


def diagonal_workbook(path):
    book = openpyxl.Workbook()
    for at in range(1, 5000):
        book.active.cell(at, at, "a")
    book.save(path)


COLUMNS = ["prompt", "response", *(f"c{index}" for index in range(100_000))]
FILES = {
    "wide.csv": (lambda path: Path(path).write_text(f"{','.join(COLUMNS)}\n" * 3), "16,384 columns"),
    "titled.csv": (lambda path: Path(path).write_text("Title\n" + f"{','.join(COLUMNS)}\n" * 3), "16,384 columns"),
    "wide.jsonl": (lambda path: Path(path).write_text(json.dumps(dict.fromkeys(COLUMNS, "a"))), "16,384 columns"),
    "merged.xlsx": (lambda path: workbook(path, b"D1:XFD1048576"), "200,000 merged"),
    "sparse.xlsx": (diagonal_workbook, "20,000,000 cells"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file(tiny, name):
    write, limit = FILES[name]
    write(name)
    on_ranks(with_little_to_spare, "data", write_recipe(tiny()), f"train_loader.dataset.path={name}").refused(
        name, limit
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["max_duration=1e15tok"], "max_duration: 1000000000000000tok is over 1,000,000,000 steps"),
        (["max_duration=1e300ep"], "is over 1,000,000,000 steps"),
        (["max_duration=1e15tok", "train_loader.drop_last=true"], "max_duration: 1,000,000,000,000,000 tokens"),
    ],
)
def test_a_duration(tiny, overrides, message):
    on_ranks(with_little_to_spare, "train", write_recipe(tiny()), *overrides).refused(message)


def test_an_interval_of_any_length_is_taken(tiny):
    overrides = ["save_interval=1e15tok", "train_loader.drop_last=true", "max_duration=1ba"]
    assert "Finished at step 1" in on_ranks(with_little_to_spare, "train", write_recipe(tiny()), *overrides).ok().stdout


def test_tokens_are_counted_as_the_steps_would_count_them():
    rng = np.random.default_rng(0)
    steps = StepOrder(rng.integers(1, 9, 11), step_size=4, epoch_size=11, seed=3)
    seen = np.cumsum([steps.lengths[steps.indices(step)].sum() for step in range(30)])
    for tokens in range(1, seen[-1] + 1):
        assert steps.steps_in(Duration(tokens, "tok")) == np.searchsorted(seen, tokens) + 1


def test_each_adapter_shuffles_once_an_epoch(monkeypatch):
    shuffles, shuffled = [], order.shuffled
    monkeypatch.setattr(order, "shuffled", lambda *seeds, runs: shuffles.append(seeds) or shuffled(*seeds, runs=runs))
    adapters = [StepOrder(np.ones(100), step_size=4, epoch_size=100, seed=seed) for seed in range(8)]
    for step in range(10):
        for adapter in adapters:
            adapter.indices(step)
    assert len(shuffles) == 8
