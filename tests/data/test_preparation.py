"""The cache, the eval sets, and what an `ExampleSet` reports."""

import os
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from llmft.data.preparation import prepare_data
from llmft.data.store.builder import StoreBuilder
from llmft.data.store.example_set import ExampleWriter
from llmft.distributed.agreement import on_first_of_node
from llmft.distributed.topology import Topology
from llmft.errors import DataError, RecipeError, StorageError
from tests.data.support import prepare, recipe_for, shown, told
from tests.support.models import CHATML, tiny_tokenizer
from tests.support.running import on_ranks, write_jsonl

ROWS = [{"prompt": f"Q{number}", "response": chr(ord("a") + number) * 3, "id": number} for number in range(20)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


def test_a_second_start_skips_the_work_and_says_the_same(monkeypatch):
    first = prepare(ROWS, max_seq_len=6, overlong="truncate")
    monkeypatch.delattr(StoreBuilder, "write")
    second = prepare(ROWS, max_seq_len=6, overlong="truncate", shuffle=False)
    assert told(first, "truncated")
    assert (second.notices, second.train.summary()) == (first.notices, first.train.summary())
    assert shown(second.train) == shown(first.train)


def test_the_cache_is_never_stale():
    path = write_jsonl("a.jsonl", ROWS)
    with_word = tiny_tokenizer()
    with_word.add_tokens(["aaa"])
    results = [
        prepare(path, chat=True),
        prepare(path, with_word, chat=True),
        prepare(path, tiny_tokenizer("Hi " + CHATML), chat=True),
        prepare(path, keys={"max_seq_len": 24}, chat=True, overlong="truncate"),
        prepare(path, chat=True, target_prompts="all"),
        prepare(path, system="S"),
        prepare(path),
    ]
    before = path.stat()
    path.write_text(path.read_text().replace("aaa", "aab"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    results.append(prepare(path, chat=True))
    assert len({data.train.fingerprint for data in results}) == len(results)


def test_the_fingerprint_depends_on_the_examples_alone():
    Path("b.csv").write_text("Response;Prompt\n" + "".join(f"{row['response']};{row['prompt']}\n" for row in ROWS))
    assert (
        prepare("b.csv").train.fingerprint == prepare(ROWS).train.fingerprint != prepare(ROWS[::-1]).train.fingerprint
    )


@pytest.mark.parametrize("name", ["ids", "is_target", "sequence_ends", "description.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:8], lambda data: data[:8] + bytes(len(data) - 8)])
def test_a_damaged_entry_is_made_again(cache, capsys, name, damage):
    expected = shown(prepare(ROWS).train)
    (path,) = cache.glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    assert shown(prepare(ROWS).train) == expected
    assert "is damaged, so the data is tokenised again" in capsys.readouterr().err


def test_an_example_knows_its_line_after_others_were_left_out_or_held_out():
    rows = [{"prompt": f"line {line}", "response": "" if line == 2 else "a"} for line in range(1, 9)]
    data = prepare(rows, eval_fraction=0.3)
    for examples in (data.train, data.evals["eval"]):
        for index, text in enumerate(shown(examples)):
            assert examples.place(index) == f"rows.jsonl, {text.removeprefix('<s>').partition('⟦')[0]}"


def test_a_failed_write_leaves_no_entry(cache, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(ExampleWriter, "finish", fill_the_disk)
    with pytest.raises(StorageError, match=r"No space left.*LLMFT_CACHE"):
        prepare(ROWS)
    assert not [path for path in cache.iterdir() if path.is_dir()]


def test_entries_that_no_start_has_used_for_a_month_are_removed(cache):
    def entries():
        return {path for path in cache.iterdir() if path.is_dir()}

    prepare(ROWS, chat=True)
    (unused,) = entries()
    prepare(ROWS)
    (cache / "the-users-own").mkdir()
    before = entries()
    for path in cache.iterdir():
        os.utime(path, (0, time.time() - 31 * 24 * 3600))
    prepare(ROWS)
    assert entries() == before - {unused}


def prepare_on_two_nodes():
    """Of two ranks each, with a cache of their own."""
    rank = int(os.environ["RANK"])
    os.environ |= {"LOCAL_RANK": str(rank % 2), "LOCAL_WORLD_SIZE": "2", "LLMFT_CACHE": f"cache-{rank // 2}"}
    recipe = recipe_for({"path": "a.jsonl", "preprocessing_fn": "note_rank:shape", "eval_fraction": 0.1})
    once_per_node = partial(on_first_of_node, Topology.join(recipe.layout))
    print(prepare_data(recipe, tiny_tokenizer(), None, once_per_node).train.fingerprint, flush=True)


def test_one_rank_of_each_node_reads_the_data_for_all():
    write_jsonl("a.jsonl", ROWS)
    Path("note_rank.py").write_text(
        "import os\ndef shape(row):\n    open('read-by-' + os.environ['RANK'], 'w').close()\n    return row\n"
    )
    fingerprints = re.findall("[0-9a-f]{64}", on_ranks(prepare_on_two_nodes, ranks=4).ok().stdout)
    assert fingerprints == [prepare("a.jsonl", eval_fraction=0.1, chat=None).train.fingerprint] * 4
    assert sorted(path.name for path in Path().glob("read-by-*")) == ["read-by-0", "read-by-2"]


def test_batches_lose_and_reorder_nothing():
    rows = [{"text": f"row {number}"} for number in range(2500)]
    assert shown(prepare(rows).train) == [f"<s>⟦{row['text']}</s>⟧" for row in rows]


def test_eval_fraction_parts_the_rows_by_the_seed():
    everything = shown(prepare(ROWS).train)
    data, again, other = (prepare(ROWS, keys={"seed": seed}, eval_fraction=0.2) for seed in (1, 1, 2))
    held_out = shown(data.evals["eval"])
    assert len(held_out) == 4
    assert shown(data.train) == [text for text in everything if text not in held_out]
    assert held_out == shown(again.evals["eval"]) != shown(other.evals["eval"])
    for examples in (data.train, data.evals["eval"]):
        sequences = [examples[index][0] for index in range(len(examples))]
        assert examples.used_token_ids.tolist() == np.unique(np.concatenate([t.ids for t in sequences])).tolist()
        assert examples.lengths.tolist() == [len(tokens.ids) for tokens in sequences]
        assert examples.target_counts.tolist() == [4] * len(examples)


def test_eval_fraction_leaves_something_on_each_side():
    assert len(prepare(ROWS, eval_fraction=0.001).evals["eval"]) == 1
    with pytest.raises(DataError, match="leaves none to train on"):
        prepare(ROWS[:1], eval_fraction=0.1)


def test_eval_loaders_by_label():
    write_jsonl("seen.jsonl", ROWS[:2])
    write_jsonl("new.jsonl", [{"prompt": "N", "response": "n"}])
    loaders = [
        {"label": "seen", "dataset": {"path": "seen.jsonl"}},
        {"label": "new", "dataset": {"path": "new.jsonl", "chat": True}},
    ]
    data = prepare(ROWS, keys={"eval_loader": loaders})
    assert {label: len(examples) for label, examples in data.evals.items()} == {"seen": 2, "new": 1}
    assert told(data, "seen data: 2 of its 2 examples are also in the training data")
    assert told(data, "new data: its rows are formatted as chat, but the training rows as plain")
    assert prepare(ROWS).evals == {}


def test_token_ids_in_the_recipe_must_be_the_tokenizers():
    assert len(prepare(ROWS, eos_token_id=1, bos_token_id=0).train) == 20
    with pytest.raises(RecipeError, match="eos_token_id is 2, but the tokenizer's is 1"):
        prepare(ROWS, eos_token_id=2)
