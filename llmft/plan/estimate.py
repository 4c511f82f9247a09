"""From a recipe and hardware to the figures of a plan."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from llmft.builder.compatibility import check_data_fits, choose_packing_rules
from llmft.builder.model import ModelSpec, specify_model
from llmft.builder.sizing import MOST_GPU_TOKENS, cpu_kept_blocks, cpu_tokens, largest_that_fits, may_grow
from llmft.config.recipe import Recipe
from llmft.microbatch import PackingRules
from llmft.model.loading.base import Base
from llmft.parallel.fsdp import Sharding, precision_policy
from llmft.plan.fakes import pretend_mesh
from llmft.plan.hardware import Hardware
from llmft.plan.ledger import Ledger
from llmft.plan.outline import Outline
from llmft.plan.replay import Rank, moments, uses_fsdp
from llmft.plan.tracing import Trace, TraceSettings, trace_pass
from llmft.plan.workload import Inputs, Workload
from llmft.topology import Degrees


@dataclass(frozen=True)
class Estimate:
    recipe: Recipe
    hardware: Hardware
    degrees: Degrees
    outline: Outline
    workload: Workload
    sharding: Sharding | None
    recomputed_blocks: int
    """Over all stages."""
    microbatch_tokens: int
    microbatches: int
    memory: dict[str, int]
    """What the fullest rank holds at its peak."""
    host_bytes: int
    sent: dict[str, int]
    """By the busiest rank in a typical step."""

    @property
    def peak(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool | None:
        return None if self.hardware.usable is None else self.peak <= self.hardware.usable

    @property
    def checkpoint_bytes(self) -> int:
        return 4 * self.outline.trainable_parameters * (1 + moments(self.recipe) * (not self.recipe.save_weights_only))


@contextmanager
def open_planner(recipe: Recipe, inputs: Inputs) -> Iterator["Planner"]:
    with ExitStack() as cleanup:
        ranks = recipe.tp_config.tensor_parallel_degree
        yield Planner(
            Base.find(recipe.model), inputs, cleanup.enter_context(pretend_mesh(ranks)) if ranks > 1 else None
        )


class Planner:
    """Estimates a recipe and its variants, which share its base model and its tensor and pipeline degrees."""

    def __init__(self, base: Base, inputs: Inputs, mesh: torch.distributed.DeviceMesh | None) -> None:
        self._base, self._inputs, self._mesh = base, inputs, mesh
        self._specs: dict[bool, ModelSpec] = {}
        self._outlines: dict[tuple[object, ...], Outline] = {}
        self._rules: dict[int, PackingRules] = {}
        self._traces: dict[tuple[int, TraceSettings], Trace] = {}

    def estimate(self, recipe: Recipe, hardware: Hardware, grows: bool = True) -> Estimate:
        """Unless it `grows`, whatever is automatic on a GPU takes the least memory, which tells whether it can fit."""
        degrees = hardware.degrees(recipe)
        outline = self._outline(recipe, degrees, hardware)
        work = Workload.of(recipe, self._inputs.data)
        if work.longest not in self._rules:
            self._rules[work.longest] = choose_packing_rules(recipe, outline.spec, degrees, work.longest)
        rules, fsdp = self._rules[work.longest], recipe.fsdp_config
        stages = outline.stages(degrees.pipeline)
        ranks = [Rank(recipe, hardware, degrees, outline, stage, index) for index, stage in enumerate(stages)]
        gathered = (
            precision_policy(fsdp, outline.dtype, recipe.model.uses_lora).param_dtype
            if fsdp and uses_fsdp(recipe, degrees)
            else None
        )

        def trace_of(lengths: tuple[int, ...], recomputes: bool) -> Trace:
            settings = TraceSettings(lengths, rules, gathered or torch.float32, recomputes)
            if (key := (id(outline), settings)) not in self._traces:
                self._traces[key] = trace_pass(outline, settings)
            return self._traces[key]

        def recomputed(kept: int) -> list[int]:
            return [block for stage in stages for block in list(stage.blocks)[: max(len(stage.blocks) - kept, 0)]]

        def replay(lengths: tuple[int, ...], microbatches: int, kept: int) -> list[Ledger]:
            trace = trace_of(lengths, recomputes=not kept)
            if kept and recomputed(kept):
                trace = trace.with_blocks_of(trace_of(lengths, recomputes=True), recomputed(kept))
            return [rank.replay(trace, microbatches) for rank in ranks]

        def headroom_after(lengths: tuple[int, ...], kept: int) -> float:
            in_step = work.microbatches(degrees.data, lengths, rules, typical=False) if degrees.pipeline > 1 else 0
            ledgers = replay(lengths, max(in_step, rules.fewest_microbatches + 1), kept)
            return (hardware.usable or 0) - max(ledger.peak for ledger in ledgers)

        example, is_auto = (work.longest,) * work.sequences_per_example, recipe.device_train_microbatch_size == "auto"
        capacity = sum(example) if hardware.is_gpu else cpu_tokens(self._base.config, work.longest)
        if recipe.device_train_microbatch_size != "auto":
            capacity = recipe.device_train_microbatch_size * recipe.seq_len_of(recipe.train_loader)
        lengths = work.fullest_microbatch(degrees.data, capacity, rules)

        mode, deepest = recipe.recomputation(hardware.is_gpu), max(len(stage.blocks) for stage in stages)
        kept = 0 if mode is True else deepest
        if mode == "auto" and not hardware.is_gpu:
            kept = cpu_kept_blocks(self._base.config, capacity, hardware.world_size)
        elif mode == "auto" and not grows:
            kept = 0
        elif mode == "auto" and hardware.usable:
            kept = largest_that_fits(partial(headroom_after, lengths), headroom_after(lengths, 0), deepest)

        if is_auto and hardware.is_gpu and hardware.usable and grows and may_grow(recipe):
            most = len(work.fullest_microbatch(degrees.data, MOST_GPU_TOKENS, rules)) // len(example)
            most = min(most, MOST_GPU_TOKENS // capacity)
            activations = max(ledger.at_peak["activations"] for ledger in replay(example, 1, kept))
            at_rest = headroom_after(example, kept) + activations
            capacity *= max(largest_that_fits(lambda count: headroom_after(example * count, kept), at_rest, most), 1)
            lengths = work.fullest_microbatch(degrees.data, capacity, rules)

        most, usual = (work.microbatches(degrees.data, lengths, rules, typical) for typical in (False, True))
        ledgers = replay(lengths, most, kept)
        fullest = max(range(len(ranks)), key=lambda index: ledgers[index].peak)
        typical = ledgers if usual == most else replay(lengths, usual, kept)
        sent = max((ledger.sent for ledger in typical), key=_total)
        tokens = work.examples_per_rank(degrees.data) * work.sequences_per_example * work.mean
        filled = min(tokens / (usual * sum(lengths)), 1)
        return Estimate(
            recipe,
            hardware,
            degrees,
            outline,
            work,
            ranks[fullest].sharding,
            len(recomputed(kept)),
            sum(lengths),
            usual,
            ledgers[fullest].at_peak,
            max(ledger.host_peak for ledger in ledgers),
            {key: round(size * (filled if key in ("tensor", "pipeline") else 1)) for key, size in sent.items() if size},
        )

    def _outline(self, recipe: Recipe, degrees: Degrees, hardware: Hardware) -> Outline:
        dtype, is_gpu = hardware.dtype(recipe), hardware.is_gpu
        key = (recipe.model.uses_lora, recipe.model.quantization, recipe.tp_config, recipe.kernels, dtype, is_gpu)
        if key not in self._outlines:
            self._outlines[key] = Outline.of(recipe, self._spec(recipe, degrees), dtype, self._mesh, is_gpu)
        return self._outlines[key]

    def _spec(self, recipe: Recipe, degrees: Degrees) -> ModelSpec:
        if recipe.model.uses_lora not in self._specs:
            inputs, rows = self._inputs, self._base.config.get_text_config().vocab_size
            unread = range(rows, rows + len(recipe.tokenizer.add_tokens))
            new_ids = list(inputs.new_token_ids if inputs.tokenizer_size else unread)
            spec = specify_model(recipe, self._base, degrees, inputs.tokenizer_size or 0, new_ids)
            if inputs.data:
                check_data_fits(spec, inputs.data)
            self._specs[recipe.model.uses_lora] = spec
        return self._specs[recipe.model.uses_lora]


def _total(sent: dict[str, int]) -> int:
    return sum(sent.values())
