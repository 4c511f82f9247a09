"""Attention over a packed row, in which each example sees only its own tokens and the prefixes that it shares.

The attention function and the mask both plug into transformers' registries. The mask receives the model's own rule for
which query sees which key, and applies it to the positions within each example. So sliding windows and chunks of any
size are honoured without this file knowing about them. So is attention in both directions within an image, though that
rule looks tokens up by their index in the row; see `PackedMask.offsets`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from llmft.model.forward.fp32_sums import select_rows
from llmft.model.forward.portable_attention import Attention
from llmft.model.kernels import Kernel, Kernels, cpu_attention, cudnn, flash, flex
from llmft.types.microbatch import Segment

PACKED = "llmft_packed"


class ContextRanks(Protocol):
    """The ranks that split a row's tokens. See `parallel/context.py`."""

    def to_heads(self, x: Tensor) -> Tensor: ...

    def to_tokens(self, x: Tensor) -> Tensor: ...

    def local_heads(self, per_head: Tensor) -> Tensor: ...

    def total(self, part: Tensor) -> Tensor: ...


class CachedPass(Protocol):
    """A pass of sampling, which sees each layer's keys and values. See `slot_cache.py`."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        mask: "PackedMask",
        scale: float,
        softcap: float | None,
    ) -> Tensor | None:
        """Returns the attention's output, or None if the row's own tokens are all that its queries see."""


class _Row(NamedTuple):
    segments: tuple[Segment, ...]
    kernels: Kernels
    ranks: ContextRanks | None
    cache: CachedPass | None
    lookahead: int
    """How far beyond itself a token may see. It is 0 unless the model is told which tokens are an image's."""


_ROW: ContextVar[_Row] = ContextVar("row")


@contextmanager
def packed_as(
    segments: tuple[Segment, ...],
    kernels: Kernels,
    ranks: ContextRanks | None = None,
    cache: CachedPass | None = None,
    lookahead: int = 0,
) -> Iterator[None]:
    """Describes the packed row to every `PackedMask` that the model creates inside this context."""
    token = _ROW.set(_Row(segments, kernels, ranks, cache, lookahead))
    try:
        yield
    finally:
        _ROW.reset(token)


def current_segments() -> tuple[Segment, ...]:
    """The segments of the row that a `Scorer` is running. Padded rows have none."""
    row = _ROW.get(None)
    return row.segments if row else ()


