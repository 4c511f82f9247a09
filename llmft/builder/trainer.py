"""Builds a run, and fails as early as it can: all that is cheap to check comes before the weights load."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import date

from transformers.utils import logging as transformers_logging

from llmft import console
from llmft import device as devices
from llmft.builder import compatibility, resuming
from llmft.builder.identity import identify
from llmft.builder.model import BuiltModel, ModelSpec, build_model, make_meta_model, specify_model
from llmft.builder.sizing import fit_to_memory
from llmft.builder.summary import print_summary
from llmft.checkpoint.opening import open_checkpoint
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.saving import Saver
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.recipe import Recipe
from llmft.data.order import Position, StepOrder
from llmft.data.preparing import Data, prepare_data
from llmft.data.stream import BatchStream
from llmft.data.tokenizer import HfTokenizer, load_tokenizer, tokenizer_files
from llmft.errors import DataError
from llmft.export.exporting import export_hf
from llmft.microbatch import PackingRules
from llmft.model.loading.base import Base
from llmft.optim.optimizer import Optimizer
from llmft.optim.schedule import make_schedule
from llmft.parallel.passes import Passes
from llmft.topology import Topology
from llmft.training import wandb_logger
from llmft.training.checkpoints import Checkpoints
from llmft.training.dpo import Dpo
from llmft.training.evaluation import Evaluator
from llmft.training.loop import Trainer
from llmft.training.objective import Sft
from llmft.training.reporting import Reporter
from llmft.training.samples import Sampler
from llmft.training.step import Stepper, first_loss_scale


@dataclass(frozen=True)
class _Run:
    """All that is settled before the weights load."""

    start: resuming.Start
    tokenizer: HfTokenizer
    data: Data
    spec: ModelSpec
    rules: PackingRules
    identity: RunIdentity
    progress: Progress
    order: StepOrder
    total_steps: int


def train(recipe: Recipe, topology: Topology) -> str:
    allocation = devices.reusing_freed_memory(topology.device) if topology.degrees.shard == 1 else nullcontext()
    with build_trainer(recipe, topology) as trainer, allocation:
        return trainer.run()


@contextmanager
def build_trainer(recipe: Recipe, topology: Topology) -> Iterator[Trainer]:
    if topology.is_first:
        wandb_logger.check_login(recipe.loggers.wandb)
    else:
        transformers_logging.set_verbosity_error()
    base = Base.find(recipe.model)
    folder = RunFolder(recipe.save_folder, topology)
    try:
        folder.claim()
        run = _settle(recipe, base, folder, topology)
        model = build_model(recipe, run.spec, topology)
        trainer = _connect(recipe, run, model, folder, topology)
        with trainer.reporter:
            yield trainer
    finally:
        folder.release()


def _settle(recipe: Recipe, base: Base, folder: RunFolder, topology: Topology) -> _Run:
    channel = topology.channel
    start = resuming.find_start(recipe, folder, channel)
    earlier = start.resumed.identity if start.resumed else None

    loaded = load_tokenizer(recipe)
    first_day = (earlier and earlier.prompt_format.get("date")) or channel.from_first(lambda: str(date.today()))
    data = prepare_data(recipe, loaded.tokenizer, date.fromisoformat(first_day))
    for notice in data.notices:
        console.notice(notice)
    if len(set(channel.gather(str([examples.fingerprint for examples in (data.train, *data.evals.values())])))) > 1:
        raise DataError("the nodes read different data. Give every node the same files.")
    order = StepOrder.of(recipe, data.train.lengths)

    spec = specify_model(recipe, base, topology.degrees, len(loaded.tokenizer), loaded.new_token_ids)
    compatibility.check_data_fits(spec, data)
    rules = compatibility.choose_packing_rules(recipe, spec, topology.degrees, compatibility.longest_sequence(data))
    dtype = devices.compute_dtype(recipe.precision, topology.device)
    devices.advise_fp16(recipe.precision, topology.device, "precision: amp_fp16")
    outline = make_meta_model(recipe, spec, dtype, with_weights=False)  # a wrong name should not cost a download
    identity = identify(recipe, spec, outline, data, earlier.run_id if earlier else None, channel)

    progress = Progress(order_seed=order.seed, rng_seed=recipe.seed, loss_scale=first_loss_scale(dtype))
    if checkpoint := start.resumed or start.initial_weights:
        resuming.check_same_model(checkpoint, identity, outline.model)
    if start.resumed:
        resuming.check_same_run(start.resumed, identity, order.seed)
        progress = start.resumed.progress
        order = replace(order, first_step=progress.step, start=Position(progress.epoch, progress.offset))
    total_steps = order.steps_in(recipe.max_duration)
    return _Run(start, loaded.tokenizer, data, spec, rules, identity, progress, order, total_steps)


def _connect(recipe: Recipe, run: _Run, model: BuiltModel, folder: RunFolder, topology: Topology) -> Trainer:
    data, order, progress, total_steps = run.data, run.order, run.progress, run.total_steps
    if topology.is_first and run.spec.lora:
        compatibility.warn_of_untrained_tokens(run.spec, set(model.trainable_shapes), run.tokenizer, data)
    optimizer = Optimizer(recipe.optimizer, model.parameters.weights)
    capacity = fit_to_memory(recipe, run.spec.base.config, model, run.rules, data.train, order.step_size)
    stream = BatchStream(topology, run.rules, capacity)
    eval_capacity = (recipe.device_eval_batch_size or 0) * recipe.seq_len_of(recipe.train_loader) or capacity
    evaluator = Evaluator(recipe, model.passes, replace(stream, capacity=eval_capacity), data.evals)
    sampler = Sampler(recipe, model.passes, stream, run.tokenizer, run.identity, data.evals)
    is_dpo = recipe.objective.name == "dpo"
    objective = Dpo(recipe, data.train, evaluator) if is_dpo else Sft(recipe.model.router_aux_loss_coef)
    checkpoints = Checkpoints(
        recipe,
        Saver(folder, topology, recipe.save_num_checkpoints_to_keep),
        run.identity,
        tokenizer_files(run.tokenizer),
        model.parameters,
        model.frozen_but_changed,
        optimizer,
        objective,
        export=export_hf,
    )
    print_summary(recipe, run.spec, model, data, order, total_steps, capacity)
    _restore(recipe, run, checkpoints, model.passes)
    folder.discard_after(progress.step if run.start.is_in_folder else 0)
    folder.require_space(*_space_needed(recipe, run, model, optimizer))

    schedule = make_schedule(recipe.scheduler, lambda duration: order.steps_in(duration, total_steps))
    stepper = Stepper(model.passes, model.parameters, objective, optimizer, schedule, recipe.algorithms)
    reporter = Reporter(recipe, folder, run.identity, progress.step, run.start.is_in_folder, total_steps, stepper)
    batches = stream.batches(data.train, map(order.indices, range(progress.step, total_steps)))
    return Trainer(recipe, order, total_steps, batches, stepper, evaluator, sampler, checkpoints, reporter, progress)


def _restore(recipe: Recipe, run: _Run, checkpoints: Checkpoints, passes: Passes) -> None:
    """First the weights of step 0, for the objective to see, and then the state to continue from."""
    resumed, initial, objective = run.start.resumed, run.start.initial_weights, checkpoints.objective
    if resumed:
        checkpoints.restore_objective(resumed)
    needed = objective.unprepared(map(run.order.indices, range(run.progress.step, run.total_steps)))
    if needed and resumed and recipe.load_path and recipe.load_weights_only:  # it goes further than was planned
        initial = open_checkpoint(recipe.load_path, passes.topology.channel)
    if initial:
        checkpoints.restore_weights(initial)
        passes.sharding.after_loading()
    if needed:
        objective.prepare(needed)
    if resumed:
        checkpoints.restore(resumed)
        passes.sharding.after_loading()


def _space_needed(recipe: Recipe, run: _Run, model: BuiltModel, optimizer: Optimizer) -> tuple[int, int]:
    """One checkpoint's bytes, and how many the folder must hold: an old one goes only once a newer one is whole."""
    tensors = 1 if recipe.save_weights_only else 1 + len(optimizer.moments)
    saves = math.ceil(run.total_steps / (run.order.steps_in(recipe.save_interval, run.total_steps) or run.total_steps))
    copies = min(saves, max(recipe.save_num_checkpoints_to_keep, 1) + 1) + recipe.save_best
    return 4 * tensors * sum(map(math.prod, model.trainable_shapes.values())), copies
