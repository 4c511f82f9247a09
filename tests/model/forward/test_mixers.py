"""Layers that carry state keep packed examples apart, and a leak is caught wherever it could come from."""

import functools
import inspect
from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
from transformers.models.lfm2 import modeling_lfm2 as lfm2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from llmft.engine.packing import pack
from llmft.layout.trials import prove_shortcuts
from llmft.model.forward import mixer_kernels, mixers
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.kernels import MIXERS, Kernel, Kernels
from llmft.model.probing.tiny_config import random_model
from llmft.model.probing.tiny_model import TinyModel
from llmft.parallel.blocks import recompute_in_backward
from llmft.types.examples import Tokens
from llmft.types.microbatch import PackingRules
from tests.support.published import published_config

MIXER_OF = {"Qwen3.5": "Qwen3_5GatedDeltaNet", "Granite 4 H": "GraniteMoeHybridMambaLayer", "LFM2": "Lfm2ShortConv"}


def random_sequences(seed):
    """Each starts with a random part of an earlier one, so the prefixes form a tree."""
    rng, rows = np.random.default_rng(seed), [np.zeros(0, int)]
    for _ in range(6):
        stem = rows[rng.integers(len(rows))]
        rows.append(np.concatenate([stem[: rng.integers(8, 30)], rng.integers(4, 200, rng.integers(2, 25))]))
    return [Tokens(row.astype(np.int32), np.arange(len(row)) > 0) for row in rows[1:]]


def packed_scorer(family, kernels):
    shortcuts = Shortcuts("llmft_packed", mixers=frozenset({MIXER_OF[family]}))
    model = random_model(published_config(family), False, shortcuts.attention).train()
    mixers.isolate_mixers(model, shortcuts.mixers, kernels)
    return Scorer(model, model, shortcuts, kernels)


def packed_log_probs(scorer, sequences):
    microbatch = pack([(own,) for own in sequences], range(len(sequences)), PackingRules(length_multiple=8))
    return scorer(microbatch)["log_probs"]


def plain_log_probs(model, sequences):
    rows = [torch.tensor(own.ids).long() for own in sequences]
    logits = [model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in rows]
    return torch.cat(logits).log_softmax(-1).gather(1, torch.cat([ids[1:] for ids in rows])[:, None])[:, 0]


@pytest.mark.parametrize("family", MIXER_OF)
def test_a_block_that_is_recomputed_after_another_row_gives_the_plain_gradients(family):
    scorer, plain = packed_scorer(family, Kernels()), random_model(published_config(family), False)
    for block in scorer.transformer.model.layers:
        recompute_in_backward(block)
    found = torch.cat([packed_log_probs(scorer, random_sequences(seed)) for seed in (0, 1)])  # as a pipeline runs
    expected = torch.cat([plain_log_probs(plain, random_sequences(seed)) for seed in (0, 1)])
    torch.testing.assert_close(found, expected)
    found.mean().backward()
    expected.mean().backward()
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (scorer.model, plain)]
    torch.testing.assert_close(*gradients)


def torch_function(module, name):
    called = getattr(module, name)
    if isinstance(called, torch.nn.Module):
        called = inspect.getclosurevars(type(called).forward).nonlocals["func"]
    return inspect.unwrap(called)


@pytest.fixture
def install(monkeypatch):
    """`install(module, name, kernel)` stands in for a maker's package, in the way that transformers hooks one in."""

    def put(module, name, kernel, torch_function=torch_function):
        torch_function = torch_function(module, name)

        @functools.wraps(torch_function)
        def dispatch(*args, **kwargs):
            return kernel(torch_function, *args, **kwargs)

        monkeypatch.setattr(module, name, dispatch)

    mixer_kernels._without_kernels.cache_clear()
    yield put
    mixer_kernels._without_kernels.cache_clear()


def convolution(plain, x, *args, seq_idx=None, **kwargs):
    parts = [x] if seq_idx is None else x.split(seq_idx[0].bincount().tolist(), dim=-1)
    return torch.cat([plain(part, *args, **kwargs) for part in parts], dim=-1)


