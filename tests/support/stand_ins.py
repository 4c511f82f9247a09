"""Takes a tiny model on a CPU down the branches that size and device would otherwise decide against."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention

from llmft.distributed import device
from llmft.io import console
from llmft.model.kernels import FUSED, Kernel, Kernels, cudnn, flash, flex, graphs, slot_flash
from tests.support.running import command_line

GIB = 2**30


def portable_varlen(query, key, value, runs, window, scale):
    """What FlashAttention documents for runs of varying length: each one's last query lines up with its last key."""
    query_ends, key_ends, max_q, max_k = runs
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    assert query_ends.diff().max() <= max_q and key_ends.diff().max() <= max_k
    outputs, queries, keys = [], query_ends.diff().tolist(), key_ends.diff().tolist()
    for run in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        q, k, v = (x.transpose(0, 1) for x in run)
        shift = k.shape[1] - q.shape[1]
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(shift)
        if window:
            mask = mask.triu(shift - window + 1)
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def portable_slot_flash(query, keys, values, reach, most_queries, most_keys, scale):
    """What FlashAttention does with `seqused_k`: a sequence's keys begin at its start, and are as many as its count."""
    assert {tensor.dtype for tensor in reach} == {torch.int32}
    assert len(reach.query_ends) == len(reach.key_starts) == len(reach.key_counts) + 1
    places = torch.arange(most_keys)
    is_used = places < reach.key_counts[:, None]
    indices = reach.key_starts[:-1, None] + places * is_used
    scores = scale * query.view(-1, most_queries, query.shape[2]) @ keys[indices, 0].mT
    scores = scores.float().masked_fill(~is_used[:, None], -torch.inf)
    output = scores.softmax(-1).to(query.dtype) @ values[indices, 0]
    return output.view(query.shape), scores.logsumexp(-1).view(1, -1)


def portable_cudnn(query, key, value, scale):
    assert query.shape[2] == cudnn.padded_length(query.shape[2])
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)


class TracingRecorder:
    """Like a CUDA graph, a trace repeats the same operators on the same tensors, without the Python around them."""

    recorded = replayed = 0

    def rehearse(self, run):
        return make_fx(lambda: run())()()  # it raises if the pass reads a value

    def record(self, run):
        TracingRecorder.recorded += 1
        trace = make_fx(lambda: run())()

        def replay():
            TracingRecorder.replayed += 1
            return trace()

        return replay


@contextmanager
def gpu_attention_on_a_cpu():
    """Flash attention is played by `portable_varlen`. FlexAttention is torch's own, uncompiled, as a CPU needs."""
    with (
        patch.object(flash, "takes", return_value=True),
        patch.object(flash, "flash_attention", side_effect=portable_varlen) as varlen,
        patch.object(flex, "_compiled", side_effect=lambda: flex._attend) as flexible,
        patch.object(flex, "BLOCK", 16),
        patch.object(slot_flash, "_kernel", portable_slot_flash),
        patch.multiple(cudnn, _kernel=portable_cudnn, SHORTEST=4),
        patch.object(graphs, "Recorder", TracingRecorder),
        patch.object(flex_attention, "_validate_device"),
    ):
        yield varlen, flexible


def gpu_kernels(*more):
    enabled = {Kernel.FLASH, Kernel.FLEX, Kernel.GROUPED_MATMUL, Kernel.SLOT_FLASH, Kernel.GRAPH, *more}
    return Kernels(enabled, stacks_adapters=True)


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
        run_with(gpu_kernels(), *arguments)
    assert trials.called and (varlen.called or flexible.called)


def command_with_fused_kernels(*arguments):
    """Only the first rank compiles them. A fault in its kernels reaches the gradients of all."""
    with torch.compiler.set_stance("default" if console.is_first_rank() else "force_eager"):
        run_with(Kernels(set(FUSED)), *arguments)


def command_with_uncompiled_fused_kernels(*arguments):
    """The same formulas and the same wiring, without the time that compiling takes."""
    with torch.compiler.set_stance("force_eager"):
        run_with(Kernels(set(FUSED)), *arguments)
