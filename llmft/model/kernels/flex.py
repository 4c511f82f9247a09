"""FlexAttention over a whole packed row, for what flash attention lacks: soft caps and attention sinks.

It reads a shared prefix's keys in place, without copying them, and sums their gradients in fp32.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

from llmft.model.forward.portable_attention import written_out
from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import random_like, require_match
from llmft.types.microbatch import Segment

BLOCK = 128


def block_mask(segments: Sequence[Segment], window: int | None, device: torch.device) -> torch_flex.BlockMask:
    """Builds the block mask of a packed row.

    A segment's descendants follow it directly in the row, so the queries that see a key are contiguous. With a prefix
    of 2 tokens and two answers of 1 and 2 tokens, the five keys are seen until the indices [5, 5, 3, 5, 5].
    """
    segment_ends = [0] * len(segments)
    positions = []
    row_length = 0
    for index, segment in enumerate(segments):
        row_length += segment.length
        for visible_segment in (*segment.ancestors, index):
            segment_ends[visible_segment] = row_length
        first_position = sum(segments[ancestor].length for ancestor in segment.ancestors)
        positions.append(torch.arange(first_position, first_position + segment.length))
    seen_until = torch.tensor(segment_ends).repeat_interleave(torch.tensor([segment.length for segment in segments]))
    position = torch.cat(positions)
    oldest_seen = position - (window or row_length) + 1

    # Apply the rule of `sees`, below, to whole blocks, from each block's extreme values. torch's own way to find the
    # blocks would build the whole tokens x tokens mask.
    starts = torch.arange(0, row_length, BLOCK)[:, None]
    (soonest, latest), (lowest, highest), (longest_reach, shortest_reach) = (
        F.pad(values, (0, -row_length % BLOCK), value=int(values[-1])).view(-1, BLOCK).aminmax(dim=1)
        for values in (seen_until, position, oldest_seen)
    )
    sees_some = (starts >= starts.T) & (starts < latest) & (highest >= longest_reach[:, None])
    sees_all = (starts > starts.T) & (starts + BLOCK <= soonest) & (lowest >= shortest_reach[:, None])

    def counts_and_indices(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].to(device, torch.int32)
        return blocks.sum(-1, dtype=torch.int32), blocks.argsort(dim=-1, descending=True, stable=True).int()

    seen_until, position, oldest_seen = (x.to(device, torch.int32) for x in (seen_until, position, oldest_seen))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query < seen_until[key]) & (position[key] >= oldest_seen[query])

    partly = counts_and_indices(sees_some & ~sees_all)
    wholly = counts_and_indices(sees_all)
    return torch_flex.BlockMask.from_kv_blocks(*partly, *wholly, BLOCK, sees, seq_lengths=(row_length, row_length))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: torch_flex.BlockMask,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """The tensors are (1, heads, tokens, width)."""
    with torch.autocast(query.device.type, enabled=False):
        return _compiled()(query, key, value, sinks, mask, scale, softcap)


def is_usable(
    kernels: Kernels,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
) -> bool:
    def check_row(lengths: tuple[int, int, int]) -> None:
        prefix, *answers = lengths
        mask = block_mask([Segment(prefix), *(Segment(length, (0,)) for length in answers)], 100, query.device)
        places = torch.arange(sum(lengths), device=query.device)
        visible = mask.mask_mod(places, places, places[:, None], places)
        inputs = [
            random_like(x, 1, len(places), x.shape[1], x.shape[3], seed=seed).transpose(1, 2)
            for seed, x in enumerate((query, key, value))
        ]
        require_match(
            lambda q, k, v, sinks=None: flex_attention(q, k, v, sinks, mask, scale, softcap),
            lambda q, k, v, sinks=None: written_out(q, k, v, sinks, visible, scale, softcap),
            inputs if sinks is None else [*inputs, random_like(sinks, *sinks.shape) + 3],
        )

    def check() -> None:
        check_row((140, 50, 70))
        check_row((200, 150, 90))  # a second length makes torch compile the kernel that serves all lengths

    case = (query.dtype, *(x.shape[1::2] for x in (query, key, value)), sinks is None, scale, softcap)
    # For a single block torch would compile yet another kernel, which is not worth it for so little work.
    is_several_blocks = query.shape[2] > BLOCK
    return is_several_blocks and kernels.allows(Kernel.FLEX, case, check)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_attend)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: torch_flex.BlockMask,
    scale: float,
    softcap: float | None,
) -> Tensor:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if softcap is None else torch.tanh(score / softcap) * softcap

    request = torch_flex.AuxRequest(lse=sinks is not None)
    output, extras = torch_flex.flex_attention(query, key, value, capped, mask, scale, True, return_aux=request)
    if sinks is None or extras.lse is None:
        return output
    # A sink is one more term in the softmax's sum, with no value, so it scales the output down.
    return (output * torch.sigmoid(extras.lse - sinks.float()[:, None])[..., None]).to(output.dtype)
