"""The code that only a GPU reaches, run on a CPU: stand-ins report the memory and play the flash kernel."""

from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from llmft import device
from llmft.model import kernels
from tests.support.reference import LORA, assert_parity
from tests.support.running import command_line
from tests.test_parity import LAYOUTS

GIB = 2**30


def portable_varlen(query, key, value, query_ends, key_ends, max_q, max_k, *, scale, aligns_ends=True, **options):
    """What torch documents for `varlen_attn` with a causal window."""
    assert options == {"window_size": (-1, 0), "enable_gqa": True}
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    assert query_ends.diff().max() <= max_q and key_ends.diff().max() <= max_k
    outputs = []
    for own, seen in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        q, k, v = (x[slice(*run)].transpose(0, 1) for x, run in ((query, own), (key, seen), (value, seen)))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril((k.shape[1] - q.shape[1]) * aligns_ends)
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def command_as_on_a_gpu(*arguments):
    """With room to spare, so that the microbatch grows and the base stays gathered."""
    with (
        patch.multiple(device, dedicated_memory=lambda _: 80 * GIB, restart_peak_memory=lambda _: 0),
        patch.object(device, "peak_memory", side_effect=range(GIB, 60 * GIB, GIB)) as trials,
        patch.object(kernels, "has_flash_attention", return_value=True),
        patch.object(kernels, "varlen_attn", side_effect=portable_varlen) as kernel,
        pytest.raises(SystemExit) as ending,
    ):
        command_line(*arguments)
    assert ending.value.code == 0 and trials.called and kernel.called


@pytest.mark.parametrize(
    ("layout", "lora"), [("one", LORA), ("ddp", None), ("fsdp3", LORA), ("fsdp-tp-sp", None), ("pp-fsdp", LORA)]
)
def test_trial_microbatches_and_the_flash_layout_leave_the_result_alone(tiny, layout, lora):
    ranks, *overrides = LAYOUTS[layout]
    overrides.append("device_train_microbatch_size=auto")
    result = assert_parity(tiny(), lora, *overrides, ranks=ranks, command=command_as_on_a_gpu)
    assert ("base kept gathered" in result.stdout) == ("fsdp" in layout and lora is not None)


@pytest.mark.parametrize("aligns_ends", [True, False])
def test_the_start_up_check_catches_a_kernel_that_ignores_the_shared_prefix(aligns_ends):
    def kernel(*args, **options):
        return portable_varlen(*args, **options, aligns_ends=aligns_ends)

    with patch.object(kernels, "varlen_attn", kernel):
        assert kernels._flash_matches(torch.device("cpu"), torch.bfloat16, 8, 2, 64) == aligns_ends


class NotOnCpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("visible", [None, torch.ones(7, 7, dtype=torch.bool).tril().triu(-2)], ids=["all", "window"])
def test_attention_with_repeated_heads_equals_attention_with_grouped_ones(visible):
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, heads, 7, 8, generator=generator) for heads in (6, 2, 2))
    found = kernels.attention(query.as_subclass(NotOnCpu), key, value, visible, 0.0, 0.3)
    torch.testing.assert_close(found.as_subclass(torch.Tensor), kernels.attention(query, key, value, visible, 0.0, 0.3))
