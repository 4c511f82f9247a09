"""Builds a run, and fails as early as it can: all that is cheap to check comes before the weights load."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

from transformers.utils import logging as transformers_logging

from llmft import console
from llmft import device as devices
from llmft.builder import compatibility, resuming
from llmft.builder.changes import announce_resume
from llmft.builder.hooks import make_hooks
from llmft.builder.identity import identify
from llmft.builder.model import Machine, PreparedModel, make_meta_model, prepare_model
from llmft.builder.parallelizing import load_weights, parallelize
from llmft.builder.placing import place
from llmft.builder.sizing import LargestStep, checkpoint_bytes, fit_to_memory, longest_example, measured_headroom
from llmft.builder.spec import ModelSpec, specify_model
from llmft.builder.summary import print_summary
from llmft.builder.trials import prove_layout
from llmft.checkpoint.agreement import on_first_of_node, on_first_rank
from llmft.checkpoint.opening import open_checkpoint
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.saving import Saver
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.recipe import Recipe
from llmft.data.order import Position, StepOrder
from llmft.data.preparing import Data, prepare_data
from llmft.data.tokenizer import HfTokenizer, load_tokenizer, tokenizer_files
from llmft.engine import Engine
from llmft.errors import DataError, Interrupted
from llmft.export.companions import fetch_companions
from llmft.microbatch import PackingRules
from llmft.model.loading.base import Base
from llmft.optim.optimizer import Optimizer
from llmft.optim.schedule import make_schedule
from llmft.placement import Placement
from llmft.topology import Topology
from llmft.training import loop, reference_scores
from llmft.training.checkpoints import Checkpoints
from llmft.training.example_source import make_sources
from llmft.training.hooks import wandb_logger
from llmft.training.hooks.metrics_file import require_no_foreign_files
from llmft.training.task import Task
from llmft.training.updater import Updater, first_loss_scale


@dataclass(frozen=True)
class _Settled:
    """All that is known about a run before the weights load."""

    start: resuming.Start
    tokenizer: HfTokenizer
    data: Data
    spec: ModelSpec
    rules: PackingRules
    identity: RunIdentity
    progress: Progress
    order: StepOrder
    total_steps: int


def train(recipe: Recipe, topology: Topology, like: Placement | None = None) -> str:
    """Returns the last checkpoint. `like` forces the modes of a larger model's placement, as `verify` needs."""
    allocation = devices.reusing_freed_memory(topology.device) if topology.degrees.shard == 1 else nullcontext()
    with build_task(recipe, topology, like) as task, allocation:
        loop.train([task])
        return task.checkpoints.latest


@contextmanager
def build_task(recipe: Recipe, topology: Topology, like: Placement | None = None) -> Iterator[Task]:
    """The run folder is the task's, and its hooks are open, until the block ends."""
    if topology.is_first:
        wandb_logger.check_login(recipe.loggers.wandb)
    else:
        transformers_logging.set_verbosity_error()
    base = Base.find(recipe.model)
    folder = RunFolder(recipe.save_folder, topology)
    try:
        folder.claim()
        on_first_rank(topology.channel, lambda: require_no_foreign_files(folder))
        run = _settle(recipe, base, folder, topology)
        model, engine = build_engine(recipe, run.spec, run.rules, topology, like)
        if topology.is_first and run.spec.lora:
            compatibility.warn_of_untrained_tokens(run.spec, set(model.trainable_shapes), run.tokenizer, run.data)
        task = _make_task(recipe, run, model, engine, folder, like)
        has_failed = True
        try:
            yield task
            has_failed = False
        except Interrupted:
            has_failed = False
            raise
        finally:
            for hook in reversed(task.hooks):
                hook.close(has_failed)
    finally:
        folder.release()


def _settle(recipe: Recipe, base: Base, folder: RunFolder, topology: Topology) -> _Settled:
    channel = topology.channel
    start = resuming.find_start(recipe, folder, channel)
    earlier = start.resumed.identity if start.resumed else None

    loaded = load_tokenizer(recipe)
    first_day = (earlier and earlier.prompt_format.get("date")) or channel.from_first(lambda: str(date.today()))
    data = prepare_data(recipe, loaded.tokenizer, date.fromisoformat(first_day), partial(on_first_of_node, topology))
    for notice in data.notices:
        console.notice(notice)
    fingerprints = str([examples.fingerprint for examples in (data.train, *data.evals.values())])
    if len(set(channel.gather(fingerprints))) > 1:
        raise DataError("the nodes read different data. Give every node the same files.")
    order = StepOrder.of(recipe, data.train.lengths, data.train.mixture)

    checkpoint = start.resumed or start.initial_weights
    spec = specify_model(recipe.model, base, topology.degrees, len(loaded.tokenizer), loaded.new_token_ids, checkpoint)
    compatibility.check_data_fits(spec, data)
    rules = compatibility.packing_rules_for(recipe, spec, topology.degrees, compatibility.longest_sequence(data))
    dtype = devices.compute_dtype(recipe.precision, topology.device)
    devices.advise_fp16(recipe.precision, topology.device, "precision: amp_fp16")
    meta = make_meta_model(spec, recipe.optimizer, dtype, with_weights=False)  # a wrong name should cost no download
    run_id = earlier.run_id if earlier and start.is_in_folder else None  # a branch into another folder is a new run
    identity = identify(recipe, spec, meta, data, run_id, channel)
    channel.from_first(lambda: fetch_companions(base.repository))

    progress = Progress(order_seed=order.seed, rng_seed=recipe.seed, loss_scale=first_loss_scale(dtype))
    if checkpoint:
        resuming.check_same_model(checkpoint, identity, meta.model, spec.towers)
    if start.initial_weights:
        resuming.warn_of_another_template(start.initial_weights, loaded.tokenizer, base.trust_remote_code)
    if start.resumed:
        resuming.check_same_run(start.resumed, identity, order.seed, recipe, data)
        progress = announce_resume(start.resumed, recipe, identity)
        order = replace(order, first_step=progress.step, start=Position(progress.epoch, progress.offset))
    total_steps = order.steps_in(recipe.max_duration)
    return _Settled(start, loaded.tokenizer, data, spec, rules, identity, progress, order, total_steps)


