"""One rank's bytes through a replayed step: what it holds, the most that it ever held, and what it sends.

When a rank holds which weights and gradients: always all of them, or as FSDP gathers and reduces its units.

What a teacher adds to a rank's memory and traffic. It runs only forward, so it is counted, and not traced.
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


@dataclass
class Ledger:
    held: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    at_peak: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    host: int = 0
    """What is offloaded from a GPU."""
    host_peak: int = 0
    sent: Counter[str] = field(default_factory=Counter)

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())

    def add(self, kind: str, size: int, on_host: bool = False) -> None:
        """A negative size frees."""
        if on_host:
            self.host += size
            self.host_peak = max(self.host_peak, self.host)
        else:
            self.held[kind] += size
            self.briefly()

    def briefly(self, **sizes: int) -> None:
        if sum(self.held.values()) + sum(sizes.values()) > self.peak:
            self.at_peak = {kind: size + sizes.get(kind, 0) for kind, size in self.held.items()}

    def all_reduce(self, purpose: str, size: int, ranks: int) -> None:
        self.sent[purpose] += 2 * size * (ranks - 1) // ranks


ROOT = INPUT
"""The group of the parameters outside the blocks. A block's group is its index."""
_EMBEDDING = ROOT - 1


def local_elements(parameter: nn.Parameter, shards: int) -> int:
    """With FSDP's padding."""
    if not parameter.ndim or not parameter.numel():
        return parameter.numel()
    size = parameter.shape[shard_dim(parameter, shards)]
    return parameter.numel() // size * -(-size // shards)


class Replicated:
    """DDP, or one process. The first backward's gradients stay, and later ones are added to them."""

    def __init__(self, ledger: Ledger, model: PreparedModel, stage: Stage, parameters: list[nn.Parameter]) -> None:
        self._ledger = ledger
        groups, left = {}, set(parameters)
        for index in stage.blocks:  # a weight that blocks share counts once
            groups[index] = left.intersection(model.blocks[index].parameters())
            left -= groups[index]
        groups[ROOT] = left
        self._missing = {group: sum(p.nbytes for p in own if p.requires_grad) for group, own in groups.items()}

    def keeps_new_gradients(self, group: int) -> bool:
        return self._missing[group] > 0

    def before_forward(self, group: int) -> None:
        pass

    def after_forward(self, group: int) -> None:
        pass

    def before_backward(self, group: int, following: int | None) -> None:
        pass

    def after_backward(self, group: int, is_last: bool) -> None:
        self._ledger.add("gradients", self._missing[group])
        self._missing[group] = 0


@dataclass
class _Unit:
    size: int
    """The bytes of its gathered weights."""
    trainable: int
    """Elements, over all shards."""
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
        self._ledger, self._degrees, self._on_host = ledger, degrees, on_host
        self._reduces_once, self._sums_replicas_once = policy.reduces_once, policy.sums_replicas_once
        self._gathered_width, self._reduced_width = policy.gather_dtype.itemsize, policy.reduce_dtype.itemsize
        self._gather_buffer = self._reduce_buffer = 0
        modules = dict(model.scorer.model.named_modules(remove_duplicate=False))
        block_indices = {block: index for index, block in enumerate(model.blocks)}
        self._units: dict[int, list[_Unit]] = defaultdict(list)
        for unit in reversed(stage.units):  # as they are gathered: the outer ones first
            group = ROOT if unit.module is None else block_indices.get(modules[unit.module], _EMBEDDING)
            parameters = {p for name in unit.holders for p in modules[name].parameters(recurse=False)}
            if parameters:
                self._units[group].append(self._sized(unit, parameters))

    def _sized(self, unit: FsdpUnit, parameters: set[nn.Parameter]) -> _Unit:
        shards, size, trainable = self._degrees.shard, 0, 0
        for parameter in parameters:
            count = local_elements(parameter, shards) * shards
            is_cast = unit.trains and parameter.is_floating_point()
            size += count * (self._gathered_width if is_cast else parameter.element_size())
            trainable += count if parameter.requires_grad else 0
        if unit.stays_gathered:
            self._ledger.add("weights", size)
        stays = not unit.reshards_after_forward
        return _Unit(size, trainable, stays, unit.stays_gathered, is_gathered=unit.stays_gathered)

    def keeps_new_gradients(self, group: int) -> bool:
        adds_in_place = self._gathered_width == self._reduced_width
        return not (adds_in_place and any(unit.whole_gradients for unit in self._units[group]))

    def before_forward(self, group: int) -> None:
        for unit in self._units[group]:
            if not unit.is_gathered:  # one gather's buffer is freed only once the next is copied out
                self._receive(unit)
                self._ledger.add("buffers", unit.size)
                self._ledger.add("buffers", -self._gather_buffer)
                self._gather_buffer, unit.is_gathered = unit.size, True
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
                unit.is_gathered, unit.is_prefetched = True, False
        for unit in [] if following is None else self._units[following]:
            if not unit.is_gathered:
                self._receive(unit)

    def after_backward(self, group: int, is_last: bool) -> None:
        for unit in reversed(self._units[group]):
            fresh = unit.trainable * self._gathered_width
            if unit.trainable and self._reduces_once and not is_last:
                whole = unit.trainable * self._reduced_width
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
        ledger, shards = self._ledger, self._degrees.shard
        size = unit.trainable * self._reduced_width
        ledger.add("buffers", size - self._reduce_buffer)
        ledger.add("gradients", -unit.whole_gradients)
        self._reduce_buffer, unit.whole_gradients = size, 0
        if unit.has_gradient_shard or self._on_host:
            ledger.briefly(buffers=size // shards)
        if not unit.has_gradient_shard:
            ledger.add("gradients", 4 * unit.trainable // shards, self._on_host)
            unit.has_gradient_shard = True
        ledger.sent["gradients"] += size - size // shards
        if is_last or not self._sums_replicas_once:
            ledger.all_reduce("gradients", size // shards, self._degrees.replicate)


# Of a chunk, in fp32: each model's log-probabilities, and the steps of the divergence and its gradient.
_LOGIT_COPIES = 6


def replay_teacher(model: PreparedModel, placement: Placement, is_gpu: bool, tokens: int, microbatches: int) -> Ledger:
    ledger, (stage,), config = Ledger(), placement.stages, model.spec.base.config.get_text_config()
    on_host = is_gpu and placement.fsdp is not None and placement.fsdp.offloads
    sizes = (local_elements(p, placement.degrees.shard) * p.element_size() for p in model.scorer.parameters())
    ledger.add("weights", sum(sizes), on_host)
    width = tokens * config.hidden_size * placement.dtype.itemsize
    logits = 4 * _LOGIT_COPIES * min(tokens, chunk_rows(config.vocab_size, placement.dtype)) * config.vocab_size
    activations = max(KEPT_WIDTHS * width // placement.degrees.tensor, 2 * width + logits)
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
