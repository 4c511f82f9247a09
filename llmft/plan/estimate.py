"""Estimates a recipe's memory and traffic on given hardware, for the placement that training's own code chooses."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property

from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from llmft.config.recipe import Recipe
from llmft.distributed.placement import Placement
from llmft.distributed.topology import Degrees
from llmft.layout.blueprint import Blueprint, Machine, PreparedModel, prepare_model
from llmft.layout.data_fit import check_data_fits, packing_rules_for
from llmft.layout.engine_loader import require_a_layout_that_samples
from llmft.layout.joint_model import join_adapters
from llmft.layout.memory import KEPT_WIDTHS, Headroom, LargestStep, checkpoint_bytes, fit_to_memory
from llmft.layout.model_spec import ModelSpec, assumed_token_ids, check_degrees, check_splits_by_heads, specify_model
from llmft.layout.placer import place
from llmft.layout.stages import head_cost
from llmft.layout.teacher import require_no_pipeline_for_teacher, specify_teacher, teacher_settings
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import empty_base
from llmft.plan.hardware import Hardware
from llmft.plan.replay import replay_step
from llmft.plan.trace import Tracer, pretend_mesh
from llmft.plan.weight_memory import Ledger, replay_teacher
from llmft.plan.workload import Inputs, Workload
from llmft.types.microbatch import PackingRules


@dataclass(frozen=True)
class Estimate:
    recipe: Recipe
    hardware: Hardware
    model: PreparedModel
    placement: Placement
    workload: Workload
    microbatch_tokens: int
    """The tokens of the fullest microbatch. A small step may have fewer than the placement allows."""
    microbatches: int
    memory: dict[str, int]
    """The bytes that the fullest rank holds at its peak, by kind."""
    host_bytes: int
    sent: dict[str, int]
    """The bytes that the busiest rank sends in a typical step, by purpose."""

    @property
    def peak(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool | None:
        if self.hardware.usable is None:
            return None
        return self.peak <= self.hardware.usable and self.host_bytes <= self.hardware.usable_on_host

    @property
    def checkpoint_bytes(self) -> int:
        return checkpoint_bytes(self.recipe, self.model.trainable_parameters)


@contextmanager
def open_planner(recipe: Recipe, inputs: Inputs, world_size: int) -> Iterator["Planner"]:
    with ExitStack() as cleanup:
        mesh_of = cache(lambda ranks: cleanup.enter_context(pretend_mesh(ranks, world_size)) if ranks > 1 else None)
        yield Planner(Base.find(recipe.model), inputs, mesh_of)


class Planner:
    """Estimates a recipe and its variants, which share its base model. It caches whatever is slow to make."""

    def __init__(self, base: Base, inputs: Inputs, mesh_of: Callable[[int], DeviceMesh | None]) -> None:
        self._base = base
        self._inputs = inputs
        self._mesh_of = mesh_of
        self._specs: dict[Hashable, ModelSpec] = {}
        self._models: dict[Hashable, PreparedModel] = {}
        self._tracers: dict[Hashable, Tracer] = {}
        self._teacher_specs: dict[str, ModelSpec | None] = {}
        self._rules: dict[Hashable, PackingRules] = {}

    def check_layout(self, recipe: Recipe, spec: ModelSpec, degrees: Degrees) -> None:
        """Raises `LayoutError` for degrees that training would refuse from the config."""
        check_degrees(recipe.model, spec.base, self._plain_model, degrees)
        check_splits_by_heads(spec.base, spec.shortcuts, degrees)
        for run in recipe.runs:
            require_a_layout_that_samples(run.objective, degrees)
            require_no_pipeline_for_teacher(run, degrees)

    @cached_property
    def _plain_model(self) -> PreTrainedModel:
        return empty_base(self._base)

    def estimate(self, recipe: Recipe, hardware: Hardware, grows: bool = True) -> Estimate:
        """With `grows=False`, a GPU's `auto` settings take the least memory, which shows whether the run can fit."""
        machine = hardware.machine(recipe, self._mesh_of(recipe.tp_config.tensor_parallel_degree))
        tracer = self._tracer(recipe, machine)
        ranks = machine.degrees.data
        model = tracer.model
        inputs = self._inputs
        workload = Workload.of_job(recipe, inputs) if recipe.adapter_recipes else Workload.of(recipe, inputs.data)
        longest_recipe = max(recipe.runs, key=lambda run: run.seq_len_of(run.train_loader))
        self.check_layout(recipe, model.spec, machine.degrees)
        if (key := (workload.longest, machine.degrees)) not in self._rules:
            self._rules[key] = packing_rules_for(recipe, model.spec, machine.degrees, workload.longest)
        rules = self._rules[key]
        longest_example = (workload.longest,) * workload.sequences_per_example
        step = LargestStep(longest_example, workload.examples_per_rank(ranks), rules.fewest_microbatches)

        teachers = self._teachers(recipe, model.spec, machine)

        def replay_teachers(lengths: tuple[int, ...], microbatches: int) -> list[Ledger]:
            rank_tokens = sum(lengths) // machine.degrees.context
            return [replay_teacher(*teacher, hardware.is_gpu, rank_tokens, microbatches) for teacher in teachers]

        def replay(placement: Placement, lengths: tuple[int, ...], microbatches: int) -> list[Ledger]:
            trace = tracer.trace(placement, lengths, rules)
            return replay_step(model, placement, recipe, hardware.is_gpu, trace, microbatches)

        def computed_headroom(placement: Placement, tokens: int) -> float:
            """Returns the bytes left on the fullest GPU with a microbatch of `tokens`, or between steps for 0."""
            lengths = sum(step.fullest_microbatch(tokens), ()) or longest_example
            in_step = workload.microbatches(ranks, lengths, rules, typical=False) if rules.pipeline_stages > 1 else 0
            ledgers = replay(placement, lengths, max(in_step, rules.fewest_microbatches + 1))
            used = [ledger.peak - (0 if tokens else ledger.at_peak["activations"]) for ledger in ledgers]
            return (hardware.usable or 0) - max(used) - sum(ledger.peak for ledger in replay_teachers(lengths, 1))

        headroom: Headroom | None = computed_headroom if hardware.usable else None
        if not grows:
            headroom = _nothing_left
        if machine.degrees.pipeline > 1:  # The cached model may have been made for a layout without stages.
            model = replace(model, spec=replace(model.spec, head_cost=head_cost(self._plain_model)))
        placement = place(model, machine)
        placement = fit_to_memory(placement, longest_recipe, model.spec, step, hardware.is_gpu, headroom)

        lengths = workload.fullest_microbatch(ranks, placement.microbatch_tokens, rules)
        # The peak comes in a step of the longest examples, while the traffic is that of a typical step.
        worst_count = workload.microbatches(ranks, lengths, rules, typical=False)
        typical_count = workload.microbatches(ranks, lengths, rules, typical=True)
        ledgers = replay(placement, lengths, worst_count)
        typical_ledgers = ledgers if typical_count == worst_count else replay(placement, lengths, typical_count)
        sent = max((ledger.sent for ledger in typical_ledgers), key=lambda sent: sent.total())
        teacher_ledgers = replay_teachers(lengths, typical_count)
        sent = sum((ledger.sent for ledger in teacher_ledgers), sent)
        memory = max(ledgers, key=lambda ledger: ledger.peak).at_peak
        if model.spec.processor:
            for_an_image = self._image_bytes(model, placement)
            # A tower runs before the language model's activations exist, and its backward after they are freed.
            beside = memory["activations"] if machine.degrees.pipeline > 1 else 0
            memory = memory | {"activations": max(memory["activations"], for_an_image + beside)}
        if teacher_ledgers:
            memory = memory | {"teacher": sum(ledger.peak for ledger in teacher_ledgers)}
        # The activations that are sent scale with the tokens that a typical step really has. The weights do not.
        tokens = workload.examples_per_rank(ranks) * workload.sequences_per_example * workload.mean
        filled = min(tokens / (typical_count * sum(lengths)), 1)
        shares = {"tensor": filled, "pipeline": filled, "context": filled}
        return Estimate(
            recipe=recipe,
            hardware=hardware,
            model=model,
            placement=placement,
            workload=workload,
            microbatch_tokens=sum(lengths),
            microbatches=typical_count,
            memory=memory,
            host_bytes=max(ledger.host_peak for ledger in ledgers)
            + sum(ledger.host_peak for ledger in teacher_ledgers),
            sent={kind: round(size * shares.get(kind, 1)) for kind, size in sent.items() if size},
        )

    def _image_bytes(self, model: PreparedModel, placement: Placement) -> int:
        """Returns the bytes of the activations that the vision tower holds for the largest image."""
        assert model.scorer.vision and model.spec.processor
        config = model.spec.base.config.vision_config
        layers = getattr(config, "depth", None) or config.num_hidden_layers
        kept_layers = 1 if model.scorer.vision.tower.is_frozen_up_to_the_projector else layers
        return KEPT_WIDTHS * self._most_patches * config.hidden_size * kept_layers * placement.dtype.itemsize

    @cached_property
    def _most_patches(self) -> int:
        """Counts the patches of the largest image of the longest example with images, or else of a test image."""
        inputs = next(iter(self._inputs.by_adapter.values()), self._inputs)
        assert inputs.processor is not None
        images = inputs.processor.probes[0].images
        if inputs.data and (train := inputs.data.train).has_images.any():
            images = train[int((train.lengths * train.has_images).argmax())][0].images
        pixels = inputs.processor.inputs(max(images, key=lambda image: image.length))["pixel_values"]
        config = self._base.config.vision_config
        return int(pixels.numel() // (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1)))

    def _teachers(self, recipe: Recipe, student: ModelSpec, machine: Machine) -> list[tuple[PreparedModel, Placement]]:
        found = []
        runs_by_teacher = {teaching.teacher: run for run in recipe.runs if (teaching := run.objective.teaching)}
        for name, run in runs_by_teacher.items():
            if name not in self._teacher_specs:
                self._teacher_specs[name] = specify_teacher(run, student, machine.degrees, self._inputs.tokenizer)[1]
            teacher = self._teacher_specs[name]
            assert teacher is not None
            blueprint = Blueprint(replace(teacher, settings=teacher_settings(run)))
            model = prepare_model(blueprint, machine, with_weights=False)
            found.append((model, place(model, machine)))
        return found

    def _tracer(self, recipe: Recipe, machine: Machine) -> Tracer:
        """Variants that differ only in placement share a model, and at the same context degree also its traces."""
        settings = recipe.model
        key = settings.uses_lora, settings.quantization, recipe.tp_config, recipe.kernels, machine.dtype, machine.device
        if key not in self._models:
            runs = {
                name: (run, self._spec(run, self._inputs.of_adapter(name), machine))
                for name, run in recipe.adapter_recipes.items()
            }
            joint = join_adapters(runs, machine.dtype, with_weights=False) if runs else None
            spec = next(iter(runs.values()))[1] if runs else self._spec(recipe, self._inputs, machine)
            self._models[key] = prepare_model(Blueprint.of(recipe, spec, joint), machine, with_weights=False)
        return self._tracers.setdefault((key, recipe.cp_config), Tracer(self._models[key], machine))

    def _spec(self, recipe: Recipe, inputs: Inputs, machine: Machine) -> ModelSpec:
        labels = (inputs.data.objective if inputs.data else recipe.objective).head_labels
        key = recipe.model.model_dump_json(include={"lora", "pretrained_lora_id_or_path"}), labels
        if key not in self._specs:
            new_ids = list(inputs.new_token_ids) if inputs.tokenizer_size else assumed_token_ids(recipe, self._base)
            spec = specify_model(
                recipe.model,
                self._base.with_head(labels),
                machine.degrees,
                inputs.tokenizer_size or 0,
                new_ids,
                processor=inputs.processor,
            )
            if inputs.data:
                check_data_fits(spec, inputs.data, is_sampled=recipe.objective.sampling is not None, is_resumed=False)
            self._specs[key] = spec
        return replace(self._specs[key], settings=recipe.model)  # A variant may differ in its quantisation.


def _nothing_left(placement: Placement, tokens: int) -> float:
    return -1.0
