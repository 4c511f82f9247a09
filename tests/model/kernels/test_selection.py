"""A kernel is used only after it has passed its check, and only where it pays."""

from unittest.mock import patch

import pytest
import torch
from torch.nn import attention as torch_attention

from llmft import load_recipe
from llmft.distributed.topology import Topology
from llmft.model.kernels import FUSED, Kernel, Kernels, flash, gated_activation, onednn, rms_norm, rope, softmax
from llmft.model.kernels.self_test import try_every_kernel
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


def ignoring_the_window(*args, window_size, **options):
    return portable_varlen(*args, window_size=(-1, 0), **options)


def ignoring_the_prefix(query, key, value, query_ends, key_ends, *args, **options):
    own = torch.cat([torch.arange(7), torch.arange(14, 19)])
    return portable_varlen(query, key[own], value[own], query_ends, query_ends, *args, **options)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [(portable_varlen, [True, True]), (ignoring_the_window, [True, False]), (ignoring_the_prefix, [False, False])],
)
def test_the_check_of_flash_attention_has_a_window_and_a_shared_prefix(kernel, expected):
    with patch.object(flash, "varlen_attn", kernel):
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
    with patch.multiple(torch_attention, **registry), patch.object(flash, "varlen_attn", varlen):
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
