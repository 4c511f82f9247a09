"""Builds a job of several adapters over one base, and trains it. Each adapter is put together as its solo run is."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from llmft import console
from llmft import device as devices
from llmft.builder.model import JointModel
from llmft.builder.resuming import Start, find_start
from llmft.builder.run import allocation_for, build_engine, build_teacher, result_of
from llmft.builder.settling import Settled, check_logins, claimed, settle
from llmft.builder.sharing import join_adapters
from llmft.builder.sizing import checkpoint_bytes
from llmft.builder.summary import print_job_summary, remark_on_settings
from llmft.builder.tasks import Allocations, check_space, make_task, open_hooks, restore, size_engine
from llmft.checkpoint.agreement import on_first_rank
from llmft.checkpoint.run_folder import RunFolder
from llmft.config.adapters import OWN_MODEL_KEYS
from llmft.config.recipe import Recipe
from llmft.config.settings import with_settings
from llmft.engine import Engine
from llmft.engine.runner import Runner
from llmft.errors import CheckpointError, Interrupted, LlmftError, RecipeError, TrainingError
from llmft.model.loading.base import Base
from llmft.placement import Placement
from llmft.topology import Topology
from llmft.training import loop, ranking
from llmft.training.hooks.display import Bars
from llmft.training.hooks.halving import NAME as VERDICTS
from llmft.training.hooks.halving import Halving
from llmft.training.task import Task


@dataclass(frozen=True)
class Job:
    folder: RunFolder
    tasks: list[Task]


def train(recipe: Recipe, topology: Topology, like: Placement | None = None) -> str:
    """Returns the result of the adapter with the lowest eval loss."""
    with build_job(recipe, topology, like) as job, allocation_for(topology):
        loop.train(job.tasks)
        standings = ranking.rank(job.tasks, recipe.adapters or {}, job.folder)
        title = job.tasks[0].checkpoints.identity.run_name  # which holds nothing from the environment
        on_first_rank(topology.channel, lambda: ranking.write_files(standings, job.folder, title))
        ranking.print_table(standings, recipe.sweep, job.folder, recipe.run_name)
        if failed := [task.name for task in job.tasks if task.failure]:
            others = " The others finished." if len(failed) < len(job.tasks) else ""
            error = TrainingError(f"{', '.join(failed)} failed; see above.{others}")
            error.is_orderly = True
            raise error
        winner = standings[0].task
        return result_of(winner, recipe.adapter_recipes[winner.name].save_folder)


@contextmanager
def build_job(recipe: Recipe, topology: Topology, like: Placement | None = None) -> Iterator[Job]:
    """The folders are the job's, and its hooks are open, until the block ends."""
    check_logins(recipe, topology)
    folders, starts, runs = dict[str, RunFolder](), dict[str, Start](), dict[str, Settled]()
    with ExitStack() as claims:
        folder = claims.enter_context(
            claimed(recipe.save_folder, topology, ranking.NAME, *[VERDICTS] * bool(recipe.sweep))
        )
        on_first_rank(topology.channel, lambda: _require_a_job_folder(folder))
        halving = Halving(recipe.sweep.halve_at, folder, topology.channel) if recipe.sweep else None

        def find_one(name: str) -> None:
            own = recipe.adapter_recipes[name]
            folders[name] = claims.enter_context(claimed(own.save_folder, topology))
            starts[name] = find_start(own, folders[name], topology.channel)

        def settle_one(name: str) -> None:
            run = settle(_in_step(starts[name], leader, recipe), base, folders[name], topology, [*runs.values()])
            runs[name] = _with_a_loss_to_rank_by(run, is_sweep=recipe.sweep is not None)

        _for_each(recipe, find_one)
        leader = max(starts.values(), key=lambda start: start.resumed is not None)
        recipe = recipe.model_copy(update={"model": leader.recipe.model, "precision": leader.recipe.precision})
        base = Base.find(recipe.model)
        _for_each(recipe, settle_one)
        if recipe.sweep:
            _check_comparable(runs)
        joint, engine = _build_engine(recipe, runs, topology, like)
        tasks = _make_tasks(recipe, runs, joint, engine, like)
        print_job_summary(recipe, runs, joint, engine)
        adapters = dict(zip(runs, joint.adapters, strict=True))
        taken = 0
        for name, run in runs.items():
            taken += check_space(run, checkpoint_bytes(run.recipe, adapters[name].trainable_parameters), taken)

        def start_one(name: str) -> None:
            run, task = runs[name], tasks[name]
            remark_on_settings(run, engine.placement)
            if halving:
                halving.enter(task, run.start.resumed.identity.eval_fingerprint if run.start.resumed else None)
            restore(run, task)

        _for_each(recipe, start_one)
        with open_hooks(list(tasks.values())):
            yield Job(folder, list(tasks.values()))


