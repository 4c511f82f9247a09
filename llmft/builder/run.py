"""Builds a run and trains it. `job.py` does the same for several adapters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from llmft import console, storage
from llmft import device as devices
from llmft.builder.model import JointModel, Machine, PreparedModel, prepare_model
from llmft.builder.parallelizing import load_weights, parallelize
from llmft.builder.placing import place
from llmft.builder.resuming import find_start
from llmft.builder.settling import check_logins, claimed, settle
from llmft.builder.sizing import checkpoint_bytes
from llmft.builder.spec import ModelSpec
from llmft.builder.summary import print_summary
from llmft.builder.tasks import Allocations, check_space, make_task, open_hooks, restore, size_engine
from llmft.builder.teacher import TeacherSpec, about_the_teacher
from llmft.builder.trials import prove_layout
from llmft.checkpoint.best import meant_by
from llmft.config.recipe import Recipe
from llmft.engine import Engine
from llmft.engine.runner import Runner
from llmft.microbatch import PackingRules
from llmft.model.loading.base import Base
from llmft.placement import Placement
from llmft.topology import Topology
from llmft.training import loop
from llmft.training.hooks.display import Bars
from llmft.training.task import Task


def train(recipe: Recipe, topology: Topology, like: Placement | None = None) -> str:
    """Returns the checkpoint that the run stands for. `like` forces the modes of a larger model's placement."""
    with build_task(recipe, topology, like) as task, allocation_for(topology):
        loop.train([task])
        return result_of(task, recipe.save_folder)


def result_of(task: Task, folder: str) -> str:
    """The last checkpoint, or with early stopping the best. Collective."""
    checkpoints, channel = task.checkpoints, task.engine.topology.channel
    return str(
        channel.from_first(
            lambda: meant_by(storage.normalize(folder), checkpoints.latest_path, checkpoints.identity, task.progress)
        )
    )


def allocation_for(topology: Topology) -> AbstractContextManager[None]:
    return devices.reusing_freed_memory(topology.device) if topology.degrees.shard == 1 else nullcontext()


@contextmanager
def build_task(recipe: Recipe, topology: Topology, like: Placement | None = None) -> Iterator[Task]:
    """The run folder is the task's, and its hooks are open, until the block ends."""
    check_logins(recipe, topology)
    with claimed(recipe.save_folder, topology) as folder:
        start = find_start(recipe, folder, topology.channel)
        run = settle(start, Base.find(start.recipe.model), folder, topology)
        recipe = run.recipe
        model, engine = build_engine(recipe, run.spec, run.rules, topology, like)
        teacher = build_teacher(run.teacher, run.rules, topology, like) if run.teacher else None
        held = Allocations.of(run, engine.parameters, teacher)
        size_engine([run], [held], engine, like)
        task = make_task(run, engine, held, model.frozen_but_changed, Bars(recipe.progress_bar))
        print_summary(run, model, engine)
        check_space(run, checkpoint_bytes(recipe, model.trainable_parameters))
        restore(run, task)
        with open_hooks([task]):
            yield task


def build_engine(
    recipe: Recipe,
    spec: ModelSpec,
    rules: PackingRules,
    topology: Topology,
    like: Placement | None = None,
    joint: JointModel | None = None,
    is_teacher: bool = False,
) -> tuple[PreparedModel, Engine]:
    """With the weights of step 0, as the base and the seed give them."""
    prove_layout(spec.tiny, spec.shortcuts, spec.head_cost, recipe.tp_config.sequence_parallel, topology)
    machine, fuses_kernels = Machine.of(topology, recipe.precision), like.fuses_kernels if like else None
    model = prepare_model(
        recipe, spec, machine, with_weights=True, fuses_kernels=fuses_kernels, joint=joint, is_teacher=is_teacher
    )
    for notice in model.notices:
        console.notice(notice)
    placement = place(model, recipe, machine, like)
    engine = parallelize(model.scorer, model.splits, placement, rules, topology, spec.blocks_return_tuples)
    if joint:
        engine.by_adapter = tuple(engine.parameters.renamed(adapter.solo_names) for adapter in joint.adapters)
    assert model.initial_values is not None
    load_weights(engine, model.initial_values, [adapter.initial_values for adapter in joint.adapters] if joint else ())
    return model, engine


def build_teacher(teacher: TeacherSpec, rules: PackingRules, topology: Topology, like: Placement | None) -> Runner:
    with about_the_teacher():
        return build_engine(teacher.recipe, teacher.spec, rules, topology, like, is_teacher=True)[1].runner
