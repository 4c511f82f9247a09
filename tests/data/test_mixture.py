import random
import re
from fractions import Fraction

import numpy as np
import pytest

from llmft.data.mixture import Component, Mixture
from llmft.data.order import StepOrder
from llmft.data.preparation import prepare_data
from llmft.data.store.builder import StoreBuilder
from llmft.errors import RecipeError
from tests.data.support import prepare, recipe_for, shown, told
from tests.support.models import tiny_tokenizer
from tests.support.running import write_jsonl


def random_mixture(draw, is_weighted=True):
    sizes = [draw.randint(1, 40) for _ in range(draw.randint(1, 12))]
    weights = [draw.choice([1, 3, 0.1, draw.random(), draw.uniform(0, 50)]) for _ in sizes] if is_weighted else sizes
    parts = enumerate(zip(sizes, weights, strict=True))
    return Mixture(tuple(Component(str(at), size, Fraction(str(weight)), 5) for at, (size, weight) in parts))


def test_every_start_of_the_order_keeps_the_shares_and_no_example_repeats_early():
    draw = random.Random(0)
    for _ in range(100):
        mixture = random_mixture(draw)
        total = int(mixture.starts[-1])
        epoch_size = draw.choice([total, draw.randint(1, total)])  # as drop_last shortens it
        order = StepOrder(np.ones(total), draw.randint(1, 30), epoch_size, 5, mixture=mixture)
        drawn = np.concatenate([order.indices(step) for step in range(5 * order.steps_per_epoch)])
        for start, component, share in zip(mixture.starts, mixture.components, mixture.shares, strict=False):
            is_own = (start <= drawn) & (drawn < start + component.size)
            assert np.abs(np.cumsum(is_own) - float(share) * np.arange(1, len(drawn) + 1)).max() < 2
            for cycle in np.split(drawn[is_own], range(component.size, is_own.sum(), component.size)):
                assert len(set(cycle)) == len(cycle)


def test_without_weights_an_epoch_has_every_row_once():
    draw = random.Random(1)
    for _ in range(50):
        mixture = random_mixture(draw, is_weighted=False)
        total = int(mixture.starts[-1])
        assert sorted(mixture.draws(draw.randrange(1000) * total, total)) == list(range(total))


def test_the_order_for_a_seed_never_changes():
    """Checkpoints rely on it."""
    mixture = Mixture((Component("a", 4, Fraction(3), 17), Component("b", 2, Fraction(1), 17)))
    assert mixture.draws(0, 12).tolist() == [1, 3, 5, 2, 0, 1, 4, 0, 2, 3, 5, 2]


@pytest.fixture
def files():
    write_jsonl("a.jsonl", [{"q": f"a{number}", "r": "x"} for number in range(10)])
    write_jsonl("b.jsonl", [{"prompt": f"b{number}", "response": "y"} for number in range(6)])
    return [{"path": "a.jsonl", "columns": {"prompt": "q", "response": "r"}}, {"path": "b.jsonl"}]


def test_each_source_has_its_own_keys_and_inherits_the_rest(files):
    mix = [files[0] | {"system": "Own.", "max_examples": 4}, files[1] | {"label": "bees", "eval_fraction": 0.5}]
    data = prepare(None, mix=mix, system="Shared.", eval_fraction=0.25)
    assert [(part.label, part.size) for part in data.train.mixture.components] == [("a", 3), ("bees", 3)]
    assert {label: len(held) for label, held in data.evals.items()} == {"a": 1, "bees": 3}
    texts = [text for examples in (data.train, *data.evals.values()) for text in shown(examples)]
    found = sorted(re.search(r"(?s)system\n(\w+).*user\n(\w+)", text).groups() for text in texts)
    assert found == [("Own", f"a{n}") for n in range(4)] + [("Shared", f"b{n}") for n in range(6)]
    assert data.prompt_format.to_json() == {"kind": "chat", "system": "Shared."}
    assert told(data, "the sources differ in system")
    assert told(data, "(a): max_examples takes the first 4 of 10")


def test_the_order_follows_the_seed_and_not_the_batch_size(files):
    def order_with(**keys):
        recipe = recipe_for({"mix": [files[0] | {"weight": 1}, files[1] | {"weight": 2}]}, **keys)
        train = prepare_data(recipe, tiny_tokenizer()).train
        order = StepOrder.of(recipe, train.lengths, train.mixture)
        return np.concatenate([order.indices(step) for step in range(3 * order.steps_per_epoch)]).tolist()

    assert order_with(global_train_batch_size=3) == order_with(global_train_batch_size=8) != order_with(seed=1)


def test_only_the_source_that_changed_is_tokenised_again(files, monkeypatch):
    prepare(None, mix=files)
    written, write = [], StoreBuilder.write
    monkeypatch.setattr(StoreBuilder, "write", lambda self, *given: (written.append(given), write(self, *given)))
    write_jsonl("b.jsonl", [{"prompt": "another", "response": "row", "id": 1}])
    data = prepare(None, mix=[files[1] | {"weight": 1}, files[0] | {"weight": 2, "max_examples": 5, "label": "new"}])
    assert len(written) == 1
    assert told(data, "(b): these columns are not used: id")


def test_an_eval_loader_may_be_a_mixture(files):
    data = prepare("b.jsonl", keys={"eval_loader": {"label": "held", "dataset": {"mix": files}}})
    assert {label: len(held) for label, held in data.evals.items()} == {"held/a": 10, "held/b": 6}
    with pytest.raises(RecipeError, match=r"eval_loader.dataset.mix.0.weight has no effect"):
        prepare("b.jsonl", keys={"eval_loader": {"dataset": {"mix": [files[1] | {"weight": 2}]}}})


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"mix": []}, "mix is empty"),
        ({"mix": [{"path": "a", "weight": 1}, {"path": "b"}]}, "mix.1 has no weight"),
        ({"mix": [{"path": "a", "weight": 0}]}, "mix.0.weight"),
        ({"mix": [{"path": "a", "wieght": 1}]}, "Did you mean .*weight"),
        ({"mix": [{"label": "a"}]}, "in mix.0, give exactly one of path"),
        ({"mix": [{"path": "a", "label": "x"}, {"path": "b", "label": "x"}]}, "2 sources of mix have the label 'x'"),
        ({"mix": [{"path": "a"}], "path": "b"}, "no source of mix uses the path beside it"),
        ({"mix": [{"path": "a", "packing_ratio": 2}]}, "write it beside mix"),
        ({"mix": [{"path": "a", "mix": [{"path": "b"}]}]}, "mix.0.mix: unknown key"),
    ],
)
def test_a_mixture_that_makes_no_sense_is_refused(dataset, message):
    with pytest.raises(RecipeError, match=message):
        recipe_for(dataset)
