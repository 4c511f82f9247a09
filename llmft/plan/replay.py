"""Replays a rank's step in arithmetic: the traced pass for each microbatch, in the order that the layout runs them."""

from collections.abc import Iterator
from itertools import pairwise

from llmft.config.recipe import Recipe
from llmft.distributed.placement import Placement, Stage
from llmft.layout.blueprint import PreparedModel
from llmft.optim.optimizer import LION_TENSORS_AT_ONCE, moment_kinds
from llmft.parallel.parameters import BUCKET_ELEMENTS
from llmft.plan.trace import INPUT, Span, Trace
from llmft.plan.weight_memory import ROOT, Ledger, Replicated, Sharded, local_elements

_BUCKET_BYTES = 4 * BUCKET_ELEMENTS  # gradients are summed in fp32


def replay_step(
    model: PreparedModel, placement: Placement, recipe: Recipe, is_gpu: bool, trace: Trace, microbatches: int
) -> list[Ledger]:
    """Returns a ledger for each pipeline stage, which describes any one rank of that stage."""
    # Every adapter of a job is counted with the largest optimizer state that any of them has.
    state_copies = max(len(moment_kinds(run.optimizer)) + run.objective.uses_start_weights for run in recipe.runs)
    by_name = dict(model.scorer.model.named_parameters(remove_duplicate=False))
    shards = placement.degrees.shard
    on_host = is_gpu and placement.fsdp is not None and placement.fsdp.offloads
    in_tower = set(model.scorer.vision.tower.parameters.values()) if model.scorer.vision else set()  # never sharded
    ledgers = []
    for index, stage in enumerate(placement.stages):
        ledger = Ledger()
        parameters = {name: by_name[name] for name in stage.parameters}
        elements = {name: local_elements(p, 1 if p in in_tower else shards) for name, p in parameters.items()}
        gradient_bytes = {name: 4 * elements[name] for name, p in parameters.items() if p.requires_grad}
        for name, parameter in parameters.items():
            ledger.add("weights", elements[name] * parameter.element_size(), on_host and parameter not in in_tower)
        ledger.add("optimizer", state_copies * sum(gradient_bytes.values()), on_host)
        weights: Replicated | Sharded = Replicated(ledger, model, stage, list(parameters.values()))
        if placement.fsdp:
            weights = Sharded(ledger, model, stage, placement.fsdp, placement.degrees, on_host)
            ledger.add("gradients", sum(parameter.nbytes for parameter in in_tower if parameter.requires_grad))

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
        if any(run.optimizer.name == "decoupled_lionw" for run in recipe.runs) and not on_host:
            ledger.briefly(optimizer=sum(list(gradient_bytes.values())[:LION_TENSORS_AT_ONCE]))
        ledgers.append(ledger)
    return ledgers


def _one_forward_one_backward(stages_to_the_end: int, microbatches: int) -> Iterator[tuple[bool, int]]:
    """Yields the 1F1B schedule as (is a forward, microbatch). With 2 stages to the end: F0 F1 B0 F2 B1 B2."""
    ahead = min(stages_to_the_end, microbatches)
    yield from ((True, index) for index in range(ahead))
    for index in range(microbatches):
        yield False, index
        if index + ahead < microbatches:
            yield True, index + ahead


def _sum_gradients(
    ledger: Ledger, model: PreparedModel, placement: Placement, gradient_bytes: dict[str, int], on_host: bool
) -> None:
    """Counts the sum of gradients over the ranks that hold the same parameter, except where FSDP has summed them."""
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
    """Enters one stage's forward and backward passes in a ledger, block by block."""

    def __init__(
        self,
        ledger: Ledger,
        weights: Replicated | Sharded,
        trace: Trace,
        placement: Placement,
        stage: Stage,
        offloads: bool,
    ) -> None:
        self._ledger = ledger
        self._weights = weights
        self._trace = trace
        self._stage = stage
        self._offloads = offloads
        self._head = placement.block_count
        self._is_first = stage.blocks.start == 0
        self._is_last = stage.blocks.stop == self._head
        self._kept: list[int] = []
        """The bytes of activations that each microbatch keeps while it waits for its backward."""

    def forward(self) -> None:
        ledger = self._ledger
        spans = self._trace.forward
        before = ledger.held["activations"]
        self._weights.before_forward(ROOT)
        self._run(spans[INPUT])
        for block in self._stage.blocks:
            self._weights.before_forward(block)
            self._run(spans[block])
            self._move_to_host(block - 1, +1)  # The previous block's copy has finished during this block's forward.
            self._weights.after_forward(block)
        self._move_to_host(max(self._stage.blocks), +1)
        if self._is_last:
            self._run(spans[self._head])
        self._weights.after_forward(ROOT)
        self._kept.append(ledger.held["activations"] - before)

    def backward(self, is_last: bool) -> None:
        ledger = self._ledger
        spans = self._trace.backward
        weights = self._weights
        activations_after = ledger.held["activations"] - self._kept.pop(0)
        order = [*reversed(self._stage.blocks), None]
        weights.before_backward(ROOT, order[0])
        root_keeps_gradients = weights.keeps_new_gradients(ROOT)
        head_gradients = spans[self._head].gradients if root_keeps_gradients and self._is_last else 0
        if self._is_last:
            self._run(spans[self._head], root_keeps_gradients)
        ledger.add("gradients", head_gradients)
        self._move_to_host(max(self._stage.blocks), -1)
        for block, following in pairwise(order):
            assert block is not None
            weights.before_backward(block, following)
            self._move_to_host(block - 1, -1)
            self._run(spans[block], weights.keeps_new_gradients(block))
            weights.after_backward(block, is_last)
        if self._is_first:
            self._run(spans[INPUT], root_keeps_gradients)
        ledger.held["activations"] = activations_after
        ledger.add("gradients", -head_gradients)
        weights.after_backward(ROOT, is_last)

    def _run(self, span: Span, keeps_gradients: bool = False) -> None:
        new_gradients = span.peak_with_gradients - span.peak if keeps_gradients else 0
        self._ledger.briefly(activations=span.peak, gradients=new_gradients)
        self._ledger.add("activations", span.change)
        self._ledger.sent["tensor"] += span.sent
        self._ledger.sent["context"] += span.exchanged

    def _move_to_host(self, block: int, direction: int) -> None:
        """Offloads a block's activations if `direction` is +1, and brings them back if it is -1."""
        if self._offloads and block in self._stage.blocks:
            size = direction * self._trace.forward[block].change
            self._ledger.add("activations", -size)
            self._ledger.add("activations", size, on_host=True)
