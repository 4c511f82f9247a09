"""Trains a tiny copy of the model in the recipe's layout and in the plain loop, and prints how far apart they end."""

import io
import json
import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from llmft.builder.job import train
from llmft.builder.summary import describe_layout, describe_reduction
from llmft.checkpoint.reader import open_checkpoint
from llmft.config.model import Model
from llmft.config.recipe import Recipe
from llmft.data.images.processor import ImageProcessor
from llmft.distributed.device import exact_fp32
from llmft.distributed.placement import Placement
from llmft.distributed.topology import Degrees, Topology
from llmft.io import console
from llmft.io.repository import Repository
from llmft.layout.blueprint import Blueprint, Machine, prepare_model
from llmft.layout.data_fit import warn_of_too_few_positions
from llmft.layout.joint_model import join_adapters
from llmft.layout.memory import may_need_tiles
from llmft.layout.model_spec import assumed_token_ids, specify_model
from llmft.layout.placer import place
from llmft.model.adapters.saved_adapter import saved_tensor_names
from llmft.model.adapters.wrapper_names import class_that_fits
from llmft.model.loading.architectures import auto_class
from llmft.model.loading.base import Base
from llmft.model.loading.structure import is_within
from llmft.model.probing.tiny_model import quietly
from llmft.objectives.plugged import Plugged
from llmft.verify import plain_loop, tiny_run, tiny_vision
from llmft.verify.plain_loop import Row, Trajectory
from llmft.verify.plain_loss import PlainLoss, with_plugin_calls

_TOLERANCES = {"loss": 1e-5, "gradient norm": 1e-4, "weights": 1e-5}
_CHAOS = 0.1  # If rounding alone moves the plain loop's gradient norm this far, no difference means anything.


class Verdict(Enum):
    """The outcomes, from best to worst."""

    PASS = "PASS: this layout matches the plain loop."
    UNDECIDED = "UNDECIDED: this tiny model amplifies rounding, and the plain loop differs from itself as much."
    FAIL = "FAIL: this layout does not match the plain loop. Do not train with it."


def verify(recipe: Recipe, topology: Topology) -> bool:
    logging.disable_progress_bar()
    with redirect_stderr(io.StringIO()):
        processor = tiny_vision.processor_of(recipe)
    placement = _real_placement(recipe, topology, processor)
    adapters = _one_of_each_kind(recipe.adapter_recipes)
    runs = adapters or {"": recipe}
    with ExitStack() as cleanup:
        folder = prepare_files(recipe, topology, cleanup, processor)
        if recipe.model.quantization:
            method = "QLoRA"
        elif recipe.model.uses_lora:
            method = "LoRA"
        else:
            method = "full fine-tune"
        kind = Base.find(recipe.model).config.model_type
        objectives = " and ".join(dict.fromkeys(run.objective.title for run in runs.values()))
        console.say(f"Model   a tiny random {kind}, {method}, {objectives}{', with images' if processor else ''}")
        if adapters:
            console.say(f"Job     {', '.join(adapters)} together, each against a plain loop of its own")
        console.say(f"Layout  {describe_layout(placement, recipe.fsdp_config)}")
        console.say(f"Modes   as the real model's: {', '.join(_modes(placement))}")
        console.say(f"Method  {tiny_run.STEPS} AdamW steps in fp32, with no dropout and no router loss")
        with redirect_stdout(io.StringIO()), exact_fp32():
            if adapters:
                train(tiny_run.tiny_job(adapters, topology.degrees, folder), topology, forced=placement)
            else:
                train(tiny_run.tiny_recipe(recipe, topology.degrees, folder), topology, forced=placement)

        def judge() -> bool:
            verdicts = []
            for name, run in runs.items():
                run_folder = folder / "run" / name
                run_plain_loop = partial(plain_trajectory, run, topology.degrees, folder / name, run_folder=run_folder)
                # Advantages sum to zero, and a divergence is a difference. Such a loss can be far smaller than the
                # terms whose rounding errors it carries, so its error is measured relative to at least 1.
                smallest_loss = 1.0 if run.objective.sampling or run.objective.teaching else 0.0
                verdicts.append(_judge(name, trained_trajectory(run_folder), run_plain_loop, smallest_loss))
            worst = max(verdicts, key=list(Verdict).index)
            console.say(f"\n{worst.value}")
            return worst is Verdict.PASS

        return topology.channel.from_first(judge)


