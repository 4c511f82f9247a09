import os
from contextlib import closing
from itertools import islice

import pytest

from llmft.data.store import builder, workers
from llmft.errors import DataError
from tests.data.support import assistant, prepare, user


@pytest.fixture(autouse=True)
def _three_cores_and_small_batches(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 3)
    monkeypatch.setattr(builder, "_BATCH_ROWS", 4)


def test_other_processes_do_the_work_in_order():
    results = list(workers.map_in_order(lambda number: (number, os.getpid()), iter(range(40))))
    assert [number for number, _ in results] == list(range(40))
    assert results[-1][1] != os.getpid()


def test_it_reads_only_a_little_ahead():
    batches = iter(range(1000))
    with closing(workers.map_in_order(abs, batches)) as results:
        assert list(islice(results, 20)) == list(range(20))
        assert next(batches) < 40


def test_the_number_of_cores_changes_neither_tokens_nor_notices_nor_errors(monkeypatch, tmp_path):
    rows = [{"messages": [user(f"q{number}"), assistant("a" * (number % 23))]} for number in range(90)]
    rows[41] = {"messages": [user("q"), {"role": "tool", "content": "r"}, {"role": "robot", "content": "a"}]}
    rows[70] = {"messages": 3}
    outcomes = []
    for cores in (3, 1):
        monkeypatch.setattr(workers, "usable_cores", lambda cores=cores: cores)
        monkeypatch.setenv("LLMFT_CACHE", str(tmp_path / str(cores)))
        data = prepare(rows, max_seq_len=40, overlong="truncate", skip_bad_rows=True)
        outcomes.append((data.train.fingerprint, data.train.summary(), data.notices, data.train.place(80)))
        with pytest.raises(DataError, match="line 42"):
            prepare(rows)
    assert outcomes[0] == outcomes[1]


def test_a_worker_that_dies_is_an_error_and_no_hang():
    with pytest.raises(DataError, match="was killed"):
        list(workers.map_in_order(lambda number: number < 9 or os._exit(1), iter(range(20))))