class PackedMask:
    """Takes the place of the mask tensor. The model passes it to each block, so a recomputed block gets it again."""

    def __init__(self, **rule: Any) -> None:
        self.segments, self.kernels, self.ranks, self.cache, lookahead = _ROW.get()
        self.lookahead = 0 if rule.get("allow_is_causal_skip") else lookahead
        self._rule = rule
        self._biases: dict[tuple[int, int, torch.dtype, int], Tensor] = {}
        self.past_lengths: tuple[int, ...] = ()
        self._continued: PackedMask | None = None

    def __getitem__(self, index: tuple[slice, ...]) -> "PackedMask":
        """Gemma 4 cuts its masks down to the queries whose logits are wanted, and here that is all of them."""
        if any(side.start or side.stop is not None for side in index):
            raise IndexError("a packed row's mask cannot be cut")
        return self

    def of_one_sequence(self, length: int) -> "PackedMask":
        """A mask with the same rule, for a row that holds a single sequence."""
        with packed_as((Segment(length),), self.kernels):
            return PackedMask(**self._rule)

    def after(self, past_lengths: tuple[int, ...]) -> "PackedMask":
        """A mask for segments that continue earlier texts. Each text's keys must precede its segment's."""
        if self._continued is None:  # all layers of a pass give the same lengths
            with packed_as(self.segments, self.kernels):
                self._continued = PackedMask(**self._rule)
            self._continued.past_lengths = past_lengths
        return self._continued

    @cached_property
    def lengths(self) -> list[int]:
        return [segment.length for segment in self.segments]

    @cached_property
    def key_lengths(self) -> list[int]:
        if self.past_lengths:
            return [sum(pair) for pair in zip_longest(self.lengths, self.past_lengths, fillvalue=0)]
        return [sum(self.lengths[index] for index in path) for path in self._paths]

    @cached_property
    def offsets(self) -> list[int]:
        """For each segment, what to add to a position before the model's rule is asked about it.

        With it, a segment's own tokens get their indices in the row. Those of its prefix get the indices before them.
        Other tokens may lie there, but only their distance counts, since no image straddles two segments.
        """
        if not self.lookahead:
            return [0] * len(self.segments)
        return [end - keys for end, keys in zip(accumulate(self.lengths), self.key_lengths, strict=True)]

    def is_causal(self, keys: int) -> bool:
        """Whether the model's rule is plain causal attention over this many keys."""
        reach = self._rule.get("local_size")
        return bool(self._rule.get("allow_is_causal_skip")) and (reach is None or keys <= reach)

    def is_sliding(self, window: int | None) -> bool:
        """Whether the rule is exactly the sliding window that a layer passes. Chunked attention passes no window."""
        return window is not None and window == self._rule.get("local_size") and self.is_causal(window)

    def visible(self, queries: range, keys: range, offset: int = 0) -> Tensor:
        rule = {name: self._rule[name] for name in ("mask_function", "use_vmap", "device") if name in self._rule}
        starts = (queries.start + offset, keys.start + offset)
        return sdpa_mask(1, len(queries), len(keys), *starts, allow_is_causal_skip=False, **rule)

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether the queries at these positions see the keys at those. The two tensors are broadcast together."""
        first = queries.new_zeros(())
        return self._rule["mask_function"](first, first, queries, keys)

    def bias(self, queries: int, keys: int, dtype: torch.dtype, offset: int = 0) -> Tensor:
        if (key := (queries, keys, dtype, offset)) not in self._biases:
            visible = self.visible(range(keys - queries, keys), range(keys), offset)
            self._biases[key] = torch.where(visible, 0.0, -torch.inf).to(dtype)
        return self._biases[key]

    def with_prefixes(self, keys: Tensor) -> Tensor:
        """The row's keys or values, with a copy of each segment's shared prefixes inserted before that segment."""
        return keys if len(keys) == sum(self.key_lengths) else select_rows(keys, self._key_order)

    @cached_property
    def runs(self) -> flash.Runs:
        return flash.Runs.of(self.lengths, self.key_lengths, self._rule["device"])

    @cached_property
    def blocks(self) -> BlockMask:
        return flex.block_mask(self.segments, self._rule.get("local_size"), self._rule["device"])

    @cached_property
    def _paths(self) -> list[tuple[int, ...]]:
        """For each segment, the segments whose keys it sees."""
        return [(*segment.ancestors, index) for index, segment in enumerate(self.segments)]

    @cached_property
    def _key_order(self) -> Tensor:
        starts = [0, *accumulate(self.lengths)]
        order = torch.cat([torch.arange(starts[index], starts[index + 1]) for path in self._paths for index in path])
        return order.to(self._rule["device"], non_blocking=True)


@torch.compiler.disable  # the loop depends on the row, and the blocks around it must not be recompiled for each one
def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PackedMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width). `s_aux` holds the attention sinks."""
    # Under autocast, fp32 rotary tables have promoted the query and the key.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    scale = scaling or query.shape[3] ** -0.5
    cache = attention_mask.cache
    if cache and (output := cache.attend(query, key, value, s_aux, attention_mask, scale, softcap)) is not None:
        return output, None
    settings = (attention_mask, dropout, scale, softcap, sliding_window)
    if (ranks := attention_mask.ranks) is None:
        return attend(query, key, value, s_aux, *settings), None
    sinks = None if s_aux is None else ranks.local_heads(s_aux)
    output = attend(ranks.to_heads(query), ranks.to_heads(key), ranks.to_heads(value), sinks, *settings)
    return ranks.to_tokens(output), None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: PackedMask,
    dropout: float,
    scale: float,
    softcap: float | None,
    sliding_window: int | None,
) -> Tensor:
    """Uses a kernel for the whole row where one applies, and otherwise attends to one segment at a time."""
    kernels = mask.kernels
    window = sliding_window if mask.is_sliding(sliding_window) else None
    has_plain_rule = not dropout and (window is not None or mask.is_causal(max(mask.key_lengths)))
    needs_flex = softcap is not None or sinks is not None
    if needs_flex and kernels.is_traced and Kernel.FLEX in kernels.enabled:
        needs_flex = False  # FlexAttention cannot be traced without a GPU, and flash attention keeps the same tensors
    has_own_keys_only = not mask.past_lengths

    if (
        has_plain_rule
        and needs_flex
        and has_own_keys_only
        and flex.is_usable(kernels, query, key, value, sinks, scale, softcap)
    ):
        output = flex.flex_attention(query, key, value, sinks, mask.blocks, scale, softcap)
        return output.transpose(1, 2).contiguous()

    is_causal = not (dropout or needs_flex) and mask.is_causal(max(mask.key_lengths))
    if is_causal and has_own_keys_only and cpu_attention.is_usable(kernels, query, key, value):
        return cpu_attention.attention(query, key, value, mask.segments, scale)

    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    key, value = mask.with_prefixes(key), mask.with_prefixes(value)
    if has_plain_rule and not needs_flex and flash.is_usable(kernels, query, key, value, window is not None):
        # FlashAttention 3 and 4 are as fast as cuDNN, and need no padding.
        may_use_cudnn = is_causal and len(key) == len(query) and not flash.active_version()
        if may_use_cudnn and cudnn.is_usable(kernels, query, key, value, mask.lengths):
            return cudnn.attention(query, key, value, mask.lengths, scale)[None]
        return flash.flash_attention(query, key, value, mask.runs, window, scale)[None]
    if is_causal and flash.can_use_efficient(kernels, query, key, value):
        return flash.efficient_attention(query, key, value, mask.runs, scale)[None]

    sinks = sinks if sinks is None else sinks.float()  # every segment adds to the sinks' gradient, so sum it in fp32
    # Split once, instead of slicing for each segment, because the backward of every slice allocates the whole row.
    segments = zip(query.split(mask.lengths), key.split(mask.key_lengths), value.split(mask.key_lengths), strict=True)
    outputs = []
    for segment, offset in zip(segments, mask.offsets, strict=True):
        visible, bias = (partial(method, offset=offset) for method in (mask.visible, mask.bias))
        attention = Attention(scale, dropout, softcap, window, mask.is_causal, visible, bias, mask.lookahead)
        q, k, v = (x[None].transpose(1, 2) for x in segment)
        outputs.append(attention(q, k, v, sinks).transpose(1, 2))
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, PackedMask)
