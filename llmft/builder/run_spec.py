"""Resolves all that can be known about a run before its weights load, so that a mistake is found as early as can be."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any

from transformers.utils import logging as transformers_logging

from llmft.builder import resume
from llmft.builder.identity import identify
from llmft.builder.resume import announce_resume, remark_on_release
from llmft.builder.start import Start
from llmft.builder.untrained_tokens import added_tokens_in, train_untrained_tokens
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.durations import parse_duration
from llmft.config.recipe import Recipe
from llmft.data.encode.tokenizer import HfTokenizer, load_tokenizer, tokenizer_files
from llmft.data.images.processor import ImageProcessor
from llmft.data.order import Position, StepOrder
from llmft.data.preparation import Data, prepare_data
from llmft.data.prompt_format import USAGE_FILE, PromptFormat
from llmft.data.rows.column_advice import listed
from llmft.distributed import device as devices
from llmft.distributed.agreement import on_first_of_node, on_first_rank
from llmft.distributed.topology import Topology
from llmft.engine.sampling import CacheUse, Decoding
from llmft.errors import DataError, LayoutError, RecipeError
from llmft.export.base_files import prefetch_base_files
from llmft.export.named_runs import require_trained_on
from llmft.export.usage import labels_in, parse_usage
from llmft.io import console
from llmft.io.repository import Repository
from llmft.layout import data_fit
from llmft.layout.blueprint import make_meta_model
from llmft.layout.engine_loader import find_cache_use, require_a_layout_that_samples
from llmft.layout.model_spec import ModelSpec, specify_model
from llmft.layout.teacher import about_the_teacher, specify_teacher
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import MetaModel
from llmft.objectives.base import Objective, RowKind
from llmft.objectives.plugged import blamed_on, plugin_class
from llmft.plugins import Callback
from llmft.rollouts.collector import Rollouts
from llmft.rollouts.questions import TaskMetrics
from llmft.rollouts.setup import check_rollouts, make_rollouts
from llmft.training.hooks import loss_plot
from llmft.training.hooks.run_logs import MetricsFile, SamplesFile
from llmft.training.loggers import check_loggers
from llmft.training.server_feed import meet_server, require_a_servable_adapter
from llmft.training.updater import first_loss_scale
from llmft.types.microbatch import PackingRules

_INTERVALS = (
    "save_interval",
    "eval_interval",
    "console_log_interval",
    "callbacks.hf_checkpointer.save_interval",
    "callbacks.generate_callback.interval",
)


@dataclass(frozen=True)
class RunSpec:
    recipe: Recipe
    folder: RunFolder
    start: Start
    tokenizer: HfTokenizer
    tokenizer_files: dict[str, bytes]
    data: Data
    spec: ModelSpec
    meta: MetaModel
    model_key: Any
    """Everything that `spec` and `meta` depend on. Adapters of a job that have the same key share both."""
    rules: PackingRules
    identity: RunIdentity
    progress: Progress
    order: StepOrder
    total_steps: int
    objective: Objective
    callbacks: dict[str, Callback]
    """The user's plug-in callbacks, by name."""
    rollouts: Rollouts | None
    task_metrics: TaskMetrics | None
    teacher: ModelSpec | None
    cache_use: CacheUse | None

    @property
    def kept_until_step(self) -> int:
        """The last step of the run folder's history that belongs to this run."""
        return self.progress.step if self.start.is_in_folder else 0

    @property
    def saves_left(self) -> int:
        interval = self.order.about_steps_in(self.recipe.save_interval, self.total_steps) or self.total_steps
        steps_done = min(self.progress.step, self.total_steps)
        if steps_done == self.total_steps:
            return 0
        return math.ceil(self.total_steps / interval) - steps_done // interval


def check_logins(recipe: Recipe, topology: Topology) -> None:
    """Checks the loggers, as the first thing in a start. From here on only rank 0 shows transformers' warnings."""
    if topology.is_first:
        for run in recipe.runs:
            check_loggers(run.loggers)
    else:
        transformers_logging.set_verbosity_error()