def _in_step(start: Start, leader: Start, job: Recipe) -> Start:
    """An adapter that joins a job in progress gets its base. In a sweep it gets all its defaults, to be comparable."""
    own = start.recipe
    if job.sweep and leader.resumed and not start.resumed:
        own = with_settings(own, leader.resumed.identity.settings, leader.resumed.recipe)
    model = job.model.model_copy(update={key: getattr(own.model, key) for key in OWN_MODEL_KEYS})
    return replace(start, recipe=own.model_copy(update={"model": model, "precision": job.precision}))


def _with_a_loss_to_rank_by(run: Settled, is_sweep: bool) -> Settled:
    """An adapter whose eval loss no longer holds, as after an edit of the eval file, starts with an evaluation."""
    resumed, progress = run.start.resumed, run.progress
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


def _for_each(recipe: Recipe, work: Callable[[str], None]) -> None:
    """An error names its adapter. A remark is made once, and names its adapters unless it is about them all."""
    remarks: dict[tuple[str, str], list[str]] = defaultdict(list)
    done = 0
    try:
        for name in recipe.adapter_recipes:
            done += 1
            with console.remarks_to(lambda *remark, name=name: remarks[remark].append(name)):
                work(name)
    except Interrupted:
        raise
    except LlmftError as error:
        error.args = (f"adapter {name}: {error}",)
        raise
    finally:
        for (label, text), names in remarks.items():
            console.remark(label, text if len(set(names)) == done else f"{', '.join(dict.fromkeys(names))}: {text}")


def _check_comparable(runs: dict[str, Settled]) -> None:
    if not all(run.data.evals for run in runs.values()):
        raise RecipeError("sweep: it ranks by eval loss. Add eval_loader, or train_loader.dataset.eval_fraction.")
    if not (problem := _why_not_comparable(list(runs.values()))):
        return
    if not _why_not_comparable([run for run in runs.values() if run.start.resumed]):
        raise RecipeError(f"{problem} Or list the settings under `adapters`, which trains them all.")
    console.warn(f"{problem} The sweep began so, and goes on")


def _why_not_comparable(runs: list[Settled]) -> str | None:
    if len({run.identity.eval_fingerprint for run in runs}) > 1:
        return (
            "sweep.grid changes the eval set, so its eval losses cannot rank the settings. eval_fraction's rows go by "
            "the seed, and an eval_loader is formatted as the training data is. Give an eval_loader that has its own "
            "values for such keys."
        )
    # Under rewards, the eval loss is minus the reward, whatever the objective's other keys are.
    scales = {
        repr(own.rewards) if (own := run.objective.sampling) and own.rewards else repr(run.objective) for run in runs
    }
    if len(scales) > 1:
        return (
            "sweep.grid changes the objective, so its eval losses are on different scales, and cannot rank the "
            "settings. Keep the objective's keys out of the grid."
        )
    return None


def _build_engine(
    recipe: Recipe, runs: dict[str, Settled], topology: Topology, like: Placement | None
) -> tuple[JointModel, Engine]:
    dtype = devices.compute_dtype(recipe.precision, topology.device)
    joint = join_adapters({name: (run.recipe, run.spec) for name, run in runs.items()}, dtype, with_weights=True)
    strictest = max(runs.values(), key=lambda run: run.rules.most_examples == 1)  # the strictest rules hold for all
    return joint, build_engine(recipe, strictest.spec, strictest.rules, topology, like, joint)[1]


def _make_tasks(
    recipe: Recipe, runs: dict[str, Settled], joint: JointModel, engine: Engine, like: Placement | None
) -> dict[str, Task]:
    teachers: dict[str, Runner] = {}
    held = []
    for run, parameters in zip(runs.values(), engine.by_adapter, strict=True):
        name = run.teacher.spec.base.name if run.teacher else ""
        if run.teacher and name not in teachers:
            teachers[name] = build_teacher(run.teacher, engine.rules, engine.topology, like)
        held.append(Allocations.of(run, parameters, teachers.get(name)))
    size_engine(list(runs.values()), held, engine, like)
    bars, tasks = Bars(recipe.progress_bar), {}
    for index, (name, run) in enumerate(runs.items()):
        changed = joint.adapters[index].frozen_but_changed
        tasks[name] = make_task(run, engine.for_adapter(index), held[index], changed, bars, name)
    return tasks
