"""Turns a `RunSpec` into a `Task`, on an engine whose weights are loaded.

The parts are in the order in which `job.py` uses them: allocate the optimizer, size the microbatches to the memory that
is left, make the task and its hooks, check the disk space, and restore the checkpoint.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from llmft.builder.run_spec import RunSpec
from llmft.builder.start import name_in_folder, open_initial_weights
from llmft.checkpoint.run_folder import SpaceNeeds
from llmft.checkpoint.saver import Saver
from llmft.data.store.example_source import ExampleSource, make_sources
from llmft.distributed import device as devices
from llmft.engine import Engine
from llmft.engine.runner import Runner
from llmft.errors import Interrupted
from llmft.export.exporter import export_hf
from llmft.io.progress import waiting_for
from llmft.io.user_code import is_built_in, is_in_memory
from llmft.layout import data_fit
from llmft.layout.blueprint import Machine
from llmft.layout.engine_loader import head_for, make_sampler
from llmft.layout.memory import LargestStep, fit_to_memory, longest_example, measured_headroom
from llmft.model.flops import FlopCount
from llmft.model.forward.heads import Head, TokenHead
from llmft.objectives.plugged import Plugged
from llmft.optim.optimizer import Optimizer
from llmft.optim.schedule import make_schedule
from llmft.parallel.parameters import LocalParameters
from llmft.rollouts.setup import private_texts
from llmft.training.checkpoints import Checkpoints
from llmft.training.evaluator import Evaluator
from llmft.training.feeds import Feed, RolloutFeed
from llmft.training.hooks.display import Bars, Display
from llmft.training.hooks.evaluation import BestCheckpoint, EarlyStopping, Evaluation
from llmft.training.hooks.finish import FinalSummary, ReleaseAdapter
from llmft.training.hooks.generate_callback import SampleAnswers
from llmft.training.hooks.monitors import Monitors
from llmft.training.hooks.plugin import Plugin
from llmft.training.hooks.reward_signal import RewardSignal
from llmft.training.hooks.run_logs import MetricsFile, SamplesFile
from llmft.training.hooks.run_summary import RunSummary
from llmft.training.hooks.saves import FolderTakeover, PeriodicExport, PeriodicSave
from llmft.training.loggers import make_loggers
from llmft.training.policy import Policy, fill_in_reference, find_unscored
from llmft.training.server_feed import ServerFeed
from llmft.training.summaries import Summariser
from llmft.training.task import Hook, Task
from llmft.training.updater import Updater
from llmft.types.microbatch import PackingRules


@dataclass(frozen=True)
class Allocations:
    """What a task keeps on the device besides the model. It must exist before the engine is sized."""

    optimizer: Optimizer
    start_weights: dict[str, Tensor]
    head: Head

    @classmethod
    def of(cls, run: RunSpec, parameters: LocalParameters, teacher: Runner | None) -> "Allocations":
        weights = parameters.weights
        start_weights = {}
        if run.objective.uses_start_weights:
            start_weights = {name: torch.empty_like(weight) for name, weight in weights.items()}
        return cls(Optimizer(run.recipe.optimizer, weights), start_weights, head_for(run.objective, teacher))


def size_engine(runs: Sequence[RunSpec], allocations: Sequence[Allocations], engine: Engine, machine: Machine) -> None:
    """Fits the microbatch size and the recomputation to memory, for steps that hold all of these runs' examples."""
    heads = [allocated.head for allocated in allocations]
    head = max(heads, key=lambda head: type(head) is not TokenHead)  # any other kind of head takes more memory
    recipe = max((run.recipe for run in runs), key=lambda recipe: recipe.seq_len_of(recipe.train_loader))
    forced = machine.forced
    lengths = max((_longest_example(run, engine.rules) for run in runs), key=sum)
    step_examples = sum(run.order.step_size * run.objective.examples_per_row for run in runs)
    examples_per_rank = math.ceil(step_examples / machine.degrees.data)
    step = LargestStep(lengths, examples_per_rank, engine.rules.fewest_microbatches)
    headroom = measured_headroom(engine, step, machine.memory, head) if machine.memory and not forced else None
    with waiting_for("trying which microbatch fits in memory"):
        placement = fit_to_memory(engine.placement, recipe, runs[0].spec, step, machine.is_gpu, headroom)
    if forced:
        placement = replace(placement, kept_blocks=forced.kept_blocks, mlp_tiles=forced.mlp_tiles)
    engine.resize(placement)


