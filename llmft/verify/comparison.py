"""Trains the miniature in the recipe's layout and in the plain loop, and prints how far apart they end."""

import io
import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

import torch
from transformers.utils import logging

from llmft import console
from llmft.builder.layout import check_layout_is_possible
from llmft.builder.summary import describe_layout
from llmft.builder.trainer import train
from llmft.checkpoint.opening import open_checkpoint
from llmft.config.recipe import Recipe
from llmft.device import exact_fp32
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import empty_transformer
from llmft.model.probing.tiny_model import quietly
from llmft.topology import Degrees, Topology
from llmft.verify import reference, tiny_run
from llmft.verify.reference import Trajectory

_TOLERANCES = {"loss": 1e-5, "gradient norm": 1e-4, "weights": 1e-5}


def verify(recipe: Recipe, topology: Topology) -> bool:
    logging.disable_progress_bar()
    base, degrees = Base.find(recipe.model), topology.degrees
    check_layout_is_possible(recipe, base, empty_transformer(base.config, base.trust_remote_code), degrees)
    with ExitStack() as cleanup:
        folder = prepare_files(recipe, topology, cleanup)
        method = "QLoRA" if recipe.model.quantization else "LoRA" if recipe.model.uses_lora else "full fine-tune"
        console.say(f"Model   a tiny random {base.config.model_type}, {method}, {recipe.objective.name.upper()}")
        console.say(f"Layout  {describe_layout(recipe, degrees)}")
        console.say(f"Method  {tiny_run.STEPS} AdamW steps in fp32, with no dropout and no router loss")
        with redirect_stdout(io.StringIO()), exact_fp32():
            train(tiny_run.tiny_recipe(recipe, degrees, folder), topology)
        plain = partial(plain_trajectory, recipe, degrees, folder)
        return topology.channel.from_first(lambda: _judge(trained_trajectory(folder / "run"), plain))


def prepare_files(recipe: Recipe, topology: Topology, cleanup: ExitStack) -> Path:
    """The first rank writes the tiny model and its data to a folder that lasts as long as `cleanup`. Collective."""

    def prepare() -> str:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="llmft-verify-"))
        with quietly():
            tiny_run.write_files(recipe, topology.degrees, Path(folder))
        return folder

    return Path(topology.channel.from_first(prepare))


def trained_trajectory(run: Path) -> Trajectory:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    checkpoint = open_checkpoint(run)
    weights = {
        name.removeprefix("model/"): checkpoint.read(name) for name in checkpoint.shapes if name.startswith("model/")
    }
    return Trajectory([line["loss"] for line in lines], [line["grad_norm"] for line in lines], weights)


def plain_trajectory(recipe: Recipe, degrees: Degrees, folder: Path, nudges: bool) -> Trajectory:
    settings, adapter = recipe.model, folder / "adapter" if recipe.model.uses_lora else None
    dpo = recipe.objective.model_dump(exclude={"name"}) if recipe.objective.name == "dpo" else None
    with quietly():
        model = reference.load(folder / "model", adapter, bool(settings.quantization), settings.trust_remote_code)
        for parameter in model.parameters() if nudges else ():
            parameter.data *= 1 + 1e-7 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
        return reference.train(model, tiny_run.make_rows(degrees), dpo)


def _judge(found: Trajectory, plain: Callable[[bool], Trajectory]) -> bool:
    expected = plain(False)
    console.say(f"\n{'step':<6}{'loss':>12}{'plain loop':>12}{'grad norm':>14}{'plain loop':>12}")
    for step, row in enumerate(zip(found.losses, expected.losses, found.norms, expected.norms, strict=True), 1):
        console.say(f"{step:<6}{row[0]:>12.6f}{row[1]:>12.6f}{row[2]:>14.6f}{row[3]:>12.6f}")

    gaps = differences(found, expected)
    failed = [name for name, difference in gaps.items() if not difference <= _TOLERANCES[name]]
    console.say("\nLargest difference (relative; absolute for weights)")
    for name, difference in gaps.items():
        console.say(f"{name:<15}{difference:>9.1e}  {'OVER' if name in failed else 'within'} {_TOLERANCES[name]:.0e}")
    if not failed:
        console.say("\nPASS: this layout matches the plain loop.")
        return True
    rounding = differences(plain(True), expected)
    if all(gaps[name] < 10 * rounding[name] for name in failed):
        console.say("\nUNDECIDED: this tiny model amplifies rounding, and the plain loop differs from itself as much.")
    else:
        console.say("\nFAIL: this layout does not match the plain loop. Do not train with it.")
    return False


def differences(found: Trajectory, expected: Trajectory) -> dict[str, float]:
    names = found.weights.keys() if found.weights.keys() == expected.weights.keys() else ()
    gaps = [(found.weights[name] - expected.weights[name]).abs().max().item() for name in names]
    return {
        "loss": max(abs(a - b) / abs(b) for a, b in zip(found.losses, expected.losses, strict=True)),
        "gradient norm": max(abs(a - b) / abs(b) for a, b in zip(found.norms, expected.norms, strict=True)),
        "weights": max(gaps, default=float("inf")),
    }