@contextmanager
def claimed(path: str, topology: Topology, *names: str) -> Iterator[RunFolder]:
    """Locks a folder until the block ends. `names` are the files to be written besides the usual ones. Collective."""
    folder = RunFolder(path, topology)
    try:
        folder.claim()
        on_first_rank(topology.channel, lambda: folder.require_own(loss_plot.NAME, *names))
        yield folder
    finally:
        folder.release()


def specify_run(
    start: Start, base: Base, folder: RunFolder, topology: Topology, others: Sequence[RunSpec] = ()
) -> RunSpec:
    """Prepares the data, describes the model without its weights, and checks both against any checkpoint. Collective.

    `others` are the job's earlier adapters. If one of them has the same model, its description is reused.
    """
    start = _with_inherited_classes(start, base)
    recipe = start.recipe
    checkpoint = start.checkpoint
    channel = topology.channel
    objective = recipe.objective.for_a_run()
    recipe.check_eval_keys()
    callbacks = _make_callbacks(recipe)
    on_first_rank(channel, lambda: _require_own_logs(start, folder))
    earlier = start.resumed.identity if start.resumed else None

    loaded = load_tokenizer(recipe, start.tokenizer_files)
    data = _prepare_data(start, loaded.tokenizer, base, topology)
    if data.objective is not recipe.objective:  # the objective has taken settings from the data
        objective = data.objective
        recipe = recipe.model_copy(update={"objective": objective})
    base = base.with_head(objective.head_labels)
    fingerprints = str([examples.fingerprint for examples in (data.train, *data.evals.values())])
    if len(set(channel.gather(fingerprints))) > 1:
        raise DataError("the nodes read different data. Give every node the same files.")
    order = StepOrder.of(recipe, data.train.lengths, data.train.mixture, data.train.runs)

    vocabulary = (len(loaded.tokenizer), loaded.new_token_ids)
    patterns = (recipe.optimizer.disable_grad, [group.param_str_match for group in recipe.optimizer.param_groups])
    model_key = (
        recipe.model,
        objective.teaching,
        base.labels,
        vocabulary,
        patterns,
        checkpoint and set(checkpoint.weight_shapes),
        added_tokens_in(data, loaded.tokenizer),
        data.processor is not None,
    )
    alike = next((other for other in others if other.model_key == model_key), None)
    if alike:
        spec = alike.spec
        teacher = alike.teacher
    else:
        spec = specify_model(recipe.model, base, topology.degrees, *vocabulary, checkpoint, processor=data.processor)
        spec, teacher = specify_teacher(recipe, spec, topology.degrees, loaded.tokenizer)
    rules = _packing_rules(start, spec, data, topology)
    if teacher:
        with about_the_teacher():
            teacher_rules = _packing_rules(start, teacher, data, topology)
        if teacher_rules.most_examples == 1 and rules.most_examples != 1:  # the stricter rules hold for both
            rules = teacher_rules
    cache_use = _cache_use(recipe, spec, rules, topology)
    rollouts = _rollouts(recipe, loaded.tokenizer, data, spec, teacher, order, topology)
    if rollouts:
        step = start.resumed.progress.step if start.resumed else 0
        check_rollouts(rollouts, recipe, [data.train, *data.evals.values()], step)
    task_metrics = None
    if recipe.eval_metrics:
        positions = data_fit.positions_of(base.config.get_text_config())
        sets = list(data.evals.values())
        steps = order.steps_in(recipe.max_duration)
        task_metrics = TaskMetrics.of(
            recipe, loaded.tokenizer, data.processor, data.prompt_format, sets, positions, steps, channel, rollouts
        )
    dtype = devices.compute_dtype(recipe.precision, topology.device)
    devices.advise_fp16(recipe.precision, topology.device, "precision: amp_fp16")
    # The model is built without its weights, so that a wrong name in the recipe costs no download.
    meta = alike.meta if alike else make_meta_model(spec, recipe.optimizer, dtype, with_weights=False)
    if not alike and not start.resumed:
        spec_with_tokens = train_untrained_tokens(spec, meta, loaded.tokenizer, data, start.initial_weights, channel)
        if spec_with_tokens is not spec:
            spec = spec_with_tokens
            meta = make_meta_model(spec, recipe.optimizer, dtype, with_weights=False)

    run_id = earlier.run_id if earlier and start.is_in_folder else None  # a branch into another folder is a new run
    if objective.sampling and (server := objective.sampling.server):
        require_a_servable_adapter(meta.model, folder.path)
        on_first_rank(channel, lambda: meet_server(server, recipe.dist_timeout, run_id or ""))
    identity = identify(recipe, spec, meta, data, teacher, run_id, channel)
    if (adapter := Repository.of_adapter(recipe.model)) and adapter.is_run and not start.resumed:
        require_trained_on(adapter, identity.base.fingerprint)
    channel.from_first(lambda: prefetch_base_files(base.repository))

    progress = Progress(order_seed=order.seed, rng_seed=recipe.seed, loss_scale=first_loss_scale(dtype))
    if checkpoint:
        resume.check_same_model(checkpoint, identity, meta.model, spec.towers)
    if start.resumed:
        resume.check_same_run(start.resumed, identity, order.seed, recipe, data)
        progress = announce_resume(start.resumed, recipe, identity)
        order = order.resumed_at(progress.step, Position(progress.epoch, progress.offset), progress.repeats_done)
    total_steps = order.steps_in(recipe.max_duration)
    _refuse_bare_times(start, order, total_steps)
    return RunSpec(
        recipe=recipe,
        folder=folder,
        start=start,
        tokenizer=loaded.tokenizer,
        tokenizer_files=loaded.saved_files or tokenizer_files(loaded.tokenizer),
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
        rollouts=rollouts and replace(rollouts, rewarder=replace(rollouts.rewarder, total_steps=total_steps)),
        task_metrics=task_metrics,
        teacher=teacher,
        cache_use=cache_use,
    )


