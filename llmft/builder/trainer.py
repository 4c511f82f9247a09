"""Builds a run, and fails as early as it can: all that is cheap to check comes before the weights load."""

import math
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
from transformers.utils import logging as transformers_logging

from llmft import console, storage
from llmft import device as devices
from llmft.builder import compatibility, resuming
from llmft.builder.model import Blueprint, BuiltModel, build_model, draw_blueprint, make_skeleton
from llmft.builder.sizing import microbatch_tokens
from llmft.builder.summary import print_summary
from llmft.checkpoint.reading import Checkpoint, open_checkpoint
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.saving import Saver
from llmft.checkpoint.state import BaseIdentity, Progress, RunIdentity
from llmft.config.recipe import Recipe
from llmft.data.order import Position, StepOrder
from llmft.data.preparing import Data, prepare_data
from llmft.data.stream import BatchStream
from llmft.data.tokenizer import load_tokenizer, tokenizer_files
from llmft.errors import CheckpointError
from llmft.export.exporting import export_hf
from llmft.model.base import Base
from llmft.model.lora import adapter_config
from llmft.optim.optimizer import Optimizer
from llmft.optim.schedule import make_schedule
from llmft.parallel.parameters import local
from llmft.topology import Topology
from llmft.training import wandb_logger
from llmft.training.checkpoints import Checkpoints
from llmft.training.evaluation import Evaluator
from llmft.training.loop import Trainer
from llmft.training.dpo import Dpo
from llmft.training.objective import Sft
from llmft.training.reporting import Reporter
from llmft.training.samples import Sampler
from llmft.training.step import Stepper, first_loss_scale


def train(recipe: Recipe, topology: Topology) -> str:
    with build_trainer(recipe, topology) as trainer:
        return trainer.run()


@contextmanager
def build_trainer(recipe: Recipe, topology: Topology) -> Iterator[Trainer]:
    if not topology.is_first:
        transformers_logging.set_verbosity_error()
    with ExitStack() as cleanup:
        if topology.is_first:
            wandb_logger.check_login(recipe.loggers.wandb)
        base = Base.find(recipe.model)
        folder = RunFolder(recipe.save_folder, topology)
        cleanup.callback(folder.release)
        folder.claim()
        start = resuming.find_start(recipe, folder, topology.channel)

        loaded = load_tokenizer(recipe)
        data = prepare_data(recipe, loaded.tokenizer)
        for notice in data.notices:
            console.notice(notice)
        if len(set(topology.channel.gather(data.train.fingerprint))) > 1:
            raise CheckpointError("train_loader.dataset: the nodes read different data. Give them the same files.")
        order = StepOrder.of(recipe, data.train.lengths)

        blueprint = draw_blueprint(recipe, base, topology.degrees, len(loaded.tokenizer), loaded.new_token_ids)
        compatibility.check_data_fits(blueprint, data)
        form = compatibility.choose_format(recipe, blueprint, topology.degrees, compatibility.longest_sequence(data))
        dtype = devices.compute_dtype(recipe.precision, topology.device)
        outline = make_skeleton(recipe, blueprint, dtype, with_weights=False)  # a wrong name should not cost a download
        identity = _identity(recipe, blueprint, adapter_config(outline.model), data, topology)

        progress = Progress(order_seed=order.seed, rng_seed=recipe.seed, loss_scale=first_loss_scale(dtype))
        if start.resumed:
            progress = start.resumed.progress
            identity = identity.model_copy(update={"run_id": start.resumed.identity.run_id})
            order = replace(order, first_step=progress.step, start=Position(progress.epoch, progress.offset))
        total_steps = order.steps_in(recipe.max_duration)

        model = build_model(recipe, blueprint, topology)
        if checkpoint := start.resumed or start.initial_weights:
            resuming.check_same_model(checkpoint, identity, model.trainable_shapes)
        if start.resumed:
            resuming.check_same_run(start.resumed, identity, order.seed)
        if topology.is_first and blueprint.lora:
            compatibility.warn_of_untrained_tokens(blueprint, set(model.trainable_shapes), loaded.tokenizer, data)
        optimizer = Optimizer(recipe.optimizer, {name: local(p) for name, p in model.parameters.trainable.items()})
        longest = int(data.train.lengths.max())
        capacity = microbatch_tokens(recipe, model, form, longest, longest * order.step_size)
        stream = BatchStream(topology, form, capacity)
        eval_capacity = (recipe.device_eval_batch_size or 0) * recipe.seq_len_of(recipe.train_loader) or capacity
        evaluator = Evaluator(recipe, model.passes, replace(stream, capacity=eval_capacity), data.evals)

        is_dpo = recipe.objective.name == "dpo"
        objective = Dpo(recipe, data.train, evaluator) if is_dpo else Sft(recipe.model.router_aux_loss_coef)
        checkpoints = Checkpoints(
            recipe,
            Saver(folder, topology, recipe.save_num_checkpoints_to_keep),
            identity,
            tokenizer_files(loaded.tokenizer),
            model.parameters,
            optimizer,
            objective,
            export=export_hf,
        )
        folder.require_space(*_space_needed(recipe, model, optimizer))
        if start.resumed:
            checkpoints.restore_objective(start.resumed)
        if needed := objective.unprepared(_examples_to_come(order, total_steps)):
            if initial := start.initial_weights or _initial_weights(recipe, start, topology):
                checkpoints.restore_weights(initial)
            objective.prepare(needed)
        elif start.initial_weights:
            checkpoints.restore_weights(start.initial_weights)
        if start.resumed:
            checkpoints.restore(start.resumed)
        folder.discard_after(progress.step)

        print_summary(recipe, blueprint, model, data, order, total_steps, capacity)
        schedule = make_schedule(recipe.scheduler, lambda duration: order.steps_in(duration, total_steps))
        stepper = Stepper(model.passes, model.parameters, objective, optimizer, schedule, recipe.algorithms)
        reporter = cleanup.enter_context(Reporter(recipe, folder, identity, progress, total_steps, stepper))
        sampler = Sampler(recipe, model.passes, stream, loaded.tokenizer, identity, data.evals)
        batches = stream.batches(data.train, (order.indices(step) for step in range(progress.step, total_steps)))
        yield Trainer(recipe, order, total_steps, batches, stepper, evaluator, sampler, checkpoints, reporter, progress)