def delta_rule(carried, plain, query, key, value, g, beta, cu_seqlens=None, initial_state=None, **kwargs):
    """`carried` is the share of one sequence's last state that the next starts with."""
    outputs, kwargs = [], kwargs | {"output_final_state": True}
    for start, stop in pairwise([0, query.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()):
        output, state = plain(*(x[:, start:stop] for x in (query, key, value, g, beta)), 64, initial_state, **kwargs)
        outputs.append(output)
        initial_state = carried * state
    return torch.cat(outputs, dim=1), None


@pytest.mark.parametrize(
    ("kernel", "passed"),
    [
        (functools.partial(delta_rule, 0.0), MIXERS),
        (functools.partial(delta_rule, 1e-5), {Kernel.MIXER}),  # too faint to tell from rounding
        (lambda *args, **kwargs: (delta_rule(0.0, *args, **kwargs)[0] + 0.01, None), set()),
    ],
    ids=["right", "leaks", "wrong"],
)
def test_a_makers_kernel_is_used_only_as_far_as_it_passes_its_check(install, kernel, passed):
    expected = plain_log_probs(random_model(published_config("Qwen3.5"), False), random_sequences(0))
    calls = []
    install(qwen, "causal_conv1d_fn", convolution)
    install(qwen, "torch_chunk_gated_delta_rule", lambda *args, **kwargs: calls.append(1) or kernel(*args, **kwargs))
    scorer = packed_scorer("Qwen3.5", kernels := Kernels(set(MIXERS)))
    packed_log_probs(scorer, random_sequences(0))
    assert {kernel for kernel in MIXERS if not kernels.problem_with(kernel)} == passed
    calls.clear()
    torch.testing.assert_close(packed_log_probs(scorer, random_sequences(0)), expected)
    assert min(len(calls), 2) == {2: 1, 1: 2, 0: 0}[len(passed)]  # one call for the row, several, or none

    calls.clear()
    packed_log_probs(packed_scorer("Qwen3.5", Kernels()), random_sequences(0))
    assert not calls  # `kernels: portable`


def test_the_kernel_that_would_bypass_mambas_adapter_is_never_called(install):
    install(granite, "mamba2_split_conv1d_scan_combined", lambda *args, **kwargs: pytest.fail("it was called"))
    scorer = packed_scorer("Granite 4 H", Kernels(set(MIXERS)))
    packed_log_probs(scorer, random_sequences(0)).sum().backward()
    assert scorer.transformer.model.layers[0].mamba.out_proj.weight.grad.any()


@pytest.mark.parametrize(
    ("family", "module", "name"),
    [
        ("Qwen3.5", qwen, "torch_chunk_gated_delta_rule"),
        ("Granite 4 H", granite, "mamba2_chunk_scan"),
        ("LFM2", lfm2, "causal_conv1d_fn"),
    ],
    ids=list(MIXER_OF),
)
def test_the_trial_catches_a_planted_leak(monkeypatch, family, module, name):
    config = published_config(family)
    tiny = TinyModel.of(config, False)
    assert tiny.observed.mixers == {MIXER_OF[family]}

    # The row now goes through in one call, and nothing but the named function ignores where its sequences start.
    monkeypatch.setattr(mixer_kernels.MixerForwards, "accepts_boundaries", lambda *_: True)
    monkeypatch.setattr(mixer_kernels, "_without_kernels", lambda *_, **__: None)
    leaky = torch_function(module, name)
    monkeypatch.setattr(
        module, "causal_conv1d_fn", functools.partial(convolution, torch_function(module, "causal_conv1d_fn"))
    )
    if family == "Qwen3.5":  # without the leak, this path passes
        monkeypatch.setattr(module, name, functools.partial(delta_rule, 0.0, leaky))
        assert prove_shortcuts(config, tiny)[0].packs
    monkeypatch.setattr(module, name, leaky)
    shortcuts, notices = prove_shortcuts(config, tiny)
    assert not shortcuts.packs
    assert "cannot keep packed examples apart" in notices[0]