def _with_inherited_classes(start: Start, base: Base) -> Start:
    """A head that is trained on keeps its classes in their order, even those that the new data lacks."""
    recipe = start.recipe
    if recipe.objective.rows != RowKind.CLASS:
        return start
    adapter = Repository.of_adapter(recipe.model)
    usage = adapter.find(USAGE_FILE) if adapter else None
    of_adapter = labels_in(parse_usage(usage.read_bytes())) if usage else ()
    labels = start.checkpoint.identity.base.labels if start.checkpoint else of_adapter or base.stored_labels
    objective = recipe.objective.for_classes(labels) if len(labels) > 1 else recipe.objective
    if of_adapter and objective.head_labels != of_adapter:
        raise RecipeError(
            f"objective.labels: the adapter that the run continues has a head for {listed(of_adapter)}. To put a new "
            "head on it, name its run, or that run's merged export, as the base model."
        )
    return replace(start, recipe=recipe.model_copy(update={"objective": objective}))


def _rollouts(
    recipe: Recipe,
    tokenizer: HfTokenizer,
    data: Data,
    spec: ModelSpec,
    teacher: ModelSpec | None,
    order: StepOrder,
    topology: Topology,
) -> Rollouts | None:
    if not (sampling := recipe.objective.sampling):
        return None
    decoding = Decoding(
        stop_token_ids=data.prompt_format.stops(tokenizer),
        max_new_tokens=sampling.max_new_tokens,
        max_total_tokens=data_fit.most_tokens(recipe, spec),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        # The teacher's embedding may have less padding than the student's, so only ids that it has are sampled.
        vocab_size=teacher.vocab_size if teacher else None,
    )
    sets = [data.train, *data.evals.values()]
    total_steps = order.steps_in(recipe.max_duration)
    return make_rollouts(recipe, tokenizer, data.processor, data.prompt_format, decoding, sets, total_steps, topology)


def _require_own_logs(start: Start, folder: RunFolder) -> None:
    resumed = start.resumed if start.is_in_folder else None
    run_id = resumed.identity.run_id if resumed else ""
    progress = resumed.progress if resumed else None
    MetricsFile(folder, run_id, progress).require_own()
    if start.recipe.objective.sampling:
        SamplesFile(folder, run_id, progress).require_own()