def _one_of_each_kind(recipes: dict[str, Recipe]) -> dict[str, Recipe]:
    """Chooses the adapters to verify: the first of each kind, and always the job's first two.

    Adapters are of one kind if they differ only in settings that the tiny run replaces, such as the learning rate.
    """
    first_of_kind: dict[tuple[str, str], str] = {}
    for name, recipe in recipes.items():
        first_of_kind.setdefault((recipe.model.model_dump_json(), repr(recipe.objective)), name)
    names = {*first_of_kind.values(), *list(recipes)[:2]}
    return {name: recipe for name, recipe in recipes.items() if name in names}


def _real_placement(recipe: Recipe, topology: Topology, processor: ImageProcessor | None) -> Placement:
    """Returns the placement that `llmft train` would choose here. A tiny model's sizes would lead to other modes."""
    machine = Machine.of(recipe.layout, topology)
    base = Base.find(recipe.model)
    with redirect_stderr(io.StringIO()):  # The tiny model's run prints the same notices.
        distinct_runs = {_model_key(run): run for run in recipe.runs}
        specs = {
            key: specify_model(
                run.model,
                base.with_head(run.objective.head_labels),
                topology.degrees,
                0,
                assumed_token_ids(recipe, base),
                processor=processor,
            )
            for key, run in distinct_runs.items()
        }
        runs = {name: (run, specs[_model_key(run)]) for name, run in recipe.adapter_recipes.items()}
        joint = join_adapters(runs, machine.dtype, with_weights=False) if runs else None
    model = prepare_model(Blueprint.of(recipe, next(iter(specs.values())), joint), machine, with_weights=False)
    recomputation = recipe.recomputation(machine.is_gpu)
    kept_blocks = None
    if recomputation == "auto":
        kept_blocks = 1  # How many blocks `auto` recomputes depends on the data, so try both kept and recomputed ones.
    elif recomputation:
        kept_blocks = 0
    is_long = may_need_tiles(max(run.seq_len_of(run.train_loader) for run in recipe.runs), machine.is_gpu)
    tiles = is_long and kept_blocks is not None and model.spec.can_tile_mlps
    warn_of_too_few_positions(recipe, base.config)
    return replace(place(model, machine), kept_blocks=kept_blocks, mlp_tiles=3 if tiles else 1)


def _model_key(recipe: Recipe) -> tuple[str, tuple[str, ...]]:
    return recipe.model.model_dump_json(), recipe.objective.head_labels


def _modes(placement: Placement) -> list[str]:
    modes = [describe_reduction(placement)]
    if placement.fsdp and placement.fsdp.keeps_base_gathered:
        modes.append("base kept gathered")
    if placement.kept_blocks is not None:
        modes.append("some blocks recomputed" if placement.kept_blocks else "all blocks recomputed")
    if placement.mlp_tiles > 1:
        modes.append("MLPs in tiles")
    if placement.fuses_kernels:
        modes.append("fused kernels")
    return modes


def prepare_files(
    recipe: Recipe, topology: Topology, cleanup: ExitStack, processor: ImageProcessor | None = None
) -> Path:
    """Has the first rank write the tiny run's files to a folder that lasts as long as `cleanup`. All ranks call it."""

    def prepare() -> str:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="llmft-verify-"))
        with quietly():
            for name, run in (_one_of_each_kind(recipe.adapter_recipes) or {"": recipe}).items():
                tiny_run.write_files(run, topology.degrees, Path(folder, name), processor)
        return folder

    return Path(topology.channel.from_first(prepare))


def trained_trajectory(run: Path) -> Trajectory:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    checkpoint = open_checkpoint(run)
    weights = {name: checkpoint.read_weight(name) for name in checkpoint.weight_shapes}
    return Trajectory([line["loss"] for line in lines], [line["grad_norm"] for line in lines], weights)


