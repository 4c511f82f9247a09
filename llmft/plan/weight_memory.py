"""When a rank holds which weights and gradients: always all of them, or as FSDP gathers and reduces its units."""

from dataclasses import dataclass

from torch import nn

from llmft.config.parallel import Fsdp
from llmft.parallel.fsdp import Sharding, placement, precision_policy, stands_apart
from llmft.plan.ledger import Ledger
from llmft.plan.outline import Outline, StageParts
from llmft.plan.tracing import INPUT
from llmft.topology import Degrees

ROOT = INPUT
"""The group of the parameters outside the blocks. A block's group is its index."""
_EMBEDDING = ROOT - 1


def local_elements(parameter: nn.Parameter, shards: int) -> int:
    """With FSDP's padding."""
    if not parameter.ndim or not parameter.numel():
        return parameter.numel()
    size = parameter.shape[placement(parameter, shards).dim]
    return parameter.numel() // size * -(-size // shards)


class Replicated:
    """DDP, or one process. The first backward's gradients stay, and later ones are added to them."""

    def __init__(self, ledger: Ledger, stage: StageParts) -> None:
        self._ledger = ledger
        groups = {ROOT: stage.outside, **stage.blocks}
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
    """Follows FSDP2's allocations for the units that `shard_model` makes."""

    def __init__(
        self,
        ledger: Ledger,
        stage: StageParts,
        outline: Outline,
        config: Fsdp,
        sharding: Sharding,
        degrees: Degrees,
        on_host: bool,
    ) -> None:
        self._ledger, self._degrees, self._on_host = ledger, degrees, on_host
        self._reduces_once, self._sums_replicas_once = sharding.reduces_once, sharding.sums_replicas_once
        policy = precision_policy(config, outline.dtype, bool(outline.adapters))
        assert policy.param_dtype and policy.reduce_dtype
        self._gathered_width, self._reduced_width = policy.param_dtype.itemsize, policy.reduce_dtype.itemsize
        self._gather_buffer = self._reduce_buffer = 0
        reshards = config.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD")

        def unit(group: int, parameters: list[nn.Parameter], is_adapter: bool) -> _Unit:
            counts = [(p, local_elements(p, degrees.shard) * degrees.shard) for p in parameters]
            trainable = sum(count for p, count in counts if p.requires_grad)
            size = sum(
                count * (self._gathered_width if trainable and p.is_floating_point() else p.element_size())
                for p, count in counts
            )
            for_good = sharding.keeps_base_gathered and not trainable
            stays = for_good or not reshards or group == ROOT or (is_adapter and sharding.reduces_once)
            ledger.add("weights", size * for_good)
            return _Unit(size, trainable, stays, for_good, is_gathered=for_good)

        embedding = outline.scorer.transformer.get_input_embeddings()
        apart = set(embedding.parameters()) if stage.is_first and stands_apart(embedding, outline.scorer) else set()
        self._units: dict[int, list[_Unit]] = {}
        groups = {ROOT: [p for p in stage.outside if p not in apart], _EMBEDDING: list(apart), **stage.blocks}
        for group, parameters in groups.items():
            by_kind = {kind: [p for p in parameters if (p in outline.adapters) == kind] for kind in (False, True)}
            self._units[group] = [unit(group, own, is_adapter) for is_adapter, own in by_kind.items() if own]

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