def _prepare_data(start: Start, tokenizer: HfTokenizer, base: Base, topology: Topology) -> Data:
    earlier = start.resumed.identity if start.resumed else None
    # A chat template may write today's date, so a resumed run keeps the date that it began with.
    saved_day = PromptFormat.from_json(earlier.prompt_format).date if earlier else None
    day = saved_day or topology.channel.from_first(lambda: str(date.today()))
    positions = data_fit.positions_of(base.config.get_text_config())
    processor = ImageProcessor(base.repository, tokenizer, start.recipe.model.processor_kwargs)
    once_per_node = partial(on_first_of_node, topology)
    try:
        data = prepare_data(start.recipe, tokenizer, date.fromisoformat(day), once_per_node, positions, processor)
    except DataError as error:
        if earlier and (remark := remark_on_release(earlier)):
            error.args = (f"{error}{remark} {resume.FROM_WEIGHTS}",)
        raise
    for notice in data.notices:
        console.notice(notice)
    if not (data.prompt_format.stop_token_ids or earlier or start.recipe.objective.sampling):
        raise DataError(
            "the chat template ends no answer with a single token, so the model could never stop. List the "
            "template's control tokens in tokenizer.add_tokens, or end its answers with the EOS token."
        )
    return _with_stops_of(base, data, start.recipe, tokenizer)


def _samples(recipe: Recipe) -> bool:
    return bool(recipe.objective.sampling or recipe.callbacks.generate_callback or recipe.eval_metrics)


def _with_stops_of(base: Base, data: Data, recipe: Recipe, tokenizer: HfTokenizer) -> Data:
    """Makes a run's samples end wherever those of its export would, which includes the base's generation config."""
    if not _samples(recipe):
        return data
    of_base = base.stop_token_ids(recipe.model.config_overrides, tokenizer if recipe.tokenizer.name else None)
    stops = tuple(dict.fromkeys([*data.prompt_format.stop_token_ids, *of_base]))
    return replace(data, prompt_format=replace(data.prompt_format, stop_token_ids=stops))


def _refuse_bare_times(start: Start, order: StepOrder, total_steps: int) -> None:
    """A number without a unit counts epochs. If that lies beyond the run's end, the user surely meant steps."""
    keys = _INTERVALS if start.resumed else (*_INTERVALS, "scheduler.t_warmup")
    for key in keys:
        number = str(start.recipe.stated.get(key))
        if number.isdecimal() and int(number) > 1 and order.steps_in(parse_duration(number)) > total_steps:
            raise RecipeError(
                f"{key}: {number} means {number} epochs, which is longer than the run's {total_steps:,} steps. Write "
                f"{number}ba for steps, or {number}ep if epochs are meant."
            )


def _packing_rules(start: Start, spec: ModelSpec, data: Data, topology: Topology) -> PackingRules:
    recipe = start.recipe
    data_fit.check_data_fits(spec, data, recipe.objective.sampling is not None, start.resumed is not None)
    longest = data_fit.with_sample(recipe, spec, data_fit.longest_sequence(data))
    return data_fit.packing_rules_for(recipe, spec, topology.degrees, longest)


def _cache_use(recipe: Recipe, spec: ModelSpec, rules: PackingRules, topology: Topology) -> CacheUse | None:
    """Returns how the sampler uses the model's key-value cache.

    It is None if the run does not sample, or if it samples only to evaluate, and must do without the cache.
    """
    objective = recipe.objective
    if not _samples(recipe):
        return None
    require_a_layout_that_samples(objective, topology.degrees)
    prefix = f"objective {objective.name} samples from the model"
    if objective.sampling and rules.most_examples == 1:
        raise LayoutError(
            f"max_seq_len: {prefix}, whose positions all change once a text passes its original length. Lower "
            "max_seq_len to the config's original_max_position_embeddings."
        )
    use = find_cache_use(spec, recipe.layout, topology)
    if isinstance(use, str) and objective.sampling:
        kind = spec.base.config.model_type
        raise LayoutError(
            f"{prefix}, but a tiny copy of this {kind} model fails with its cache in this layout ({use})."
        )
    if isinstance(use, str) and recipe.eval_metrics:
        console.notice(f"eval_metrics will be slow: no cache can be used ({use}), so each token runs the whole text")
    return None if isinstance(use, str) else use


def _make_callbacks(recipe: Recipe) -> dict[str, Callback]:
    callbacks = {}
    for name, arguments in recipe.plugin_callbacks.items():
        callback_class = plugin_class(name, "callbacks", Callback)
        with blamed_on(name, "its constructor, which gets the keys under its name", RecipeError):
            callbacks[name] = callback_class(**copy.deepcopy(arguments))
    return callbacks
