"""Takes a tiny model on a CPU down the branches that size and device would otherwise decide against."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

from llmft.distributed import compat, device
from llmft.io import console
from llmft.model.kernels import FUSED, Kernel, Kernels, flash, flex
from tests.support.running import command_line

GIB = 2**30


def portable_varlen(query, key, value, query_ends, key_ends, max_q, max_k, *, scale, window_size, **options):
    """What torch documents for `varlen_attn`: each run's last query lines up with its last key."""
    assert options == compat.GROUPED_HEADS and window_size[1] == 0
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    assert query_ends.diff().max() <= max_q and key_ends.diff().max() <= max_k
    outputs, queries, keys = [], query_ends.diff().tolist(), key_ends.diff().tolist()
    for run in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        q, k, v = (x.transpose(0, 1) for x in run)
        shift = k.shape[1] - q.shape[1]
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(shift)
        if window_size[0] >= 0:
            mask = mask.triu(shift - window_size[0])
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@contextmanager
def gpu_attention_on_a_cpu():
    """Flash attention is played by `portable_varlen`. FlexAttention is torch's own, uncompiled, as a CPU needs."""
    with (
        patch.object(flash, "takes", return_value=True),
        patch.object(flash, "varlen_attn", side_effect=portable_varlen) as varlen,
        patch.object(flex, "_compiled", side_effect=lambda: flex._attend) as flexible,
        patch.object(flex, "BLOCK", 16),
        patch.object(flex_attention, "_validate_device"),
    ):
        yield varlen, flexible


def run_with(kernels, *arguments):
    with patch.object(Kernels, "for_device", return_value=kernels), pytest.raises(SystemExit) as ending:
        command_line(*arguments)
    assert ending.value.code == 0
    assert not any(kernels.problems.values()), kernels.problems
    print(f"kernels used: {sorted({kernel.name for kernel, _ in kernels.problems})}")


def command_as_on_a_gpu(*arguments):
    """With room to spare, so that the microbatch grows, nothing is recomputed and the base stays gathered."""
    with (
        patch.multiple(device, dedicated_memory=lambda _: 80 * GIB, restart_peak_memory=lambda _: 0),
        patch.object(device, "peak_memory", side_effect=range(GIB, 60 * GIB, GIB)) as trials,
        gpu_attention_on_a_cpu() as (varlen, flexible),
    ):
        run_with(Kernels({Kernel.FLASH, Kernel.FLEX, Kernel.GROUPED_MATMUL}), *arguments)
    assert trials.called and (varlen.called or flexible.called)


def command_with_fused_kernels(*arguments):
    """Only the first rank compiles them. A fault in its kernels reaches the gradients of all."""
    with torch.compiler.set_stance("default" if console.is_first_rank() else "force_eager"):
        run_with(Kernels(set(FUSED)), *arguments)


def command_with_uncompiled_fused_kernels(*arguments):
    """The same formulas and the same wiring, without the time that compiling takes."""
    with torch.compiler.set_stance("force_eager"):
        run_with(Kernels(set(FUSED)), *arguments)
