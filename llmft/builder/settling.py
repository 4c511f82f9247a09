"""Settles all that can be known about a run before its weights load, so that it fails as early as it can."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

from transformers.utils import logging as transformers_logging

from llmft import console
from llmft import device as devices
from llmft.builder import compatibility, resuming
from llmft.builder.changes import announce_resume
from llmft.builder.identity import identify
from llmft.builder.model import make_meta_model
from llmft.builder.sampling import prove_cache
from llmft.builder.spec import ModelSpec, specify_model
from llmft.builder.teacher import TeacherSpec, about_the_teacher, specify_teacher
from llmft.checkpoint.agreement import on_first_of_node, on_first_rank
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.recipe import Recipe
from llmft.data.order import Position, StepOrder
from llmft.data.preparing import Data, prepare_data
from llmft.data.tokenizer import HfTokenizer, load_tokenizer
from llmft.engine.sampling import CacheUse
from llmft.errors import DataError, RecipeError
from llmft.export.base_files import prefetch_base_files
from llmft.microbatch import PackingRules
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import MetaModel
from llmft.objectives.base import Objective
from llmft.objectives.plugged import blamed_on, plugin_class
from llmft.plugins import Callback
from llmft.topology import Topology
from llmft.training.hooks.metrics_file import require_no_foreign_files
from llmft.training.hooks.samples_file import require_no_foreign_samples
from llmft.training.loggers import check_loggers
from llmft.training.reward_functions import RewardFunction
from llmft.training.updater import first_loss_scale


@dataclass(frozen=True)
class Settled:
    recipe: Recipe
    folder: RunFolder
    start: resuming.Start
    tokenizer: HfTokenizer
    data: Data
    spec: ModelSpec
    meta: MetaModel
    model_key: Any
    """All that `spec` and `meta` depend on."""
    rules: PackingRules
    identity: RunIdentity
    progress: Progress
    order: StepOrder
    total_steps: int
    objective: Objective
    callbacks: dict[str, Callback]
    """The user's own."""
    rewards: list[RewardFunction]
    teacher: TeacherSpec | None
    cache_use: CacheUse | None

    @property
    def kept_until_step(self) -> int:
        """The last step of the folder's past that is this run's too."""
        return self.progress.step if self.start.is_in_folder else 0

    @property
    def saves_left(self) -> int:
        interval = self.order.steps_in(self.recipe.save_interval, self.total_steps) or self.total_steps
        steps_done = min(self.progress.step, self.total_steps)
        return 0 if steps_done == self.total_steps else math.ceil(self.total_steps / interval) - steps_done // interval


def find_base(recipe: Recipe, topology: Topology) -> Base:
    """The first thing that a start does, once it knows that the loggers can log in."""
    if topology.is_first:
        for run in recipe.runs:
            check_loggers(run.loggers)
    else:
        transformers_logging.set_verbosity_error()
    return Base.find(recipe.model)


@contextmanager
def claimed(path: str, topology: Topology) -> Iterator[RunFolder]:
    """Collective."""
    folder = RunFolder(path, topology)
    try:
        folder.claim()
        on_first_rank(topology.channel, lambda: require_no_foreign_files(folder))
        yield folder
    finally:
        folder.release()


def settle(
    recipe: Recipe, base: Base, folder: RunFolder, topology: Topology, others: Sequence[Settled] = ()
) -> Settled:
    """`others` are the job's earlier adapters. One with the same model spares working that out again. Collective."""
    channel, objective, callbacks = topology.channel, recipe.objective.for_a_run(), _make_callbacks(recipe)
    rewards = (
        [RewardFunction(name, recipe.dist_timeout) for name in objective.sampling.rewards] if objective.sampling else []
    )
    if objective.sampling:
        on_first_rank(channel, lambda: require_no_foreign_samples(folder))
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
    vocabulary = len(loaded.tokenizer), loaded.new_token_ids
    patterns = recipe.optimizer.disable_grad, [group.param_str_match for group in recipe.optimizer.param_groups]
    model_key = recipe.model, objective.teaching, vocabulary, patterns, checkpoint and set(checkpoint.weight_shapes)
    alike = next((other for other in others if other.model_key == model_key), None)
    if alike:
        spec, teacher = alike.spec, alike.teacher
    else:
        spec = specify_model(recipe.model, base, topology.degrees, *vocabulary, checkpoint)
        spec, teacher = specify_teacher(recipe, spec, topology.degrees, loaded.tokenizer)
    rules = _packing_rules(recipe, spec, data, topology)
    if teacher:
        with about_the_teacher():
            rules = max(
                rules, _packing_rules(recipe, teacher.spec, data, topology), key=lambda own: own.most_examples == 1
            )
    cache_use = prove_cache(recipe, spec, rules, topology.degrees)
    dtype = devices.compute_dtype(recipe.precision, topology.device)
    devices.advise_fp16(recipe.precision, topology.device, "precision: amp_fp16")
    # Without weights, so that a wrong name costs no download.
    meta = alike.meta if alike else make_meta_model(spec, recipe.optimizer, dtype, with_weights=False)
    run_id = earlier.run_id if earlier and start.is_in_folder else None  # a branch into another folder is a new run
    identity = identify(recipe, spec, meta, data, run_id, channel)
    if teacher:
        with about_the_teacher():
            fingerprint = channel.from_first(lambda: teacher.spec.base.fingerprint)  # which fetches its weights, once
        identity = identity.model_copy(update={"teacher_fingerprint": fingerprint})
    channel.from_first(lambda: prefetch_base_files(base.repository))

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
    return Settled(
        recipe=recipe,
        folder=folder,
        start=start,
        tokenizer=loaded.tokenizer,
        data=data,
        spec=spec,
        meta=meta,
        model_key=model_key,
        rules=rules,
        identity=identity,
        progress=progress,
        order=order,
        total_steps=total_steps,
        objective=objective,
        callbacks=callbacks,
        rewards=rewards,
        teacher=teacher,
        cache_use=cache_use,
    )


def _packing_rules(recipe: Recipe, spec: ModelSpec, data: Data, topology: Topology) -> PackingRules:
    compatibility.check_data_fits(spec, data, is_sampled=recipe.objective.sampling is not None)
    longest = compatibility.with_sample(recipe, spec, compatibility.longest_sequence(data))
    return compatibility.packing_rules_for(recipe, spec, topology.degrees, longest)


def _make_callbacks(recipe: Recipe) -> dict[str, Callback]:
    callbacks = {}
    for name, arguments in recipe.plugin_callbacks.items():
        kind = plugin_class(name, "callbacks", Callback)
        with blamed_on(name, "its constructor, which gets the keys under its name", RecipeError):
            callbacks[name] = kind(**copy.deepcopy(arguments))
    return callbacks