def _identity(recipe: Recipe, blueprint: Blueprint, lora: dict | None, data: Data, topology: Topology) -> RunIdentity:
    base, settings = blueprint.base, recipe.model
    return RunIdentity(
        run_id=topology.channel.from_first(lambda: secrets.token_hex(8)),
        run_name=recipe.run_name,
        base=BaseIdentity(
            name=base.name,
            revision=base.repository.revision,
            fingerprint=topology.channel.from_first(lambda: base.fingerprint),
            pretrained=settings.pretrained,
            config_overrides=settings.config_overrides,
            trust_remote_code=settings.trust_remote_code,
            quantization=settings.quantization,
        ),
        lora=lora,
        vocab_size=blueprint.vocab_size,
        new_token_ids=blueprint.new_token_ids,
        stop_token_ids=data.stop_token_ids,
        prompt_format=data.prompt_format,
        data_fingerprint=data.train.fingerprint,
        objective=recipe.objective.name,
        optimizer=recipe.optimizer.name,
    )


def _space_needed(recipe: Recipe, model: BuiltModel, optimizer: Optimizer) -> tuple[int, int]:
    """One checkpoint's bytes, and how many the folder must hold: an old one goes only once a newer one is whole."""
    tensors = 1 if recipe.save_weights_only else 1 + len(optimizer.moments)
    return 4 * tensors * sum(map(math.prod, model.trainable_shapes.values())), 1


def _examples_to_come(order: StepOrder, total_steps: int) -> Iterator[np.ndarray]:
    return (order.indices(step) for step in range(order.first_step, total_steps))


def _initial_weights(recipe: Recipe, start: resuming.Start, topology: Topology) -> Checkpoint | None:
    """A resumed run that goes further than was planned needs its step-0 weights once more."""
    if start.resumed and recipe.load_path and recipe.load_weights_only:
        return open_checkpoint(storage.normalize(recipe.load_path), topology.channel)
    return None
