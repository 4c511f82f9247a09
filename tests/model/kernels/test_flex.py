import numpy as np
import pytest
import torch

from llmft.engine.packing import pack
from llmft.model.forward.portable_attention import written_out
from llmft.model.kernels import flex
from llmft.types.examples import Tokens
from llmft.types.microbatch import PackingRules

CPU = torch.device("cpu")


def random_segments(seed):
    """A packed row of nested shared prefixes, several blocks long."""
    rng, sequences = np.random.default_rng(seed), []
    for _ in range(rng.integers(2, 9)):
        parent = sequences[rng.integers(len(sequences))] if sequences and rng.random() < 0.8 else np.zeros(0, int)
        stem = parent[: rng.integers(len(parent) + 1)]
        sequences.append(np.concatenate([stem, rng.integers(0, 99, rng.integers(70, 400))]))
    examples = [(Tokens(ids.astype(np.int32), np.arange(len(ids)) > 0),) for ids in sequences]
    return pack(examples, range(len(examples)), PackingRules(length_multiple=8)).segments


def who_sees_whom(segments, window):
    starts = np.cumsum([0, *(segment.length for segment in segments)])
    visible = torch.zeros(starts[-1], starts[-1], dtype=torch.bool)
    for index, segment in enumerate(segments):
        path = np.concatenate([np.arange(starts[i], starts[i + 1]) for i in (*segment.ancestors, index)])
        for position in range(len(path) - segment.length, len(path)):
            visible[path[position], path[: position + 1][-(window or len(path)) :]] = True
    return visible


def listed(counts, indices):
    """The blocks that the kernel would visit, as a mask of tokens."""
    blocks = torch.zeros(indices.shape[2:], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        blocks[row, indices[0, 0, row, :count]] = True
    return blocks.repeat_interleave(flex.BLOCK, 0).repeat_interleave(flex.BLOCK, 1)


@pytest.mark.parametrize("window", [None, 5, 300])
@pytest.mark.parametrize("seed", range(12))
def test_the_kernel_is_told_to_visit_exactly_what_each_query_sees(seed, window):
    segments = random_segments(seed)
    mask, expected = flex.block_mask(segments, window, CPU), who_sees_whom(segments, window)
    places = torch.arange(len(expected))
    partly = listed(mask.kv_num_blocks, mask.kv_indices)[: len(places), : len(places)]
    wholly = listed(mask.full_kv_num_blocks, mask.full_kv_indices)[: len(places), : len(places)]
    assert not (partly & wholly).any()
    assert torch.equal(wholly | (partly & mask.mask_mod(0, 0, places[:, None], places)), expected)


@pytest.mark.long
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="torch needs AVX2 for it")
def test_the_compiled_forward_follows_the_blocks():
    """A CPU has no compiled backward, and no log-sum-exp for sinks."""
    segments, generator = random_segments(1), torch.Generator().manual_seed(0)
    visible = who_sees_whom(segments, 300)
    query, key, value = (torch.randn(1, heads, len(visible), 16, generator=generator) for heads in (4, 2, 2))
    found = flex.flex_attention(query, key, value, None, flex.block_mask(segments, 300, CPU), 0.5, 2.0)
    torch.testing.assert_close(found, written_out(query, key, value, None, visible, 0.5, 2.0))
