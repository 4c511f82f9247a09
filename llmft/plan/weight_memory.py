"""The bookkeeping for a replayed step: which weights and gradients a rank holds at each moment.

A `Ledger` counts a rank's memory and traffic. `Replicated` and `Sharded` make its entries around each block's forward
and backward, for DDP and for FSDP. `replay_teacher` counts what a distillation teacher adds.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from torch import nn

from llmft.distributed.placement import FsdpPolicy, FsdpUnit, Placement, Stage
from llmft.distributed.topology import Degrees
from llmft.layout.blueprint import PreparedModel
from llmft.layout.memory import KEPT_WIDTHS
from llmft.model.forward.softmax_head import chunk_rows
from llmft.parallel.fsdp import shard_dim
from llmft.plan.trace import INPUT

KINDS = ("weights", "gradients", "optimizer", "activations", "buffers")
ROOT = INPUT
"""The group of the parameters outside the blocks. A block's group is its index."""
_EMBEDDING = ROOT - 1
_LOGIT_COPIES = 6
"""Distillation's fp32 copies of a chunk of logits: each model's log-probabilities, and the intermediate results of the
divergence and its gradient."""


@dataclass
class Ledger:
    """One rank's bytes through a step: what it holds now, what it held at its peak, and what it has sent."""

    held: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    at_peak: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    host: int = 0
    """The bytes that are offloaded from the GPU."""
    host_peak: int = 0
    sent: Counter[str] = field(default_factory=Counter)

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())

    def add(self, kind: str, size: int, on_host: bool = False) -> None:
        """Allocates `size` bytes, or frees them if `size` is negative."""
        if on_host:
            self.host += size
            self.host_peak = max(self.host_peak, self.host)
        else:
            self.held[kind] += size
            self.briefly()

    def briefly(self, **sizes: int) -> None:
        """Counts temporaries, by kind, toward the peak without holding on to them."""
        if sum(self.held.values()) + sum(sizes.values()) > self.peak:
            self.at_peak = {kind: size + sizes.get(kind, 0) for kind, size in self.held.items()}

    def all_reduce(self, purpose: str, size: int, ranks: int) -> None:
        self.sent[purpose] += 2 * size * (ranks - 1) // ranks


def local_elements(parameter: nn.Parameter, shards: int) -> int:
    """Returns the number of elements in one rank's shard, including FSDP's padding."""
    if not parameter.ndim or not parameter.numel():
        return parameter.numel()
    size = parameter.shape[shard_dim(parameter, shards)]
    return parameter.numel() // size * -(-size // shards)


class Replicated:
    """Follows DDP, or a single process. The first backward's gradients stay, and later ones are added to them."""

    def __init__(self, ledger: Ledger, model: PreparedModel, stage: Stage, parameters: list[nn.Parameter]) -> None:
        self._ledger = ledger
        groups = {}
        remaining = set(parameters)
        for index in stage.blocks:  # A weight that several blocks share counts once.
            groups[index] = remaining.intersection(model.blocks[index].parameters())
            remaining -= groups[index]
        groups[ROOT] = remaining
        self._unallocated = {
            group: sum(p.nbytes for p in members if p.requires_grad) for group, members in groups.items()
        }
        """The bytes of each group's gradients that have not been allocated yet."""

    def keeps_new_gradients(self, group: int) -> bool:
        return self._unallocated[group] > 0

    def before_forward(self, group: int) -> None:
        pass

    def after_forward(self, group: int) -> None:
        pass

    def before_backward(self, group: int, following: int | None) -> None:
        pass

    def after_backward(self, group: int, is_last: bool) -> None:
        self._ledger.add("gradients", self._unallocated[group])
        self._unallocated[group] = 0


@dataclass
class _Unit:
    size: int
    """The bytes of its gathered weights."""
    trainable: int
    """The number of its trainable elements, over all shards."""
    stays_after_forward: bool
    stays_for_good: bool
    is_gathered: bool = False
    is_prefetched: bool = False
    whole_gradients: int = 0
    has_gradient_shard: bool = False