def build_engine(
    recipe: Recipe, spec: ModelSpec, rules: PackingRules, topology: Topology, like: Placement | None = None
) -> tuple[PreparedModel, Engine]:
    """With the weights of step 0, as the base and the seed give them."""
    prove_layout(spec.tiny, spec.shortcuts, spec.head_cost, recipe.tp_config.sequence_parallel, topology)
    machine = Machine.of(topology, recipe.precision)
    model = prepare_model(recipe, spec, machine, with_weights=True, fuses_kernels=like.fuses_kernels if like else None)
    for notice in model.notices:
        console.notice(notice)
    placement = place(model, recipe, machine, like)
    engine = parallelize(model.scorer, model.splits, placement, rules, topology, spec.blocks_return_tuples)
    assert model.initial_values is not None
    load_weights(engine, model.initial_values)
    return model, engine


def _make_task(
    recipe: Recipe, run: _Settled, model: PreparedModel, engine: Engine, folder: RunFolder, like: Placement | None
) -> Task:
    order, total_steps = run.order, run.total_steps
    optimizer = Optimizer(recipe.optimizer, engine.parameters.weights)  # before the trials, which must see its memory
    _size_engine(recipe, run, engine, like)
    schedule = make_schedule(recipe.scheduler, lambda duration: order.steps_in(duration, total_steps))
    updater = Updater(engine, recipe.objective, optimizer, schedule, recipe.algorithms.gradient_clipping)
    loaded_name = resuming.name_in_folder(recipe.load_path, folder)
    checkpoints = Checkpoints(
        saver=Saver(folder, engine.topology, recipe.save_num_checkpoints_to_keep, loaded_name),
        engine=engine,
        optimizer=optimizer,
        identity=run.identity,
        recipe_keys=recipe.written,
        tokenizer_files=tokenizer_files(run.tokenizer),
        frozen_but_changed=set(model.frozen_but_changed),
        saves_weights_only=recipe.save_weights_only,
    )
    source, eval_sources = make_sources(run.data.train, run.data.evals, recipe.objective.uses_reference)
    task = Task(engine, recipe.objective, source, eval_sources, order, total_steps, updater, checkpoints, run.progress)
    task.most_skipped_steps = recipe.skip_non_finite_steps
    kept_until_step = run.progress.step if run.start.is_in_folder else 0
    task.hooks = make_hooks(recipe, task, folder, kept_until_step, run.tokenizer, run.data.prompt_format)

    print_summary(recipe, model, engine, run.data, order, total_steps)
    size = checkpoint_bytes(recipe, model.trainable_parameters)
    folder.check_space(
        size, kept_until_step, _saves_left(recipe, run), recipe.save_num_checkpoints_to_keep, recipe.save_best
    )
    _restore(recipe, run.start, task)
    return task


def _size_engine(recipe: Recipe, run: _Settled, engine: Engine, like: Placement | None) -> None:
    machine, lengths = Machine.of(engine.topology, recipe.precision), longest_example(run.data.train, run.rules)
    step = LargestStep(lengths, math.ceil(run.order.step_size / machine.degrees.data), run.rules.fewest_microbatches)
    headroom = measured_headroom(engine, step, machine.memory) if machine.memory and not like else None
    placement = fit_to_memory(engine.placement, recipe, run.spec.base.config, step, machine.is_gpu, headroom)
    engine.resize(replace(placement, kept_blocks=like.kept_blocks) if like else placement)


def _restore(recipe: Recipe, start: resuming.Start, task: Task) -> None:
    """First the weights of step 0, which score the reference, and then the state to continue from."""
    resumed, initial, checkpoints = start.resumed, start.initial_weights, task.checkpoints
    if resumed:
        checkpoints.restore_tensors(resumed, task.saved_tensors())
    remaining_steps = map(task.order.indices, range(task.progress.step, task.total_steps))
    unscored = reference_scores.find_unscored(task.source, task.eval_sources.values(), remaining_steps)
    if unscored and resumed and recipe.load_path and recipe.load_weights_only:  # it goes further than was planned
        initial = open_checkpoint(recipe.load_path, task.engine.topology.channel)
    if initial:
        checkpoints.restore_weights(initial)
    if unscored:
        reference_scores.fill_in(task.engine, task.source, unscored)
    if resumed:
        checkpoints.restore(resumed, task.progress)


def _saves_left(recipe: Recipe, run: _Settled) -> int:
    interval = run.order.steps_in(recipe.save_interval, run.total_steps) or run.total_steps
    steps_done = min(run.progress.step, run.total_steps)
    return 0 if steps_done == run.total_steps else math.ceil(run.total_steps / interval) - steps_done // interval