def _longest_example(run: RunSpec, rules: PackingRules) -> tuple[int, ...]:
    lengths = longest_example(run.data.train, rules)
    return tuple(data_fit.with_sample(run.recipe, run.spec, length) for length in lengths)


def make_task(
    run: RunSpec, engine: Engine, allocations: Allocations, frozen_but_changed: set[str], bars: Bars, name: str = ""
) -> Task:
    """`name` is the adapter's name in a job of several adapters. Collective."""
    recipe = run.recipe
    order = run.order
    total_steps = run.total_steps
    objective = run.objective
    optimizer = allocations.optimizer
    schedule = make_schedule(recipe.scheduler, lambda duration: order.steps_in(duration, total_steps))
    updater = Updater(engine, objective, optimizer, schedule, recipe.algorithms.gradient_clipping, allocations.head)
    loaded_name = name_in_folder(recipe.load_path, run.folder)
    checkpoints = Checkpoints(
        saver=Saver(run.folder, engine.topology, recipe.save_num_checkpoints_to_keep, loaded_name),
        engine=engine,
        optimizer=optimizer,
        identity=run.identity,
        recipe_keys=recipe.written,
        tokenizer_files=run.tokenizer_files,
        frozen_but_changed=set(frozen_but_changed),
        saves_weights_only=recipe.save_weights_only,
        start_weights=allocations.start_weights,
        autosave_seconds=60 * recipe.autosave_minutes or math.inf,
    )
    source, eval_sources = make_sources(run.data.train, run.data.evals, objective.uses_reference)
    policy = Policy(engine, data_fit.most_tokens(recipe, run.spec), allocations.start_weights, allocations.head)
    sampler = make_sampler(engine, run.spec, run.cache_use, compiles=True)
    roll_out = partial(run.rollouts.evaluate, sampler) if run.rollouts else None
    answer = partial(run.task_metrics.answer, sampler) if run.task_metrics else None
    task = Task(
        engine=engine,
        sampler=sampler,
        objective=objective,
        feed=_feed(run, source, policy),
        eval_sources=eval_sources,
        evaluator=Evaluator(objective, policy, engine.topology, roll_out, recipe.most_eval_examples, answer),
        total_steps=total_steps,
        updater=updater,
        checkpoints=checkpoints,
        progress=run.progress,
        policy=policy,
        eval_weights=run.data.eval_weights,
        most_skipped_steps=recipe.skip_non_finite_steps,
        name=name,
    )
    task.hooks = make_hooks(run, task, bars)
    return task


def _feed(run: RunSpec, source: ExampleSource, policy: Policy) -> Feed:
    if not (run.rollouts and (sampling := run.objective.sampling)):
        return Feed(source, run.order)
    parts = (source, run.order, run.rollouts, sampling, run.objective, policy, run.progress.rng_seed)
    if not sampling.server:
        return RolloutFeed(*parts)
    identity = run.identity
    timeout = run.recipe.dist_timeout
    return ServerFeed(
        *parts, sampling.server, timeout, run.folder.path, identity.run_id, identity.lora or {}, run.total_steps
    )


