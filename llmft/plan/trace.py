"""Runs one microbatch forward and backward through training's own code, and records the memory and traffic it takes.

The tensors are fake, with shapes but no data, and the process group is fake too. Only one block of each kind runs, and
the others take its figures, so a deep model costs no more than a shallow one.

All the internal torch APIs that a plan needs are in this file.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llmft.distributed import device as devices
from llmft.distributed.placement import Placement
from llmft.engine.packing import pack
from llmft.errors import LlmftError, ModelError
from llmft.layout.blueprint import Machine, PreparedModel
from llmft.model.probing.tiny_model import quietly
from llmft.parallel import blocks as each_block
from llmft.parallel.blocks import hidden_input, wrap_forward
from llmft.parallel.context import Ulysses
from llmft.parallel.tensor import split_sequence_through
from llmft.types.examples import Tokens
from llmft.types.microbatch import Microbatch, PackingRules

INPUT = -1
"""A pass has numbered parts: this one before the blocks, each block by its index, and the head after the last block."""


@dataclass(frozen=True)
class Span:
    """What the forward or the backward of one part does to memory, in bytes above the level at which it began."""

    change: int = 0
    peak: int = 0
    gradients: int = 0
    peak_with_gradients: int = 0
    """The peak if the weights' gradients are kept as they are made, instead of being added to earlier ones."""
    sent: int = 0
    """The bytes that tensor parallelism sends."""
    exchanged: int = 0
    """The bytes that context parallelism sends."""


@dataclass(frozen=True)
class Trace:
    """The spans of one microbatch, by part."""

    forward: dict[int, Span]
    backward: dict[int, Span]
    tokens: int


def without_data() -> FakeTensorMode:
    """Inside this context, new tensors have a shape and a dtype, but take no memory."""
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def pretend_mesh(size: int, world_size: int) -> Iterator[DeviceMesh]:
    """Yields a mesh whose collectives reach no one. Making it sends nothing either, even inside a live job."""
    with ExitStack() as cleanup:
        if not dist.is_initialized():
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
            cleanup.callback(dist.destroy_process_group)
        first = dist.get_rank() // size * size
        group = dist.new_group(list(range(first, first + size)), backend="fake", use_local_synchronization=True)
        cleanup.callback(dist.destroy_process_group, group)
        yield DeviceMesh.from_group(group, "cpu")


