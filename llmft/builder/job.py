"""Builds a job from a recipe, and trains it. `build_job` shows the order in which everything is built.

A job has a task for each adapter, and they all share one engine. A solo run is a job of one task, whose name is empty.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from llmft.builder.run_spec import RunSpec, check_logins, claimed, specify_run
from llmft.builder.start import Start, find_start
from llmft.builder.summary import print_job_summary, print_summary, remark_on_settings
from llmft.builder.tasks import Allocations, check_space, make_task, open_hooks, restore, size_engine
from llmft.checkpoint.best import meant_by
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.upgrade import rename_adapters_of_a_sweep
from llmft.config.adapters import OWN_MODEL_KEYS
from llmft.config.recipe import Recipe
from llmft.config.settings import with_settings
from llmft.distributed import device as devices
from llmft.distributed.agreement import on_first_rank
from llmft.distributed.placement import Placement
from llmft.distributed.topology import Topology
from llmft.engine import Engine
from llmft.engine.runner import Runner
from llmft.errors import CheckpointError, Interrupted, LlmftError, RecipeError, TrainingError
from llmft.io import console, storage
from llmft.layout.blueprint import Blueprint, JoinedAdapter, Machine, PreparedModel
from llmft.layout.engine_loader import load_engine, load_teacher
from llmft.layout.joint_model import join_adapters
from llmft.layout.memory import checkpoint_bytes
from llmft.model.loading.base import Base
from llmft.training import loop, ranking
from llmft.training.halving import NAME as VERDICTS
from llmft.training.halving import Halving
from llmft.training.hooks.display import Bars
from llmft.training.hooks.run_files import ConsoleLog, StoredRecipe
from llmft.training.task import Task


@dataclass(frozen=True)
class Job:
    folder: RunFolder
    tasks: list[Task]
    scheduler: loop.Scheduler

    def run(self) -> None:
        topology = self.tasks[0].engine.topology
        with devices.reusing_freed_memory(topology.device) if topology.degrees.shard == 1 else nullcontext():
            loop.train(self.tasks, self.scheduler)


def train(recipe: Recipe, topology: Topology, forced: Placement | None = None) -> str:
    """Trains the recipe, and returns the path of the checkpoint that is its result. See `Machine` for `forced`."""
    with build_job(recipe, topology, forced) as job:
        job.run()
        winner = _rank_adapters(recipe, job, topology) if recipe.adapter_recipes else job.tasks[0]
        folder = storage.normalize(recipe.adapter_recipes.get(winner.name, recipe).save_folder)
        checkpoints = winner.checkpoints
        result = partial(meant_by, folder, checkpoints.latest_path, checkpoints.identity, winner.progress)
        return str(topology.channel.from_first(result))


def _rank_adapters(recipe: Recipe, job: Job, topology: Topology) -> Task:
    """Reports the ranking, and returns the task with the lowest eval loss. Raises if any adapter has failed."""
    standings = ranking.rank(job.tasks, recipe.adapters or {}, job.folder)
    title = job.tasks[0].checkpoints.identity.run_name  # unlike the recipe's, it has no environment variable's value
    on_first_rank(topology.channel, lambda: ranking.write_files(standings, job.folder, title))
    ranking.print_table(standings, recipe.sweep, job.folder, recipe.run_name)
    if failed := [task.name for task in job.tasks if task.failure]:
        others = " The others finished." if len(failed) < len(job.tasks) else ""
        error = TrainingError(f"{', '.join(failed)} failed; see above.{others}")
        error.is_orderly = True
        raise error
    return standings[0].task


@contextmanager
def build_job(recipe: Recipe, topology: Topology, forced: Placement | None = None) -> Iterator[Job]:
    """The job holds its folders, and its hooks stay open, until the block ends. Collective."""
    check_logins(recipe, topology)
    with ExitStack() as claims:
        folder = claims.enter_context(_claimed_root(recipe, topology))
        console_log = ConsoleLog(folder, recipe)
        if topology.is_first:
            claims.enter_context(console_log.listening())
        halving = Halving(recipe.sweep.halve_at, folder, topology.channel) if recipe.sweep else None
        runs = _specify_runs(recipe, folder, claims, topology)

        # Every run has the same base and layout, so any of them can stand for the job. The one with the strictest
        # packing rules is chosen, since the runs share microbatches.
        strictest = max(runs.values(), key=lambda run: run.rules.most_examples == 1)
        machine = Machine.of(strictest.recipe.layout, topology, forced)
        joint = None
        if recipe.adapter_recipes:
            adapters = {name: (run.recipe, run.spec) for name, run in runs.items()}
            joint = join_adapters(adapters, machine.dtype, with_weights=True)
        blueprint = Blueprint.of(strictest.recipe, strictest.spec, joint)
        model, engine = load_engine(blueprint, machine, strictest.rules, topology)
        parts = dict(zip(runs, joint.adapters, strict=True)) if joint else {"": model}
        tasks = _make_tasks(runs, parts, engine, machine)
        if topology.is_first:
            of_the_job = [StoredRecipe(folder, recipe), console_log]
            for name, task in tasks.items():
                task.hooks += of_the_job
                if name:
                    task.hooks.append(StoredRecipe(runs[name].folder, runs[name].recipe))

        if joint:
            print_job_summary(recipe, runs, joint, engine)
        else:
            print_summary(strictest, model, engine)
        reserved_bytes = 0
        for name, run in runs.items():
            reserved_bytes += check_space(
                run, checkpoint_bytes(run.recipe, parts[name].trainable_parameters), reserved_bytes
            )

        def start_one(name: str) -> None:
            run = runs[name]
            remark_on_settings(run, tasks[name].sampler)
            if halving:
                halving.enter(tasks[name], run.start.resumed.identity.eval_fingerprint if run.start.resumed else None)
            restore(run, tasks[name])

        _for_each(runs, start_one)
        with open_hooks(list(tasks.values())):
            yield Job(folder, list(tasks.values()), halving or loop.all_unfinished)


@contextmanager
def _claimed_root(recipe: Recipe, topology: Topology) -> Iterator[RunFolder]:
    """Claims `save_folder`: a solo run's folder, or the one that holds a run folder for each adapter of a job."""
    names = [ranking.NAME] if recipe.adapter_recipes else []
    if recipe.sweep:
        names.append(VERDICTS)
    with claimed(recipe.save_folder, topology, *names) as folder:
        if recipe.adapter_recipes:
            on_first_rank(topology.channel, lambda: _require_a_job_folder(folder))
        if recipe.sweep:
            renamed = dict(zip(recipe.sweep.combinations(), recipe.adapter_recipes, strict=True))
            on_first_rank(topology.channel, lambda: rename_adapters_of_a_sweep(folder.path, renamed))
        yield folder


