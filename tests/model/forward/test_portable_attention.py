"""No attention keeps its score matrix, and running in tiles changes no result."""

import numpy as np
import pytest
import torch

from llmft import load_recipe
from llmft.distributed.topology import Topology
from llmft.engine.packing import pack
from llmft.model.forward import portable_attention
from llmft.model.forward.portable_attention import Attention, _sdpa
from llmft.types.examples import Tokens
from llmft.types.microbatch import PackingRules
from tests.support.reference import write_recipe
from tests.support.running import build_task

LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


def attention(window=None, softcap=None, dropout=0.0):
    def visible(queries, keys):
        distance = torch.tensor(queries)[:, None] - torch.tensor(keys)
        return (distance >= 0) & (distance < (window or 10**9))

    return Attention(0.4, dropout, softcap, window, lambda keys: False, visible, bias=None)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(portable_attention, "_TILE_SCORES", {"cpu": 1})
    monkeypatch.setattr(portable_attention, "_FEWEST_TILE_QUERIES", 4)
    monkeypatch.setattr(portable_attention, "_LARGEST_KEPT_MASK", 0)


def inputs(queries, keys, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 4, queries, 8), (1, 2, keys, 8), (1, 2, keys, 8), (4,)]
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (6, None), (None, 1.5), (3, 1.5)])
@pytest.mark.parametrize(("queries", "keys"), [(19, 19), (10, 23), (1, 9)])
def test_tiles_give_what_the_definition_gives(small_tiles, queries, keys, window, softcap, has_sinks):
    query, key, value, sinks = leaves = inputs(queries, keys)
    rule = attention(window, softcap)
    found = rule(query, key, value, sinks if has_sinks else None)

    scores = 0.4 * query @ key.repeat_interleave(2, dim=1).mT
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    weights = scores.exp() * rule.visible(range(keys - queries, keys), range(keys))
    total = weights.sum(-1, keepdim=True) + has_sinks * sinks.exp()[:, None, None]
    expected = weights / total @ value.repeat_interleave(2, dim=1)
    results = [(x, torch.autograd.grad(x.sin().sum(), leaves[: 3 + has_sinks])) for x in (found, expected)]
    torch.testing.assert_close(*results)


def test_backward_drops_the_scores_that_forward_dropped(small_tiles):
    """The output is linear in the values, so their gradient must give it back."""
    query, key, value, _ = inputs(19, 19)
    torch.manual_seed(0)
    output = attention(dropout=0.5)(query, key, value, None)
    (gradient,) = torch.autograd.grad(output.sum(), value)
    torch.testing.assert_close((gradient * value).sum(), output.sum())
    assert not torch.allclose(output, attention()(query, key, value, None), atol=0.1)


class NotOnCpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("visible", [None, torch.ones(7, 7, dtype=torch.bool).tril().triu(-2)], ids=["all", "window"])
def test_repeated_heads_as_on_a_gpu_equal_grouped_ones(visible):
    query, key, value, _ = inputs(7, 7)
    found = _sdpa(query.as_subclass(NotOnCpu), key, value, visible, 0.0, 0.3)
    torch.testing.assert_close(found.as_subclass(torch.Tensor), _sdpa(query, key, value, visible, 0.0, 0.3))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {}),
        ("gpt_oss", {}),
        ("mistral", {}),
        ("llama", {"attention_dropout": 0.1}),
        ("deepseek_v3", {**LATENT, "num_key_value_heads": 4}),
        ("bloom", {}),
    ],
    ids=["soft cap", "sinks", "window", "dropout", "narrower values", "padded rows"],
)
def test_what_a_block_keeps_grows_linearly_with_the_length(tiny, family, settings):
    def kept_bytes(scorer, length):
        sequence, storages = Tokens(np.arange(length, dtype=np.int32) % 200, np.arange(length) > 0), {}
        microbatch = pack([(sequence,)], [0], PackingRules(packed=scorer.shortcuts.packs))

        def note(tensor):
            if tensor.shape[1:] != (1, length - 1, length - 1) or scorer.shortcuts.packs:  # the model's one mask
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            scorer(microbatch)
        return sum(storage.nbytes() for storage in storages.values())

    with build_task(load_recipe(write_recipe(tiny(family, **settings), None)), Topology()) as task:
        short, long = (kept_bytes(task.engine.scorer, length) for length in (600, 2400))
    assert long < 4.1 * short