class Meter(TorchDispatchMode):
    """Counts the bytes of the tensors that are alive, and those that tensor and context parallelism would send."""

    def __init__(self, weights: Iterable[Tensor], ranks: int) -> None:
        super().__init__()
        self.live = self.sent = self.exchanged = 0
        self.gradients = 0
        """The bytes of finished gradients, which are freed at once and so are not in `live`."""
        self.peak = self.peak_with_gradients = 0
        self._known = {id(weight.untyped_storage()) for weight in weights}
        others = (ranks - 1) / ranks
        self._sent_per_input_byte = {
            "all_reduce": 2 * others,
            "all_gather_into_tensor": ranks - 1,
            "reduce_scatter_tensor": others,
        }

    def restart(self) -> None:
        self.sent = self.exchanged = self.gradients = 0
        self.peak = self.peak_with_gradients = self.live

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor dispatches it again, as operations on the local tensors.
        name = func.overloadpacket.__name__
        if name == "wait_tensor":
            return args[0]
        if name == "_local_scalar_dense" and is_fake(args[0]):  # A model may ask "is any position past the limit?"
            return False if args[0].dtype == torch.bool else 0
        if name == "_grouped_mm":  # The real kernels take any float dtype, but the fake one takes only bf16.
            result = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **(kwargs or {})).to(args[0].dtype)
        else:
            result = func(*args, **(kwargs or {}))
        if name in self._sent_per_input_byte:
            self.sent += round(self._sent_per_input_byte[name] * args[0].nbytes)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._known:
            self._known.add(id(storage))
            weakref.finalize(storage, self._release, id(storage), storage.nbytes())
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            self.peak_with_gradients = max(self.peak_with_gradients, self.live + self.gradients)

    def _release(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size


@dataclass(frozen=True)
class PretendUlysses(Ulysses):
    """Context parallelism that counts the bytes of its collectives instead of sending them."""

    meter: Meter

    def all_to_all(self, sent: Tensor) -> Tensor:
        self.meter.exchanged += sent.nbytes * (self.size - 1) // self.size
        return torch.empty_like(sent)

    def all_reduce(self, values: Tensor) -> None:
        self.meter.exchanged += 2 * values.nbytes * (self.size - 1) // self.size


@dataclass(frozen=True)
class _Settings:
    """All that a trace depends on, besides the model."""

    lengths: tuple[int, ...]
    rules: PackingRules
    trainable_dtype: torch.dtype
    recomputes: bool
    splits_sequence: bool
    mlp_tiles: int


class Tracer:
    def __init__(self, model: PreparedModel, machine: Machine) -> None:
        self.model = model
        self.machine = machine
        self._traces: dict[_Settings, Trace] = {}

    def trace(self, placement: Placement, lengths: tuple[int, ...], rules: PackingRules) -> Trace:
        """Returns the trace of a microbatch with sequences of these lengths, recomputing as the placement says."""
        gathered = placement.fsdp.gather_dtype if placement.fsdp else torch.float32
        recomputed = [block for stage in placement.stages for block in placement.recomputed_blocks(stage)]
        recomputes_all = len(recomputed) == placement.block_count
        settings = _Settings(lengths, rules, gathered, recomputes_all, placement.sequence_parallel, placement.mlp_tiles)
        trace = self._cached(settings)
        if recomputes_all or not recomputed:
            return trace
        recomputing = self._cached(replace(settings, recomputes=True))
        forward = trace.forward | {block: recomputing.forward[block] for block in recomputed}
        backward = trace.backward | {block: recomputing.backward[block] for block in recomputed}
        return Trace(forward, backward, trace.tokens)

    def _cached(self, settings: _Settings) -> Trace:
        if settings not in self._traces:
            self._traces[settings] = _trace_pass(self.model, self.machine, settings)
        return self._traces[settings]


def _trace_pass(model: PreparedModel, machine: Machine, settings: _Settings) -> Trace:
    # Every token is a target, and no two sequences start alike.
    rows = [Tokens(np.full(n, i, np.int32), np.arange(n) > 0) for i, n in enumerate(settings.lengths)]
    if (switch := model.scorer.switch) and switch.mixes:
        # One token for each other adapter makes that adapter's layers keep their inputs too.
        rows += [Tokens(np.zeros(2, np.int32), np.arange(2) > 0, adapter) for adapter in switch.adapters[1:]]
    microbatch = pack([(row,) for row in rows], range(len(rows)), settings.rules).part(0, machine.degrees.context)
    problem = None
    for representatives in (_first_of_each_kind(model), list(range(len(model.blocks)))):
        try:
            with quietly():
                return _trace(model, machine, settings, microbatch, representatives)
        except LlmftError:
            raise
        except Exception as error:  # A block may need something that a skipped block makes, so next run them all.
            problem = error
    kind = model.spec.base.config.model_type
    cause = str(problem).partition("\n")[0]
    raise ModelError(
        f"model.pretrained_model_name_or_path: a {kind} model cannot run without weights ({cause:.150}), so it cannot "
        "be planned. Train with max_duration=1ba and callbacks.memory_monitor={} to measure it instead."
    ) from problem


def _first_of_each_kind(model: PreparedModel) -> list[int]:
    """Returns, for each block, the index of the first block that must behave like it."""
    layer_types = getattr(model.spec.base.config.get_text_config(), "layer_types", None) or []
    firsts: dict[Any, int] = {}
    representatives = []
    follows_trainable = False
    for index, block in enumerate(model.blocks):
        shapes = tuple((name, p.shape, p.requires_grad) for name, p in block.named_parameters())
        end = index if index in (0, len(model.blocks) - 1) else None  # The first and the last block always run.
        # A flag may say that a block's keys and values are kept for later ones, as in Gemma 4.
        flags = tuple(value for part in block.children() for value in vars(part).values() if isinstance(value, bool))
        kind = (shapes, flags, *layer_types[index : index + 1], follows_trainable, end)
        representatives.append(firsts.setdefault(kind, index))
        follows_trainable |= any(trains for _, _, trains in shapes)
    return representatives


class _Recorder:
    """Cuts the meter's readings into spans, one for the forward and one for the backward of each part."""

    def __init__(self, meter: Meter) -> None:
        self.forward: dict[int, Span] = {}
        self.backward: dict[int, Span] = {}
        self._meter = meter
        self._start = 0
        self._spans = self.forward
        self._part = INPUT

    def begin(self, spans: dict[int, Span], part: int) -> None:
        """Ends the current span, and starts the one that will be stored as `spans[part]`."""
        meter = self._meter
        start = self._start
        self._spans[self._part] = Span(
            meter.live - start,
            meter.peak - start,
            meter.gradients,
            meter.peak_with_gradients - start,
            meter.sent,
            meter.exchanged,
        )
        meter.restart()
        self._spans = spans
        self._part = part
        self._start = meter.live

    def begin_backward_at(self, tensor: Tensor, part: int) -> None:
        if tensor.requires_grad:
            tensor.register_hook(lambda _: self.begin(self.backward, part))

    def take_gradient(self, weight: Tensor) -> None:
        assert weight.grad is not None
        self._meter.gradients += weight.grad.nbytes
        weight.grad = None


class _Step(nn.Module):
    """Runs forward and backward in one call, so that the fake weights are still in place when blocks are recomputed."""

    def __init__(self, model: PreparedModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.scorer = model.scorer
        self._dtype = dtype
        self._head = len(model.blocks)

    def forward(self, microbatch: Microbatch, recorder: _Recorder) -> None:
        with devices.autocast(torch.device("cpu"), self._dtype):
            output, *_ = self.scorer(microbatch, self.scorer.default_head).values()
            loss = output.sum()
        recorder.begin(recorder.backward, self._head)
        loss.backward()
        recorder.begin({}, INPUT)


def _trace(
    model: PreparedModel, machine: Machine, settings: _Settings, microbatch: Microbatch, representatives: list[int]
) -> Trace:
    step = _Step(model, machine.dtype)
    running = {p for index in set(representatives) for p in model.blocks[index].parameters()}
    skipped = {p for block in model.blocks for p in block.parameters()} - running
    with without_data(), torch.enable_grad():
        weights: dict[str, Tensor] = {
            name: nn.Parameter(
                torch.empty(p.shape, dtype=settings.trainable_dtype if p.requires_grad else p.dtype), p.requires_grad
            )
            for name, p in step.named_parameters()
            if p not in skipped
        }
        meter = Meter(weights.values(), machine.degrees.tensor)
        recorder = _Recorder(meter)
        context = machine.degrees.context
        model.scorer.context_ranks = PretendUlysses(None, 0, context, meter) if context > 1 else None
        if model.scorer.mlp_tiles:
            model.scorer.mlp_tiles.count = settings.mlp_tiles
        for weight in weights.values():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(recorder.take_gradient)
        with _watched_blocks(model, machine, settings, representatives, recorder), meter:
            torch.func.functional_call(step, weights, (microbatch, recorder))
    parts = {INPUT: INPUT, **dict(enumerate(representatives)), len(representatives): len(representatives)}
    forward = {part: recorder.forward.get(traced, Span()) for part, traced in parts.items()}
    backward = {part: recorder.backward.get(traced, Span()) for part, traced in parts.items()}
    return Trace(forward, backward, microbatch.input_ids.numel())


@contextmanager
def _watched_blocks(
    model: PreparedModel, machine: Machine, settings: _Settings, representatives: list[int], recorder: _Recorder
) -> Iterator[None]:
    """Wraps the blocks for one trace: each representative runs in a span of its own, and the others are skipped."""

    def watch(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_input(args, kwargs)
        if representatives[index] != index:
            return (hidden,) if model.spec.blocks_return_tuples else hidden
        recorder.begin(recorder.forward, index)
        if index == 0:
            recorder.begin_backward_at(hidden, INPUT)
        output = forward(*args, **kwargs)
        recorder.begin_backward_at(output if isinstance(output, Tensor) else output[0], index)
        if index == len(representatives) - 1:
            recorder.begin(recorder.forward, index + 1)
        return output

    forwards = [block.forward for block in model.blocks]
    try:
        if settings.splits_sequence and machine.tensor_mesh is not None:
            split_sequence_through(model.blocks, machine.tensor_mesh)
        for index, block in enumerate(model.blocks):
            if settings.recomputes:
                each_block.recompute_in_backward(block)
            wrap_forward(block, partial(watch, index))
        yield
    finally:
        for block, forward in zip(model.blocks, forwards, strict=True):
            block.forward = forward