class Sharded:
    """Follows FSDP2's allocations for a stage's units."""

    def __init__(
        self, ledger: Ledger, model: PreparedModel, stage: Stage, policy: FsdpPolicy, degrees: Degrees, on_host: bool
    ) -> None:
        self._ledger = ledger
        self._degrees = degrees
        self._on_host = on_host
        self._reduces_once = policy.reduces_once
        self._sums_replicas_once = policy.sums_replicas_once
        self._gathered_itemsize = policy.gather_dtype.itemsize
        self._reduced_itemsize = policy.reduce_dtype.itemsize
        self._gather_buffer = self._reduce_buffer = 0
        modules = dict(model.scorer.model.named_modules(remove_duplicate=False))
        block_indices = {block: index for index, block in enumerate(model.blocks)}
        self._units: dict[int, list[_Unit]] = defaultdict(list)
        for unit in reversed(stage.units):  # This is the order in which they are gathered: the outer ones first.
            group = ROOT if unit.module is None else block_indices.get(modules[unit.module], _EMBEDDING)
            parameters = {p for name in unit.holders for p in modules[name].parameters(recurse=False)}
            if parameters:
                self._units[group].append(self._sized(unit, parameters))

    def _sized(self, unit: FsdpUnit, parameters: set[nn.Parameter]) -> _Unit:
        shards = self._degrees.shard
        size = 0
        trainable = 0
        for parameter in parameters:
            count = local_elements(parameter, shards) * shards
            is_cast = unit.trains and parameter.is_floating_point()
            size += count * (self._gathered_itemsize if is_cast else parameter.element_size())
            trainable += count if parameter.requires_grad else 0
        if unit.stays_gathered:
            self._ledger.add("weights", size)
        stays = not unit.reshards_after_forward
        return _Unit(size, trainable, stays, unit.stays_gathered, is_gathered=unit.stays_gathered)

    def keeps_new_gradients(self, group: int) -> bool:
        adds_in_place = self._gathered_itemsize == self._reduced_itemsize
        return not (adds_in_place and any(unit.whole_gradients for unit in self._units[group]))

    def before_forward(self, group: int) -> None:
        for unit in self._units[group]:
            if not unit.is_gathered:  # One gather's buffer is freed only after the next gather has been copied out.
                self._receive(unit)
                self._ledger.add("buffers", unit.size)
                self._ledger.add("buffers", -self._gather_buffer)
                self._gather_buffer = unit.size
                unit.is_gathered = True
        if group == ROOT:
            self.before_forward(_EMBEDDING)
            self.after_forward(_EMBEDDING)

    def after_forward(self, group: int) -> None:
        for unit in self._units[group]:
            if not unit.stays_after_forward:
                self._reshard(unit)
        if group == ROOT:
            self._ledger.add("buffers", -self._gather_buffer)
            self._gather_buffer = 0

    def before_backward(self, group: int, following: int | None) -> None:
        for unit in self._units[group]:
            if not unit.is_gathered:
                self._receive(unit)
                self._ledger.briefly(buffers=unit.size)
                unit.is_gathered = True
                unit.is_prefetched = False
        if following is not None:  # Prefetch the block whose backward comes next.
            for unit in self._units[following]:
                if not unit.is_gathered:
                    self._receive(unit)

    def after_backward(self, group: int, is_last: bool) -> None:
        for unit in reversed(self._units[group]):
            fresh = unit.trainable * self._gathered_itemsize
            if unit.trainable and self._reduces_once and not is_last:
                whole = unit.trainable * self._reduced_itemsize
                self._ledger.add("gradients", whole - unit.whole_gradients)
                unit.whole_gradients = whole
                continue
            if not unit.whole_gradients:
                self._ledger.add("gradients", fresh)
                unit.whole_gradients = fresh
            self._reshard(unit)
            self._reduce(unit, is_last)
        if group == ROOT:
            self._ledger.add("buffers", -self._reduce_buffer)
            self._reduce_buffer = 0

    def _receive(self, unit: _Unit) -> None:
        if not unit.is_prefetched:
            self._ledger.add("buffers", unit.size)
            self._ledger.sent["gathers"] += unit.size - unit.size // self._degrees.shard
            unit.is_prefetched = True

    def _reshard(self, unit: _Unit) -> None:
        if unit.is_gathered and not unit.stays_for_good:
            self._ledger.add("buffers", -unit.size)
            unit.is_gathered = unit.is_prefetched = False

    def _reduce(self, unit: _Unit, is_last: bool) -> None:
        ledger = self._ledger
        shards = self._degrees.shard
        size = unit.trainable * self._reduced_itemsize
        ledger.add("buffers", size - self._reduce_buffer)
        ledger.add("gradients", -unit.whole_gradients)
        self._reduce_buffer = size
        unit.whole_gradients = 0
        if unit.has_gradient_shard or self._on_host:
            ledger.briefly(buffers=size // shards)
        if not unit.has_gradient_shard:
            ledger.add("gradients", 4 * unit.trainable // shards, self._on_host)
            unit.has_gradient_shard = True
        ledger.sent["gradients"] += size - size // shards
        if is_last or not self._sums_replicas_once:
            ledger.all_reduce("gradients", size // shards, self._degrees.replicate)


def replay_teacher(model: PreparedModel, placement: Placement, is_gpu: bool, tokens: int, microbatches: int) -> Ledger:
    """Counts a teacher's memory and traffic. It only runs forward, so a formula takes the place of a trace."""
    ledger = Ledger()
    (stage,) = placement.stages
    config = model.spec.base.config.get_text_config()
    on_host = is_gpu and placement.fsdp is not None and placement.fsdp.offloads
    sizes = (local_elements(p, placement.degrees.shard) * p.element_size() for p in model.scorer.parameters())
    ledger.add("weights", sum(sizes), on_host)
    hidden_bytes = tokens * config.hidden_size * placement.dtype.itemsize
    logits = 4 * _LOGIT_COPIES * min(tokens, chunk_rows(config.vocab_size, placement.dtype)) * config.vocab_size
    activations = max(KEPT_WIDTHS * hidden_bytes // placement.degrees.tensor, 2 * hidden_bytes + logits)
    ledger.add("activations", activations)
    if placement.fsdp:
        weights = Sharded(ledger, model, stage, placement.fsdp, placement.degrees, on_host)
        for _ in range(microbatches):
            weights.before_forward(ROOT)
            for block in stage.blocks:
                weights.before_forward(block)
                weights.after_forward(block)
            weights.after_forward(ROOT)
    return ledger