def make_hooks(run: RunSpec, task: Task, bars: Bars) -> list[Hook]:
    """Returns the hooks that the recipe asks for, in the order in which they run after a step."""
    recipe = run.recipe
    folder = run.folder
    kept_until_step = run.kept_until_step
    callbacks = recipe.callbacks
    is_first = task.engine.topology.is_first
    # The plot goes into the model card, so its title leaves out a run name that comes from the environment.
    public_name = recipe.run_name if run.identity.run_name == recipe.run_name else ""
    title = " ".join(filter(None, [public_name, task.name]))
    resumed = task.progress if run.start.is_in_folder else None
    metrics_file = MetricsFile(folder, run.identity.run_id, resumed, title) if is_first else None
    hooks: list[Hook] = [ReleaseAdapter() if task.name else _final_summary(run)]

    # Hooks that add to a step's metrics, or that stop a run by them, go here: before the loggers and the evaluation.
    peak_flops = devices.peak_flops(task.engine.topology.device, task.engine.placement.dtype)
    hooks.append(Monitors(callbacks, FlopCount.of(run.meta.transformer), peak_flops))
    if isinstance(objective := run.objective, Plugged):
        hooks.append(Plugin(objective.name, objective.plugin, objective.model_extra or {}, folder.path))
    for name, callback in run.callbacks.items():
        hooks.append(Plugin(name, callback, recipe.plugin_callbacks[name], folder.path))

    hooks.append(FolderTakeover(folder, kept_until_step))
    if metrics_file:
        hooks.append(metrics_file)
        if run.objective.sampling:
            hooks.append(SamplesFile(folder, run.identity.run_id, resumed))
        hooks.append(_run_summary(run))
        hooks += make_loggers(recipe, kept_until_step, metrics_file.lines)
        hooks.append(Display(bars, recipe.log_to_console, recipe.console_log_interval))

    if (sampled := run.objective.sampling) and sampled.is_rewarded:
        hooks.append(RewardSignal(sampled.max_new_tokens))
    # The evaluation decides whether the run ends with this step, so it comes before anything else that may be due.
    hooks.append(Evaluation(recipe.eval_interval, recipe.eval_first))
    hooks.append(EarlyStopping(callbacks.early_stopper))
    if sampling := callbacks.generate_callback:
        interval = sampling.interval or recipe.eval_interval
        longest = data_fit.most_tokens(recipe, run.spec)
        hooks.append(SampleAnswers(sampling, interval, longest, run.tokenizer, run.data.prompt_format, task))
    hooks += [BestCheckpoint(recipe.keeps_best), PeriodicSave(recipe.save_interval)]
    if callbacks.hf_checkpointer:
        export = partial(export_hf, trust_remote_code=recipe.trusts_remote_code)
        hooks.append(PeriodicExport(callbacks.hf_checkpointer, export, metrics_file, recipe.run_name))
    return hooks


def _run_summary(run: RunSpec) -> RunSummary:
    stops = run.data.prompt_format.stops(run.tokenizer)
    summariser = Summariser(run.tokenizer, run.objective.rows, stops, private_texts(run.recipe))
    return RunSummary(run.folder, summariser, run.data)


def _final_summary(run: RunSpec) -> FinalSummary:
    recipe = run.recipe
    loaders = recipe.eval_loader or [recipe.train_loader]
    sources = [source for loader in loaders for source in loader.dataset.sources]
    function_names = [source.preprocessing_fn for source in sources if isinstance(source.preprocessing_fn, str)]
    if run.objective.sampling:
        function_names += run.objective.sampling.code_names
    function_names += recipe.eval_metrics
    has_code = isinstance(run.objective, Plugged) or not all(map(is_built_in, function_names))
    has_objects = any(map(is_in_memory, [run.objective.name, *function_names]))
    step = run.progress.step
    return FinalSummary(run.folder.path, recipe.run_name, step, recipe.trusts_remote_code, has_code, has_objects)


def check_space(run: RunSpec, checkpoint_size: int, taken: int = 0) -> int:
    """Checks the disk space, and returns the bytes that this run needs. The job's other adapters need `taken`."""
    recipe = run.recipe
    needs = SpaceNeeds(
        checkpoint_size,
        run.kept_until_step,
        run.saves_left,
        recipe.save_num_checkpoints_to_keep,
        recipe.keeps_best,
        autosaves=bool(recipe.autosave_minutes),
    )
    return run.folder.check_space(needs, taken)


def restore(run: RunSpec, task: Task) -> None:
    """Loads the weights of step 0 and computes the reference scores with them, then loads the state to resume from."""
    recipe = run.recipe
    resumed = run.start.resumed
    initial = run.start.initial_weights
    checkpoints = task.checkpoints
    if resumed:
        task.restore_tensors(resumed)
    remaining_steps = map(task.order.indices, range(task.progress.step, task.total_steps))
    unscored = find_unscored(task.source, task.eval_sources.values(), remaining_steps)
    if unscored and resumed and recipe.load_path and recipe.load_weights_only:
        # The run now goes further than first planned, so it needs the weights of step 0 again.
        initial = open_initial_weights(recipe.load_path, task.engine.topology.channel)
    if initial:
        checkpoints.restore_weights(initial)
    task.policy.keep_as_start()
    if unscored:
        fill_in_reference(task.engine, task.source, unscored)
    if resumed:
        checkpoints.restore(resumed, task.progress)


@contextmanager
def open_hooks(tasks: Sequence[Task]) -> Iterator[None]:
    """Closes the tasks' hooks when the block ends, however it ends."""
    has_failed = True
    try:
        yield
        has_failed = False
    except Interrupted:
        has_failed = False
        raise
    finally:
        for task in tasks:
            for hook in reversed(task.hooks):
                hook.close(has_failed or task.failure is not None)
            task.feed.close()
