"""Plays one rank's step in arithmetic: the traced pass for each microbatch, in the order that the layout runs them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from llmft.config.recipe import Recipe
from llmft.parallel.fsdp import Sharding, choose_sharding
from llmft.plan.hardware import Hardware
from llmft.plan.ledger import Ledger
from llmft.plan.outline import Outline, StageParts
from llmft.plan.tracing import INPUT, Span, Trace
from llmft.plan.weight_memory import ROOT, Replicated, Sharded, local_elements
from llmft.topology import Degrees

_BUCKET_BYTES = 64 << 20
_LION_TENSORS_AT_ONCE = 64


def moments(recipe: Recipe) -> int:
    """The optimizer's tensors for each weight."""
    return 1 if recipe.optimizer.name == "decoupled_lionw" else 2 + recipe.optimizer.amsgrad


def uses_fsdp(recipe: Recipe, degrees: Degrees) -> bool:
    return bool(recipe.fsdp_config and (degrees.shard > 1 or recipe.fsdp_config.cpu_offload))


@dataclass(frozen=True)
class Rank:
    """Any rank of one pipeline stage."""

    recipe: Recipe
    hardware: Hardware
    degrees: Degrees
    outline: Outline
    stage: StageParts
    stage_index: int

    @property
    def sharding(self) -> Sharding | None:
        if not (self.recipe.fsdp_config and uses_fsdp(self.recipe, self.degrees)):
            return None
        own = nn.ParameterList(self.stage.parameters)
        return choose_sharding(
            own, self.recipe.fsdp_config, self.hardware.memory, self.outline.dtype, self.recipe.model.uses_lora
        )

    def replay(self, trace: Trace, microbatches: int) -> Ledger:
        ledger, fsdp, shards = Ledger(), self.recipe.fsdp_config, self.degrees.shard
        on_host = bool(fsdp and fsdp.cpu_offload and self.hardware.is_gpu)
        gradients = {p: 4 * local_elements(p, shards) for p in self.stage.parameters if p.requires_grad}
        ledger.add("weights", sum(local_elements(p, shards) * p.element_size() for p in self.stage.parameters), on_host)
        ledger.add("optimizer", moments(self.recipe) * sum(gradients.values()), on_host)
        holding: Replicated | Sharded = Replicated(ledger, self.stage)
        if fsdp and (sharding := self.sharding):
            holding = Sharded(ledger, self.stage, self.outline, fsdp, sharding, self.degrees, on_host)

        # torch's schedule has a buffer for each microbatch that comes from each neighbour.
        neighbours = (not self.stage.is_first) + (not self.stage.is_last)
        travelling = neighbours * microbatches * trace.tokens * self._hidden_bytes_per_token
        ledger.add("buffers", travelling)
        ledger.sent["pipeline"] += travelling
        passes = _Passes(self, ledger, holding, trace)
        for is_forward, index in self._schedule(microbatches):
            if is_forward:
                passes.forward()
            else:
                passes.backward(is_last=index == microbatches - 1)
        ledger.add("buffers", -travelling)
        self._finish(ledger, gradients, isinstance(holding, Sharded), on_host)
        return ledger

    @property
    def _hidden_bytes_per_token(self) -> int:
        width = self.outline.spec.base.config.get_text_config().hidden_size
        return width * (self.outline.dtype.itemsize if self.recipe.model.uses_lora else 4)

    def _schedule(self, microbatches: int) -> Iterator[tuple[bool, int]]:
        """1F1B, which with one stage is each forward followed by its backward."""
        ahead = min(self.degrees.pipeline - self.stage_index, microbatches)
        yield from ((True, index) for index in range(ahead))
        for index in range(microbatches):
            yield False, index
            if index + ahead < microbatches:
                yield True, index + ahead

    def _finish(self, ledger: Ledger, gradients: dict[nn.Parameter, int], is_sharded: bool, on_host: bool) -> None:
        """The sums that FSDP has not made, and the update."""
        degrees = self.degrees
        for ranks, size in (
            (1 if is_sharded else degrees.replicate, sum(gradients.values())),
            (degrees.tensor, sum(size for p, size in gradients.items() if p not in self.outline.split)),
            (degrees.pipeline, sum(size for p, size in gradients.items() if p in self.stage.on_every_stage)),
        ):
            ledger.all_reduce("gradients", size, ranks)
            if ranks > 1 and not on_host:
                ledger.briefly(buffers=min(size, _BUCKET_BYTES))
        if self.recipe.optimizer.name == "decoupled_lionw" and not on_host:
            ledger.briefly(optimizer=sum(list(gradients.values())[:_LION_TENSORS_AT_ONCE]))


class _Passes:
    def __init__(self, rank: Rank, ledger: Ledger, holding: Replicated | Sharded, trace: Trace) -> None:
        self._ledger, self._holding, self._trace, self._stage = ledger, holding, trace, rank.stage
        self._head = len(rank.outline.blocks)
        fsdp = rank.recipe.fsdp_config
        self._offloads = bool(fsdp and fsdp.activation_cpu_offload and rank.hardware.is_gpu)
        self._kept: list[int] = []
        """By each microbatch that waits for its backward."""

    def forward(self) -> None:
        ledger, spans = self._ledger, self._trace.forward
        before = ledger.held["activations"]
        self._holding.before_forward(ROOT)
        self._run(spans[INPUT])
        for block in self._stage.blocks:
            self._holding.before_forward(block)
            self._run(spans[block])
            self._move_to_host(block - 1, +1)  # its copy has had this block's forward to finish in
            self._holding.after_forward(block)
        self._move_to_host(max(self._stage.blocks), +1)
        if self._stage.is_last:
            self._run(spans[self._head])
        self._holding.after_forward(ROOT)
        self._kept.append(ledger.held["activations"] - before)

    def backward(self, is_last: bool) -> None:
        ledger, spans, holding = self._ledger, self._trace.backward, self._holding
        after = ledger.held["activations"] - self._kept.pop(0)
        order = [*reversed(self._stage.blocks), None]
        holding.before_backward(ROOT, order[0])
        keeps = holding.keeps_new_gradients(ROOT)
        of_head = spans[self._head].gradients if keeps and self._stage.is_last else 0
        if self._stage.is_last:
            self._run(spans[self._head], keeps)
        ledger.add("gradients", of_head)
        self._move_to_host(max(self._stage.blocks), -1)
        for block, following in pairwise(order):
            assert block is not None
            holding.before_backward(block, following)
            self._move_to_host(block - 1, -1)
            self._run(spans[block], holding.keeps_new_gradients(block))
            holding.after_backward(block, is_last)
        if self._stage.is_first:
            self._run(spans[INPUT], keeps)
        ledger.held["activations"] = after
        ledger.add("gradients", -of_head)
        holding.after_backward(ROOT, is_last)

    def _run(self, span: Span, keeps_gradients: bool = False) -> None:
        self._ledger.briefly(activations=span.peak, gradients=(span.peak_with_gradients - span.peak) * keeps_gradients)
        self._ledger.add("activations", span.change)
        self._ledger.sent["tensor"] += span.sent

    def _move_to_host(self, block: int, direction: int) -> None:
        if self._offloads and block in self._stage.blocks:
            size = direction * self._trace.forward[block].change
            self._ledger.add("activations", -size)
            self._ledger.add("activations", size, on_host=True)
