"""Seeded properties: ordering, dealing and packing never lose, repeat or alter an example."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest

from llmft.config.durations import parse_duration
from llmft.data.order import StepOrder
from llmft.distributed.topology import Degrees, Topology
from llmft.engine.batches import Batcher, deal
from llmft.engine.packing import computed_tokens
from llmft.types.examples import Example, Tokens
from llmft.types.microbatch import PackingRules

LONGEST = 60


def random_examples(rng, width=1):
    """Nested prefixes, exact duplicates, and targets anywhere, the prefixes included."""
    stems = [rng.integers(0, 5, rng.integers(0, 25)) for _ in range(3)]
    stems.append(np.concatenate([stems[0], stems[1]]))

    def sequence(stem):
        ids = np.concatenate([stem, rng.integers(0, 5, rng.integers(2, 12))]).astype(np.int32)
        is_target = rng.random(len(ids)) < 0.4
        is_target[0], is_target[rng.integers(1, len(ids))] = False, True
        return Tokens(ids, is_target)

    examples = [
        tuple(sequence(stem) for _ in range(width))
        for stem in (stems[i] for i in rng.integers(0, 4, rng.integers(1, 25)))
    ]
    return examples + examples[:1]


def contexts(microbatch):
    """For each sequence, each target with the tokens that the model sees when it predicts it."""
    ids, positions = microbatch.input_ids.flatten().tolist(), microbatch.position_ids.flatten().tolist()
    seen = {}
    if microbatch.segments is None:
        width = microbatch.input_ids.shape[1]
        seen = {at: list(range(at - at % width, at + 1)) for at in range(len(ids))}
    starts = [0, *accumulate(segment.length for segment in microbatch.segments or ())]
    for index, segment in enumerate(microbatch.segments or ()):
        before = [at for ancestor in segment.ancestors for at in range(starts[ancestor], starts[ancestor + 1])]
        seen |= {at: before + list(range(starts[index], at + 1)) for at in range(starts[index], starts[index + 1])}
    found = [[] for _ in range(microbatch.sequences)]
    for prediction, sequence in zip(microbatch.target_prediction, microbatch.target_sequence, strict=True):
        visible = seen[int(microbatch.predict_at[prediction])]
        assert [positions[at] for at in visible] == list(range(len(visible)))
        found[sequence].append([*(ids[at] for at in visible), int(microbatch.labels[prediction])])
    return found


@pytest.mark.parametrize("seed", range(60))
def test_every_target_is_trained_once_in_its_own_context(seed):
    rng = np.random.default_rng(seed)
    examples, ranks, capacity = (
        random_examples(rng, 1 + seed % 2),
        int(rng.integers(1, 6)),
        LONGEST * int(rng.integers(1, 4)),
    )
    flags = {name: bool(rng.integers(0, 3)) for name in ("packed", "shares_prefixes")}
    flags["most_examples"] = 1 if seed % 5 == 0 else None
    rules = PackingRules(**flags, length_multiple=int(rng.choice([1, 8])), pipeline_stages=1 + seed % 3)
    batchers = [Batcher(Topology(Degrees(replicate=ranks), rank), rules, capacity) for rank in range(ranks)]
    batches = [batcher.batch(list(map(Example, examples))) for batcher in batchers]

    assert len({len(batch) for batch in batches}) == 1
    trained = []
    for batch in batches:
        assert len(batch) >= rules.fewest_microbatches
        assert not rules.same_shapes or len({microbatch.input_ids.shape for microbatch in batch}) == 1
        for microbatch in batch:
            own = [examples[index] for index in microbatch.examples]
            wanted = [
                [s.ids[: at + 1].tolist() for at in np.flatnonzero(s.is_target)] for example in own for s in example
            ]
            assert contexts(microbatch) == wanted
            assert len(own) <= 1 or computed_tokens(own, rules) <= capacity
            assert len(own) <= (rules.most_examples or len(own))
            trained += microbatch.examples
    assert sorted(trained) == list(range(len(examples)))


def answer_after(prefix, length, first):
    ids = np.array([*prefix, *range(first, first + length)], np.int32)
    return (Tokens(ids, np.arange(len(ids)) > len(prefix)),)


def test_examples_with_one_prefix_go_to_one_rank():
    examples = [answer_after([index % 2] * 100, 10, 10 * index + 2) for index in range(8)]
    hands = deal(examples, 2, 1000, PackingRules())
    assert sorted(sorted(hand) for (hand,) in hands) == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert computed_tokens(examples, PackingRules()) == 2 * 100 + 8 * 9
    assert computed_tokens(examples, PackingRules(shares_prefixes=False)) == 8 * 109


def test_the_keys_that_each_example_copies_from_a_prefix_count_against_the_capacity():
    examples = [answer_after([0] * 500, 3, 3 * index + 1) for index in range(100)]
    assert len(deal(examples, 1, 1000, PackingRules())[0]) == 1
    hands = deal(examples, 1, 1000, PackingRules(shared_token_cost=0.1))[0]
    assert (len(hands), max(map(len, hands))) == (10, 10)


def test_padding_to_one_shape_stays_within_the_capacity():
    examples = [answer_after([], length, 0) for length in [101] * 2 + [6] * 40]
    batcher = Batcher(Topology(), PackingRules(packed=False, pipeline_stages=2), 200)
    microbatches = batcher.batch(list(map(Example, examples)))
    assert {microbatch.input_ids.shape for microbatch in microbatches} == {(2, 100)}


def test_ranks_are_balanced_by_tokens():
    examples = [answer_after([], length + 1, 100 * index) for index, length in enumerate([50, 40, 30, 20, 10, 10])]
    assert [
        computed_tokens([examples[i] for i in hand], PackingRules())
        for (hand,) in deal(examples, 2, 100, PackingRules())
    ] == [
        80,
        80,
    ]


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_each_example_once_even_if_the_step_size_changes(seed):
    rng = np.random.default_rng(seed)
    count, stop = int(rng.integers(1, 40)), int(rng.integers(0, 12))
    order = StepOrder(rng.integers(1, 9, count), int(rng.integers(1, 9)), count, seed)
    stop %= 3 * order.steps_per_epoch
    resumed = replace(order, step_size=int(rng.integers(1, 9)), first_step=stop, start=order.position(stop))
    steps = [order.indices(step) for step in range(stop)]
    steps += [resumed.indices(step) for step in range(stop, resumed.steps_in(parse_duration("3ep")))]
    unbroken = np.concatenate([order.indices(step) for step in range(3 * order.steps_per_epoch)])
    assert np.concatenate(steps).tolist() == unbroken.tolist()
    assert all(sorted(epoch) == list(range(count)) for epoch in unbroken.reshape(3, count).tolist())


@pytest.mark.parametrize("seed", range(20))
def test_repeated_steps_go_through_the_same_order_wherever_the_run_is_resumed(seed):
    rng = np.random.default_rng(seed)
    count, repeats = int(rng.integers(1, 20)), int(rng.integers(1, 5))
    once = StepOrder(np.ones(count), int(rng.integers(1, 9)), count, seed)
    order = replace(once, repeats=repeats)
    total = order.steps_in(parse_duration("2ep"))
    assert total == repeats * once.steps_in(parse_duration("2ep"))
    stop = int(rng.integers(0, total))
    resumed = order.resumed_at(stop, order.position(stop), order.repeats_done(stop))
    assert resumed.steps_in(parse_duration("2ep")) == total
    for step in range(stop, total):
        assert resumed.indices(step).tolist() == once.indices(step // repeats).tolist()
        assert resumed.repeats_done(step) == step % repeats


@pytest.mark.parametrize(
    ("time", "steps"), [("2ep", 6), ("7ba", 7), ("9sp", 3), ("11sp", 4), ("41tok", 2), ("101tok", 4), ("0.5dur", 4)]
)
def test_times_in_steps(time, steps):
    assert StepOrder(np.full(10, 10), 4, 10, None).steps_in(parse_duration(time), total_steps=9) == steps


def test_the_order_is_part_of_the_checkpoint_format():
    assert StepOrder(np.ones(8, np.int64), 8, 8, 17).indices(1).tolist() == [1, 5, 4, 7, 0, 6, 2, 3]


def test_a_pipeline_gets_more_microbatches_until_they_no_longer_shorten_the_step():
    def microbatches(lengths, prefix=0):
        rng = np.random.default_rng(0)
        rows = [np.concatenate([np.zeros(prefix), rng.integers(1, 999, n)]).astype(np.int32) for n in lengths]
        examples = [(Tokens(ids, np.arange(len(ids)) > 0),) for ids in rows]
        return len(deal(examples, 1, 1 << 20, PackingRules(pipeline_stages=4))[0])

    assert microbatches([2048] * 64) == 32  # it idles for 3 of 35 turns, not 3 of 11
    assert microbatches([32] * 64) == 8, "each pass has an overhead"
    assert microbatches([8192] + [512] * 63) == 8, "all are padded to the longest"
    assert microbatches([48] * 640, prefix=2000) == 8, "each repeats the prefix"