def plain_trajectory(
    recipe: Recipe, degrees: Degrees, folder: Path, nudges: bool, run_folder: Path | None = None
) -> Trajectory:
    """Trains the tiny model in the plain loop. For an objective that samples, it reuses the samples in `run_folder`.

    With `nudges`, each weight is first changed by about one rounding error, to show how far rounding moves the result.
    """
    settings = recipe.model
    adapter = folder / "adapter" if recipe.model.uses_lora else None
    tiny = tiny_run.tiny_recipe(recipe, degrees, folder)
    objective = tiny.objective.for_a_run()
    run_folder = run_folder or folder / "run"
    steps = tiny_run.rows_of(tiny, degrees, folder, run_folder)
    with quietly():
        images = tiny_run.images_of(folder)
        saved = Repository.of_adapter(tiny.model)
        base = class_that_fits(Base.find(tiny.model), saved_tensor_names(saved) if saved else ())
        model_class = auto_class(base.config, base.as_wrapper or images is not None, objective.head_labels)
        model = plain_loop.load(model_class, folder / "model", settings.trust_remote_code)
        towers = tiny_run.towers_of(model)
        trained = images.find_parts(model, towers).trained(settings.train_vision) if images else ()
        model = plain_loop.for_training(model, adapter, bool(settings.quantization), towers)
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= is_within(name, trained) or not is_within(name, towers)
        if nudges:
            for parameter in model.parameters():
                parameter.data *= 1 + 1e-7 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
        teacher = _plain_teacher(settings, folder / "teacher") if objective.teaching else None
        loss_of: Callable[[list[Row]], torch.Tensor] = PlainLoss(
            model, objective, teacher, tiny.seq_len_of(tiny.train_loader), images
        )
        if isinstance(objective, Plugged):
            loss_of = with_plugin_calls(loss_of, objective.plugin, run_folder)
        return plain_loop.train(model, steps, loss_of)


def _plain_teacher(settings: Model, folder: Path) -> Any:
    base = Base.find(Model(pretrained_model_name_or_path=str(folder), trust_remote_code=settings.trust_remote_code))
    teacher = plain_loop.load(auto_class(base.config), folder, settings.trust_remote_code).requires_grad_(False)
    return plain_loop.for_training(teacher, None, bool(settings.quantization)).eval()


def _judge(
    adapter: str, found: Trajectory, run_plain_loop: Callable[[bool], Trajectory], smallest_loss: float
) -> Verdict:
    """Prints how the run compares with the plain loop. The argument of `run_plain_loop` is whether to nudge it."""
    expected = run_plain_loop(False)
    if adapter:
        console.say(f"\nAdapter {adapter}")
    rows = [["step", "loss", "plain loop", "grad norm", "plain loop"]]
    for step, values in enumerate(zip(found.losses, expected.losses, found.norms, expected.norms, strict=True), 1):
        rows.append([str(step), *(f"{value:.6f}" for value in values)])
    console.say("\n" + console.table(rows, "lrrrr"))

    gaps = differences(found, expected, smallest_loss)
    failed = [name for name, difference in gaps.items() if not difference <= _TOLERANCES[name]]
    console.say("\nLargest difference (relative; absolute for weights)")
    rows = [
        [name, f"{difference:.1e}", f"{'OVER' if name in failed else 'within'} {_TOLERANCES[name]:.0e}"]
        for name, difference in gaps.items()
    ]
    console.say(console.table(rows, "lrl"))
    if not failed:
        return Verdict.PASS
    # A difference proves nothing if the plain loop, with its weights nudged, differs from itself about as much.
    rounding = differences(run_plain_loop(True), expected, smallest_loss)
    is_chaotic = rounding["gradient norm"] > _CHAOS
    is_rounding = is_chaotic or all(gaps[name] < 10 * rounding[name] for name in failed)
    return Verdict.UNDECIDED if is_rounding else Verdict.FAIL


def differences(found: Trajectory, expected: Trajectory, smallest_loss: float = 0.0) -> dict[str, float]:
    """Returns the largest relative difference in the loss and the gradient norm, and absolute one in the weights."""
    names = found.weights.keys() if found.weights.keys() == expected.weights.keys() else ()
    gaps = [(found.weights[name] - expected.weights[name]).abs().max().item() for name in names]
    losses = [abs(a - b) / max(abs(b), smallest_loss) for a, b in zip(found.losses, expected.losses, strict=True)]
    norms = [abs(a - b) / abs(b) for a, b in zip(found.norms, expected.norms, strict=True)]
    return {"loss": _largest(losses), "gradient norm": _largest(norms), "weights": _largest(gaps)}


def _largest(gaps: list[float]) -> float:
    """Python's `max` would pass over a NaN, which must count as a failure."""
    return max((math.inf if math.isnan(gap) else gap for gap in gaps), default=math.inf)
