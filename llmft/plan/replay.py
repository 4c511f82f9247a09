"""Plays one rank's step in arithmetic: the traced pass for each microbatch, in the order that the layout runs them."""

from collections.abc import Iterator
from itertools import pairwise

from llmft.config.recipe import Recipe
from llmft.distributed.placement import Placement, Stage
from llmft.layout.blueprint import PreparedModel
from llmft.optim.optimizer import moment_kinds
from llmft.plan.trace import INPUT, Span, Trace
from llmft.plan.weight_memory import ROOT, Ledger, Replicated, Sharded, local_elements

_BUCKET_BYTES = 64 << 20
_LION_TENSORS_AT_ONCE = 64


def replay_step(
    model: PreparedModel, placement: Placement, recipe: Recipe, is_gpu: bool, trace: Trace, microbatches: int
) -> list[Ledger]:
    """For any one rank of each pipeline stage."""
    # A job's adapters are all counted with the largest state that any of them has.
    copies = max(len(moment_kinds(run.optimizer)) + run.objective.uses_start_weights for run in recipe.runs)
    by_name = dict(model.scorer.model.named_parameters(remove_duplicate=False))
    shards, on_host = placement.degrees.shard, is_gpu and placement.fsdp is not None and placement.fsdp.offloads
    ledgers = []
    for index, stage in enumerate(placement.stages):
        ledger, own = Ledger(), {name: by_name[name] for name in stage.parameters}
        gradient_bytes = {name: 4 * local_elements(p, shards) for name, p in own.items() if p.requires_grad}
        ledger.add("weights", sum(local_elements(p, shards) * p.element_size() for p in own.values()), on_host)
        ledger.add("optimizer", copies * sum(gradient_bytes.values()), on_host)
        weights: Replicated | Sharded = Replicated(ledger, model, stage, list(own.values()))
        if placement.fsdp:
            weights = Sharded(ledger, model, stage, placement.fsdp, placement.degrees, on_host)

        in_transit = placement.pipeline_buffer_bytes(index, microbatches * trace.tokens)
        ledger.add("buffers", in_transit)
        ledger.sent["pipeline"] += in_transit
        passes = _Passes(ledger, weights, trace, placement, stage, placement.offloads_activations and is_gpu)
        for is_forward, microbatch in _one_forward_one_backward(len(placement.stages) - index, microbatches):
            if is_forward:
                passes.forward()
            else:
                passes.backward(is_last=microbatch == microbatches - 1)
        ledger.add("buffers", -in_transit)

        _sum_gradients(ledger, model, placement, gradient_bytes, on_host)
        if recipe.optimizer.name == "decoupled_lionw" and not on_host:
            ledger.briefly(optimizer=sum(list(gradient_bytes.values())[:_LION_TENSORS_AT_ONCE]))
        ledgers.append(ledger)
    return ledgers


def _one_forward_one_backward(stages_to_the_end: int, microbatches: int) -> Iterator[tuple[bool, int]]:
    """Whether each pass is a forward, and its microbatch. With 2 stages to the end: F0 F1 B0 F2 B1 B2."""
    ahead = min(stages_to_the_end, microbatches)
    yield from ((True, index) for index in range(ahead))
    for index in range(microbatches):
        yield False, index
        if index + ahead < microbatches:
            yield True, index + ahead


def _sum_gradients(
    ledger: Ledger, model: PreparedModel, placement: Placement, gradient_bytes: dict[str, int], on_host: bool
) -> None:
    """Over the ranks that hold the same parameter, where FSDP has not."""
    degrees = placement.degrees
    for ranks, names in (
        (1 if placement.fsdp else degrees.replicate, gradient_bytes.keys()),
        (degrees.tensor, gradient_bytes.keys() - model.splits.keys()),
        (degrees.pipeline, gradient_bytes.keys() & placement.on_every_stage),
    ):
        size = sum(gradient_bytes[name] for name in names)
        ledger.all_reduce("gradients", size, ranks)
        if ranks > 1 and not on_host:
            ledger.briefly(buffers=min(size, _BUCKET_BYTES))


class _Passes:
    def __init__(
        self,
        ledger: Ledger,
        weights: Replicated | Sharded,
        trace: Trace,
        placement: Placement,
        stage: Stage,
        offloads: bool,
    ) -> None:
        self._ledger, self._weights, self._trace, self._stage, self._offloads = ledger, weights, trace, stage, offloads
        self._head = placement.block_count
        self._is_first, self._is_last = stage.blocks.start == 0, stage.blocks.stop == self._head
        self._kept: list[int] = []
        """By each microbatch that waits for its backward."""

    def forward(self) -> None:
        ledger, spans = self._ledger, self._trace.forward
        before = ledger.held["activations"]
        self._weights.before_forward(ROOT)
        self._run(spans[INPUT])
        for block in self._stage.blocks:
            self._weights.before_forward(block)
            self._run(spans[block])
            self._move_to_host(block - 1, +1)  # its copy has had this block's forward to finish in
            self._weights.after_forward(block)
        self._move_to_host(max(self._stage.blocks), +1)
        if self._is_last:
            self._run(spans[self._head])
        self._weights.after_forward(ROOT)
        self._kept.append(ledger.held["activations"] - before)

    def backward(self, is_last: bool) -> None:
        ledger, spans, weights = self._ledger, self._trace.backward, self._weights
        after = ledger.held["activations"] - self._kept.pop(0)
        order = [*reversed(self._stage.blocks), None]
        weights.before_backward(ROOT, order[0])
        keeps = weights.keeps_new_gradients(ROOT)
        of_head = spans[self._head].gradients if keeps and self._is_last else 0
        if self._is_last:
            self._run(spans[self._head], keeps)
        ledger.add("gradients", of_head)
        self._move_to_host(max(self._stage.blocks), -1)
        for block, following in pairwise(order):
            assert block is not None
            weights.before_backward(block, following)
            self._move_to_host(block - 1, -1)
            self._run(spans[block], weights.keeps_new_gradients(block))
            weights.after_backward(block, is_last)
        if self._is_first:
            self._run(spans[INPUT], keeps)
        ledger.held["activations"] = after
        ledger.add("gradients", -of_head)
        weights.after_backward(ROOT, is_last)

    def _run(self, span: Span, keeps_gradients: bool = False) -> None:
        new_gradients = span.peak_with_gradients - span.peak if keeps_gradients else 0
        self._ledger.briefly(activations=span.peak, gradients=new_gradients)
        self._ledger.add("activations", span.change)
        self._ledger.sent["tensor"] += span.sent
        self._ledger.sent["context"] += span.exchanged

    def _move_to_host(self, block: int, direction: int) -> None:
        if self._offloads and block in self._stage.blocks:
            size = direction * self._trace.forward[block].change
            self._ledger.add("activations", -size)
            self._ledger.add("activations", size, on_host=True)
