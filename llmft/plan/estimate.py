"""From a recipe and hardware to the figures of a plan."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from llmft.builder.compatibility import check_data_fits, choose_format
from llmft.builder.model import Blueprint, draw_blueprint
from llmft.builder.sizing import cpu_tokens, largest_that_fits, may_grow
from llmft.config.recipe import Recipe
from llmft.microbatch import Format
from llmft.model.base import Base
from llmft.parallel.fsdp import Sharding, precision_policy
from llmft.plan.fakes import pretend_mesh
from llmft.plan.hardware import Hardware
from llmft.plan.ledger import Ledger
from llmft.plan.outline import Outline
from llmft.plan.replay import Rank, moments, uses_fsdp
from llmft.plan.tracing import Pass, Trace, trace_pass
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
        self._blueprints: dict[bool, Blueprint] = {}
        self._outlines: dict[tuple[object, ...], Outline] = {}
        self._formats: dict[int, Format] = {}
        self._traces: dict[tuple[int, Pass], Trace] = {}

    def estimate(self, recipe: Recipe, hardware: Hardware, grows: bool = True) -> Estimate:
        """Unless it `grows`, an automatic microbatch on a GPU is the smallest, which is enough to tell what fits."""
        degrees = hardware.degrees(recipe)
        outline = self._outline(recipe, degrees, hardware.dtype(recipe))
        work = Workload.of(recipe, self._inputs.data)
        if work.longest not in self._formats:
            self._formats[work.longest] = choose_format(recipe, outline.blueprint, degrees, work.longest)
        form, fsdp = self._formats[work.longest], recipe.fsdp_config
        stages = outline.stages(degrees.pipeline)
        ranks = [Rank(recipe, hardware, degrees, outline, stage, index) for index, stage in enumerate(stages)]
        gathered = (
            precision_policy(fsdp, outline.dtype, recipe.model.uses_lora).param_dtype
            if fsdp and uses_fsdp(recipe, degrees)
            else None
        )

        def trace_of(lengths: tuple[int, ...]) -> Trace:
            offloads = bool(fsdp and fsdp.activation_cpu_offload)
            settings = Pass(lengths, form, gathered or torch.float32, recipe.recomputes_activations, offloads)
            if (key := (id(outline), settings)) not in self._traces:
                self._traces[key] = trace_pass(outline, settings)
            return self._traces[key]

        def replay(lengths: tuple[int, ...], microbatches: int) -> list[Ledger]:
            return [rank.replay(trace_of(lengths), microbatches) for rank in ranks]

        def headroom_after(sequences: int) -> float:
            lengths = (work.longest,) * sequences
            in_step = work.microbatches(degrees.data, lengths, form, typical=False) if degrees.pipeline > 1 else 0
            ledgers = replay(lengths, max(in_step, form.fewest_microbatches + 1))
            return (hardware.usable or 0) - max(ledger.peak for ledger in ledgers)

        capacity = work.longest
        if recipe.device_train_microbatch_size != "auto":
            capacity = recipe.device_train_microbatch_size * recipe.seq_len_of(recipe.train_loader)
        elif not hardware.is_gpu:
            capacity = cpu_tokens(self._base.config, work.longest)
        elif hardware.usable and grows and may_grow(recipe):
            most = len(work.fullest_microbatch(degrees.data, work.step_size * work.longest * 2, form))
            at_rest = headroom_after(1) + max(ledger.at_peak["activations"] for ledger in replay((work.longest,), 1))
            capacity *= largest_that_fits(headroom_after, at_rest, most)

        lengths = work.fullest_microbatch(degrees.data, capacity, form)
        most, usual = (work.microbatches(degrees.data, lengths, form, typical) for typical in (False, True))
        ledgers = replay(lengths, most)
        fullest = max(range(len(ranks)), key=lambda index: ledgers[index].peak)
        sent = max((ledger.sent for ledger in (ledgers if usual == most else replay(lengths, usual))), key=_total)
        tokens = work.examples_per_rank(degrees.data) * work.sequences_per_example * work.mean
        filled = min(tokens / (usual * sum(lengths)), 1)
        return Estimate(
            recipe,
            hardware,
            degrees,
            outline,
            work,
            ranks[fullest].sharding,
            sum(lengths),
            usual,
            ledgers[fullest].at_peak,
            max(ledger.host_peak for ledger in ledgers),
            {key: round(size * (filled if key in ("tensor", "pipeline") else 1)) for key, size in sent.items() if size},
        )

    def _outline(self, recipe: Recipe, degrees: Degrees, dtype: torch.dtype) -> Outline:
        key = (recipe.model.uses_lora, recipe.model.quantization, recipe.tp_config, dtype)
        if key not in self._outlines:
            self._outlines[key] = Outline.of(recipe, self._blueprint(recipe, degrees), dtype, self._mesh)
        return self._outlines[key]

    def _blueprint(self, recipe: Recipe, degrees: Degrees) -> Blueprint:
        if recipe.model.uses_lora not in self._blueprints:
            inputs, rows = self._inputs, self._base.config.get_text_config().vocab_size
            unread = range(rows, rows + len(recipe.tokenizer.add_tokens))
            new_ids = list(inputs.new_token_ids if inputs.tokenizer_size else unread)
            blueprint = draw_blueprint(recipe, self._base, degrees, inputs.tokenizer_size or 0, new_ids)
            if inputs.data:
                check_data_fits(blueprint, inputs.data)
            self._blueprints[recipe.model.uses_lora] = blueprint
        return self._blueprints[recipe.model.uses_lora]


def _total(sent: dict[str, int]) -> int:
    return sum(sent.values())