def _specify_runs(recipe: Recipe, root: RunFolder, claims: ExitStack, topology: Topology) -> dict[str, RunSpec]:
    """Resolves all that can be known about each task before weights load. `claims` holds the adapters' folders."""
    recipes = recipe.adapter_recipes or {"": recipe}
    folders: dict[str, RunFolder] = {}
    starts: dict[str, Start] = {}
    runs: dict[str, RunSpec] = {}

    def find_one(name: str) -> None:
        folders[name] = claims.enter_context(claimed(recipes[name].save_folder, topology)) if name else root
        starts[name] = find_start(recipes[name], folders[name], topology.channel)

    def specify_one(name: str) -> None:
        start = _aligned_with_leader(starts[name], leader, is_sweep=recipe.sweep is not None)
        run = specify_run(start, base, folders[name], topology, [*runs.values()])
        runs[name] = _with_a_loss_to_rank_by(run, is_sweep=recipe.sweep is not None) if name else run

    _for_each(recipes, find_one)
    leader = max(starts.values(), key=lambda start: start.resumed is not None)
    base = Base.find(leader.recipe.model)
    _for_each(recipes, specify_one)
    if recipe.sweep:
        _check_comparable(runs)
    return runs


def _aligned_with_leader(start: Start, leader: Start, is_sweep: bool) -> Start:
    """Gives an adapter the base model and the precision of the leader, which is a resumed adapter if there is one.

    A new adapter that joins a sweep in progress also gets all of the leader's defaults, so that the two are comparable.
    """
    if start is leader:
        return start
    recipe = start.recipe
    if is_sweep and leader.resumed and not start.resumed:
        recipe = with_settings(recipe, leader.resumed.identity.settings, leader.resumed.recipe)
    model = leader.recipe.model.model_copy(update={key: getattr(recipe.model, key) for key in OWN_MODEL_KEYS})
    return replace(start, recipe=recipe.model_copy(update={"model": model, "precision": leader.recipe.precision}))


