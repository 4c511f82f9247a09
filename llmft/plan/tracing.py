"""Runs one microbatch forward and backward through training's own code, on tensors without data.

Only one block of each kind runs, and the others take its figures, so a deep model costs no more than a shallow one.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from llmft import device as devices
from llmft.errors import LlmftError, ModelError
from llmft.examples import Tokens
from llmft.microbatch import Microbatch, PackingRules
from llmft.model.probing.tiny_model import quietly
from llmft.packing import pack
from llmft.parallel import blocks as each_block
from llmft.parallel.wrapping import hidden_input, wrap_forward
from llmft.plan.fakes import Meter, without_data
from llmft.plan.outline import Outline

INPUT = -1
"""The part before the blocks. A block's part is its index, and the head's is the number of blocks."""


@dataclass(frozen=True)
class Span:
    """What one part's forward or backward does to memory, in bytes above where it began."""

    change: int = 0
    peak: int = 0
    gradients: int = 0
    peak_with_gradients: int = 0
    """If the weights' gradients stay as they are made, instead of being added to earlier ones."""
    sent: int = 0


@dataclass(frozen=True)
class Trace:
    forward: dict[int, Span]
    backward: dict[int, Span]
    tokens: int

    def with_blocks_of(self, other: "Trace", blocks: Iterable[int]) -> "Trace":
        """As a pass in which these blocks run as they do in `other`."""
        chosen = list(blocks)
        forward = self.forward | {block: other.forward[block] for block in chosen}
        return Trace(forward, self.backward | {block: other.backward[block] for block in chosen}, self.tokens)


@dataclass(frozen=True)
class TraceSettings:
    """All that a trace depends on, besides the model."""

    lengths: tuple[int, ...]
    rules: PackingRules
    trainable_dtype: torch.dtype
    recomputes: bool


def trace_pass(outline: Outline, settings: TraceSettings) -> Trace:
    # Every token is a target, and no two sequences start alike.
    rows = [Tokens(np.full(n, i, np.int32), np.arange(n) > 0) for i, n in enumerate(settings.lengths)]
    microbatch = pack([(row,) for row in rows], range(len(rows)), settings.rules)
    problem = None
    for stand_ins in (_first_of_each_kind(outline), list(range(len(outline.blocks)))):
        try:
            with quietly():
                return _trace(outline, settings, microbatch, stand_ins)
        except LlmftError:
            raise
        except Exception as error:  # a block may need what a skipped one makes, so run them all
            problem = error
    kind, cause = outline.spec.base.config.model_type, str(problem).partition("\n")[0]
    raise ModelError(
        f"model.pretrained_model_name_or_path: a {kind} model cannot run without weights ({cause:.150}), so it cannot "
        "be planned. Train with max_duration=1ba and callbacks.memory_monitor={} to measure it instead."
    ) from problem


def _first_of_each_kind(outline: Outline) -> list[int]:
    """For each block, the first that must behave like it."""
    layer_types = getattr(outline.spec.base.config.get_text_config(), "layer_types", None) or []
    firsts: dict[Any, int] = {}
    stand_ins, follows_trainable = [], False
    for index, block in enumerate(outline.blocks):
        shapes = tuple((name, p.shape, p.requires_grad) for name, p in block.named_parameters())
        end = index if index in (0, len(outline.blocks) - 1) else None
        stand_ins.append(firsts.setdefault((shapes, *layer_types[index : index + 1], follows_trainable, end), index))
        follows_trainable |= any(trains for _, _, trains in shapes)
    return stand_ins


class _Recorder:
    """Cuts the meter's readings into spans."""

    def __init__(self, meter: Meter) -> None:
        self.forward: dict[int, Span] = {}
        self.backward: dict[int, Span] = {}
        self._meter, self._start = meter, 0
        self._spans, self._part = self.forward, INPUT

    def begin(self, spans: dict[int, Span], part: int) -> None:
        meter, start = self._meter, self._start
        self._spans[self._part] = Span(
            meter.live - start, meter.peak - start, meter.gradients, meter.peak_with_gradients - start, meter.sent
        )
        meter.restart()
        self._spans, self._part, self._start = spans, part, meter.live

    def begin_backward_at(self, tensor: Tensor, part: int) -> None:
        if tensor.requires_grad:
            tensor.register_hook(lambda _: self.begin(self.backward, part))

    def take_gradient(self, weight: Tensor) -> None:
        assert weight.grad is not None
        self._meter.gradients += weight.grad.nbytes
        weight.grad = None


class _Step(nn.Module):
    """Forward and backward in one call, so that the fake weights are still in place when blocks are recomputed."""

    def __init__(self, outline: Outline) -> None:
        super().__init__()
        self.scorer, self._dtype, self._head = outline.scorer, outline.dtype, len(outline.blocks)

    def forward(self, microbatch: Microbatch, recorder: _Recorder) -> None:
        with devices.autocast(torch.device("cpu"), self._dtype):
            loss = self.scorer(microbatch).log_probs.sum()
        recorder.begin(recorder.backward, self._head)
        loss.backward()
        recorder.begin({}, INPUT)


def _trace(outline: Outline, settings: TraceSettings, microbatch: Microbatch, stand_ins: list[int]) -> Trace:
    step = _Step(outline)
    used = {*outline.stages(1)[0].outside, *(p for index in set(stand_ins) for p in outline.blocks[index].parameters())}
    with without_data(), torch.enable_grad():
        weights: dict[str, Tensor] = {
            name: nn.Parameter(
                torch.empty(p.shape, dtype=settings.trainable_dtype if p.requires_grad else p.dtype), p.requires_grad
            )
            for name, p in step.named_parameters()
            if p in used
        }
        meter = Meter(weights.values(), outline.tensor_ranks)
        recorder = _Recorder(meter)
        for weight in weights.values():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(recorder.take_gradient)
        with _watched_blocks(outline, settings, stand_ins, recorder), meter:
            torch.func.functional_call(step, weights, (microbatch, recorder))
    parts = {INPUT: INPUT, **dict(enumerate(stand_ins)), len(stand_ins): len(stand_ins)}
    forward, backward = (
        {part: spans.get(stand_in, Span()) for part, stand_in in parts.items()}
        for spans in (recorder.forward, recorder.backward)
    )
    return Trace(forward, backward, microbatch.input_ids.numel())


@contextmanager
def _watched_blocks(
    outline: Outline, settings: TraceSettings, stand_ins: list[int], recorder: _Recorder
) -> Iterator[None]:
    twin = outline.spec.twin

    def watch(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_input(args, kwargs)
        if stand_ins[index] != index:
            return (hidden,) if twin and twin.blocks_return_tuples else hidden
        recorder.begin(recorder.forward, index)
        if index == 0:
            recorder.begin_backward_at(hidden, INPUT)
        output = forward(*args, **kwargs)
        recorder.begin_backward_at(output if isinstance(output, Tensor) else output[0], index)
        if index == len(stand_ins) - 1:
            recorder.begin(recorder.forward, index + 1)
        return output

    forwards = [block.forward for block in outline.blocks]
    try:
        for index, block in enumerate(outline.blocks):
            if settings.recomputes:
                each_block.recompute_in_backward(block)
            wrap_forward(block, partial(watch, index))
        yield
    finally:
        for block, forward in zip(outline.blocks, forwards, strict=True):
            block.forward = forward
