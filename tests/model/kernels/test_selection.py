"""A kernel is used only after it has passed its check, and only where it pays."""

import random
from functools import partial
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from torch.nn import attention as torch_attention

from llmft import load_recipe
from llmft.distributed.topology import Topology
from llmft.engine.packing import pack, places_of_sequences
from llmft.model.kernels import (
    FUSED,
    Kernel,
    Kernels,
    cpu_attention,
    flash,
    gated_activation,
    onednn,
    rms_norm,
    rope,
    softmax,
)
from llmft.model.kernels.grouped_matmul import grouped_matmul
from llmft.model.kernels.self_test import try_every_kernel
from llmft.model.kernels.toolkit import fused
from llmft.types.examples import Tokens
from llmft.types.microbatch import PackingRules
from tests.support.reference import write_recipe
from tests.support.running import build_task
from tests.support.stand_ins import gpu_attention_on_a_cpu, portable_varlen

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("module", "function", "kernel"),
    [
        (rms_norm, "_rms_norm_gradient", Kernel.RMS_NORM),
        (rope, "_rope_gradient", Kernel.ROPE),
        (softmax, "_fused_overwrite_with_gradient", Kernel.SOFTMAX),
        (softmax, "_fused_label_log_probs", Kernel.SOFTMAX),
        (gated_activation, "_gated_activation", Kernel.GATED_ACTIVATION),
    ],
)
def test_a_kernel_that_is_off_by_a_twentieth_is_left_out_with_a_notice(module, function, kernel, dtype, capsys):
    kernels, right = Kernels(set(FUSED)), getattr(module, function)

    def wrong(*args):
        result = right(*args)
        if isinstance(result, tuple):
            return result[0], result[1] * 1.05
        return args[0].mul_(1.05) if result is None else result * 1.05

    with patch.object(module, function, wrong), torch.compiler.set_stance("force_eager"):
        try_every_kernel(kernels, CPU, dtype)
    assert {tried for (tried, _), problem in kernels.problems.items() if problem} == {kernel}
    assert capsys.readouterr().err.count(f"notice: {kernel} is not used") == 1


def test_running_out_of_memory_is_not_held_against_a_kernel():
    kernels = Kernels({Kernel.FLASH})

    def runs_out():
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        kernels.allows(Kernel.FLASH, (), runs_out)
    assert kernels.allows(Kernel.FLASH, (), lambda: None)


def test_a_check_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    with torch.compiler.set_stance("force_eager"), gpu_attention_on_a_cpu():
        try_every_kernel(kernels := Kernels({*FUSED, Kernel.FLASH, Kernel.GROUPED_MATMUL}), CPU, torch.bfloat16)
    assert list(kernels.problems.values()) == [None] * 7
    assert torch.equal(torch.get_rng_state(), before)


def is_usable(kernels, has_window=False):
    query, key = torch.empty(1, 8, 64, dtype=torch.bfloat16), torch.empty(1, 2, 64, dtype=torch.bfloat16)
    return flash.is_usable(kernels, query, key, key, has_window)


def ignoring_the_window(*args, window, scale):
    return portable_varlen(*args, None, scale)


def ignoring_the_prefix(query, key, value, runs, **options):
    own = torch.cat([torch.arange(7), torch.arange(14, 19)])
    return portable_varlen(query, key[own], value[own], runs._replace(key_ends=runs.query_ends), **options)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [(portable_varlen, [True, True]), (ignoring_the_window, [True, False]), (ignoring_the_prefix, [False, False])],
)
def test_the_check_of_flash_attention_has_a_window_and_a_shared_prefix(kernel, expected):
    with patch.object(flash, "flash_attention", kernel):
        assert [is_usable(Kernels({Kernel.FLASH}), has_window) for has_window in (False, True)] == expected


def test_the_fastest_flash_attention_that_passes_is_the_one_that_runs():
    active = [None]

    def varlen(*args, **options):
        if active[0] == "FA4":
            raise RuntimeError("FA4 requires compute capability 9.0 or 10.0")
        return (ignoring_the_window if active[0] == "FA3" else portable_varlen)(*args, **options)

    registry = {
        "activate_flash_attention_impl": lambda name: active.__setitem__(0, name),
        "restore_flash_attention_impl": lambda: active.__setitem__(0, None),
        "current_flash_attention_impl": lambda: active[0],
    }
    kernels = Kernels({Kernel.FLASH_4, Kernel.FLASH_3, Kernel.FLASH})
    with patch.multiple(torch_attention, **registry), patch.object(flash, "flash_attention", varlen):
        assert is_usable(kernels) and active == ["FA3"]
        assert is_usable(kernels, has_window=True) and active == [None]
        assert is_usable(kernels) and active == [None]
    assert "compute capability" in kernels.problem_with(Kernel.FLASH_4)