def _with_a_loss_to_rank_by(run: RunSpec, is_sweep: bool) -> RunSpec:
    """Makes an adapter start with an evaluation if its eval loss is out of date, as after an edit of the eval file."""
    resumed = run.start.resumed
    progress = run.progress
    if not (resumed and run.data.evals) or progress.current_eval_loss is not None:
        return run
    is_forgotten = resumed.progress.current_eval_loss is not None
    if is_forgotten or (is_sweep and progress.step >= run.total_steps):
        return replace(run, progress=progress.model_copy(update={"eval_is_due": True}))
    return run


def _require_a_job_folder(folder: RunFolder) -> None:
    if folder.has_checkpoints():
        raise CheckpointError(
            f"save_folder: {folder.path} holds the checkpoints of a run of its own, and a job puts a run folder for "
            "each adapter there. Choose another save_folder."
        )


def _for_each(names: Collection[str], work: Callable[[str], None]) -> None:
    """Calls `work` with each adapter's name. An error's message says which adapter it is about.

    A notice or warning is printed once, with the names of the adapters that gave it, unless they all did.
    """
    if "" in names:
        work("")
        return
    remarks: dict[tuple[str, str], list[str]] = defaultdict(list)
    started_count = 0
    try:
        for name in names:
            started_count += 1
            with console.remarks_to(lambda *remark, name=name: remarks[remark].append(name)):
                work(name)
    except Interrupted:
        raise
    except LlmftError as error:
        error.args = (f"adapter {name}: {error}",)
        raise
    finally:
        for (label, text), about in remarks.items():
            if len(set(about)) == started_count:
                console.remark(label, text)
            else:
                console.remark(label, f"{', '.join(dict.fromkeys(about))}: {text}")


def _check_comparable(runs: dict[str, RunSpec]) -> None:
    """Refuses a sweep whose eval losses cannot be compared. It only warns if the resumed runs differ already."""
    if not all(run.data.evals for run in runs.values()):
        raise RecipeError("sweep: it ranks by eval loss. Add eval_loader, or train_loader.dataset.eval_fraction.")
    if not (problem := _why_not_comparable(list(runs.values()))):
        return
    if not _why_not_comparable([run for run in runs.values() if run.start.resumed]):
        raise RecipeError(f"{problem} Or list the settings under `adapters`, which trains them all.")
    console.warn(f"{problem} The sweep began so, and goes on")


def _why_not_comparable(runs: list[RunSpec]) -> str | None:
    if len({run.identity.eval_fingerprint for run in runs}) > 1:
        return (
            "sweep.grid changes the eval set, so its eval losses cannot rank the settings. eval_fraction's rows go by "
            "the seed, and an eval_loader is formatted as the training data is. Give an eval_loader that has its own "
            "values for such keys."
        )
    scales = set()
    for run in runs:
        sampling = run.objective.sampling
        if (name := run.recipe.criterion.name) in (*run.recipe.metric_names, "accuracy", "macro_f1", "reward_accuracy"):
            scales.add(name)  # it means the same under any objective
        elif sampling and sampling.is_rewarded:  # the eval loss is minus the reward, whatever the other keys are
            scales.add(repr((sampling.rewards, sampling.agent.environment if sampling.agent else None)))
        else:
            scales.add(repr(run.objective))
    if len(scales) > 1:
        return (
            "sweep.grid changes the objective, so its eval losses are on different scales, and cannot rank the "
            "settings. Keep the objective's keys out of the grid, or rank by a metric with best_by."
        )
    return None


def _make_tasks(
    runs: dict[str, RunSpec], parts: Mapping[str, JoinedAdapter | PreparedModel], engine: Engine, machine: Machine
) -> dict[str, Task]:
    """Teachers and optimizer states are allocated first, so that microbatches are sized to the memory that is left."""
    teachers: dict[str, Runner] = {}
    allocations = []
    for run, parameters in zip(runs.values(), engine.by_adapter, strict=True):
        weights = run.identity.teacher_fingerprint or ""  # one name may stand for several revisions
        if run.teacher and weights not in teachers:
            teachers[weights] = load_teacher(run.teacher, machine, engine.rules, engine.topology)
        allocations.append(Allocations.of(run, parameters, teachers.get(weights)))
    size_engine(list(runs.values()), allocations, engine, machine)
    bars = Bars(next(iter(runs.values())).recipe.progress_bar)
    return {
        name: make_task(run, engine.for_adapter(index), allocations[index], parts[name].frozen_but_changed, bars, name)
        for index, (name, run) in enumerate(runs.items())
    }