def test_newer_flash_attention_is_offered_where_it_is_installed(tmp_path, monkeypatch):
    newer = {Kernel.FLASH_3, Kernel.FLASH_4}
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    for name in ("flash_attn_interface.py", "flash_attn/__init__.py", "flash_attn/cute/__init__.py"):
        (tmp_path / name).write_text("raise ImportError('it is only looked for')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))  # a CUDA build would ask a driver
    assert Kernels.for_device(torch.device("cuda")).enabled >= newer
    assert not Kernels.for_device(CPU).enabled & newer


@pytest.mark.parametrize(
    ("maker", "capability", "expected"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_onednn_is_used_only_where_mkl_leaves_avx512_unused(maker, capability, expected):
    with (
        patch.object(onednn, "Path", **{"return_value.read_text.return_value": f"vendor_id: {maker}"}),
        patch.object(torch.backends.cpu, "get_cpu_capability", return_value=capability),
        patch.object(torch.backends.mkldnn, "is_available", return_value=True),
    ):
        assert onednn.is_faster_here.__wrapped__() == expected


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("transposed", [(), (0,), (1,), (0, 1)])
def test_onednns_private_operator_is_a_plain_matmul(transposed):
    torch.manual_seed(0)
    x, weight = (torch.randn(160, n).T if i in transposed else torch.randn(n, 160) for i, n in enumerate((150, 190)))
    low_rank, up, kernels = torch.randn(150, 4), torch.randn(190, 4), Kernels({Kernel.ONEDNN})
    found = kernels.linear(x, weight), kernels.sum_of_linears(x, weight, low_rank, up)
    torch.testing.assert_close(found, (x @ weight.T, x @ weight.T + low_rank @ up.T), atol=1e-4, rtol=0)
    assert list(kernels.problems.values()) == [None]


@pytest.mark.parametrize(
    ("settings", "override", "fuses"),
    [
        ({}, "kernels=auto", False),
        ({"hidden_size": 4096}, "kernels=auto", True),
        ({"hidden_size": 4096}, "kernels=portable", False),
    ],
)
def test_a_cpu_fuses_all_but_toy_models_unless_the_recipe_says_portable(tiny, settings, override, fuses):
    recipe = write_recipe(tiny(head_dim=8, **settings))
    with build_task(load_recipe(recipe, [override]), Topology()) as task:
        scorer = task.engine.scorer
    assert (scorer.kernels.enabled >= FUSED) == ("forward" in vars(scorer.transformer.model.norm)) == fuses
    assert not (scorer.kernels.enabled and "portable" in override)


def test_heads_too_wide_for_any_flash_attention_cost_the_other_layers_nothing():
    kernels, wide = Kernels({Kernel.FLASH_3}), torch.empty(1, 2, 512, dtype=torch.bfloat16)
    assert not flash.is_usable(kernels, wide, wide, wide, has_window=False)
    assert kernels.enabled == {Kernel.FLASH_3}


def test_an_expert_without_rows_gets_a_zero_gradient_whatever_the_kernel_leaves_there():
    def leaving_old_values(rows, weights, offs):
        weights = weights.clone()
        weights.register_hook(lambda grad: grad.index_fill(0, torch.tensor([1]), torch.nan))
        return torch.cat([rows[: offs[0]] @ weights[0], rows[offs[1] :] @ weights[2]])

    kernels, weights = Kernels({Kernel.GROUPED_MATMUL}), torch.ones(3, 8, 8, requires_grad=True)
    with patch.object(torch.nn.functional, "grouped_mm", leaving_old_values):
        grouped_matmul(kernels, torch.ones(5, 8), weights, torch.tensor([2, 2, 5])).sum().backward()
    assert list(kernels.problems.values()) == [None]
    assert weights.grad[:, 0, 0].tolist() == [2, 0, 3]


def scaled_rows(rows: torch.Tensor, scales: torch.Tensor, offset: float) -> tuple[torch.Tensor, torch.Tensor]:
    return rows * scales + offset, rows.sum(1)


def test_a_fused_kernel_goes_through_the_compiler_only_once_for_each_shape():
    kernel = fused(scaled_rows)
    with patch("torch._inductor.compile", lambda graph, *_: graph.forward):
        kernel._compiled = slow_way = Mock(side_effect=kernel._compiled)
        for rows, offset in [(5, 1.0), (5, 1.0), (9, 1.0), (5, 2.0), (9, 1.0), (5, 2.0)]:
            arguments = torch.randn(rows, 4), torch.randn(rows, 1), offset
            torch.testing.assert_close(kernel(*arguments), scaled_rows(*arguments))
    assert slow_way.call_count == 3


@pytest.mark.parametrize("seed", range(10))
def test_attention_over_any_prefix_tree_on_a_cpu_is_that_of_each_sequence_alone(seed):
    rng = random.Random(seed)
    runs = [[letter] * rng.randint(8, 12) for letter in range(3)]
    texts = [[token for run in rng.choices(runs, k=rng.randint(1, 3)) for token in run] for _ in range(6)]
    asking = [Tokens(np.array([*text, 0], np.int32), np.arange(len(text) + 1) == len(text)) for text in texts]
    microbatch = pack([(tokens,) for tokens in asking], range(6), PackingRules())
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, microbatch.input_ids.numel(), 8, requires_grad=True) for heads in (4, 2, 2)]
    together = cpu_attention.attention(*inputs, microbatch.segments, 0.3).transpose(1, 2)
    places = places_of_sequences(microbatch)
    assert [microbatch.input_ids[0, own].tolist() for own in places] == texts

    def results(attend):
        output = torch.cat([attend(own) for own in places], dim=2)
        return output, torch.autograd.grad(output.sin().sum(), inputs)

    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=0.3, enable_gqa=True)
    expected = results(lambda own: attend(*(x[:, :, own] for x in inputs)))
    torch.testing.assert_close(results(lambda own: together[:, :, own]), expected)
