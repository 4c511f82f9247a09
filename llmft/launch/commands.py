"""Runs a job in this process, as a rank of the job that torchrun started, or on newly started ranks.

torch is imported only inside `run_job`, so that a mistake in a recipe or a flag is reported at once.
"""

import importlib
import os
from typing import Any

from llmft.config.loader import check_model_paths, check_paths, check_tokenizer_paths
from llmft.config.recipe import Recipe
from llmft.errors import RecipeError
from llmft.inference.options import Options
from llmft.io import console

Work = Recipe | Options
"""What the ranks are asked to do. Both types have a `layout`, and can be sent to the ranks as JSON."""


def run_training(recipe: Recipe, nproc: int | None) -> str:
    check_paths(recipe)
    for notice in recipe.notices:
        console.notice(notice)
    return run_job("llmft.builder.job:train", recipe, nproc)


def run_verification(recipe: Recipe, nproc: int | None) -> bool:
    for run in recipe.runs:
        check_model_paths(run.model)
        check_tokenizer_paths(run.tokenizer)
    world_size = os.environ.get("WORLD_SIZE")
    if os.environ.get("LOCAL_WORLD_SIZE", world_size) != world_size:
        raise RecipeError(f"verify runs on one machine. Without torchrun, --nproc {world_size} tries the same layout.")
    if nproc is None and world_size is None:
        nproc = _fewest_ranks(recipe)
    return run_job("llmft.verify.verdict:verify", recipe, nproc, may_use_cpus=True)


def _fewest_ranks(recipe: Recipe) -> int:
    """Returns the fewest ranks that exercise every kind of parallelism in the recipe."""
    ranks = recipe.tp_config.tensor_parallel_degree * recipe.pp_config.pipeline_parallel_degree
    ranks *= recipe.cp_config.context_parallel_degree
    if fsdp := recipe.fsdp_config:
        # A negative shard degree means "all ranks", and two is the fewest that shard anything.
        shards = 2 if fsdp.data_parallel_shard_degree < 0 else fsdp.data_parallel_shard_degree
        replicas = max(fsdp.data_parallel_replicate_degree or 1, 1)
        ranks *= shards * replicas
    return ranks


def run_job(function: str, work: Work, nproc: int | None, may_use_cpus: bool = False) -> Any:
    """Calls `function(work, topology)` on every rank, and returns its result, which must be JSON-serialisable.

    `function` is a name of the form `module:function`, so that a new process can import it.
    """
    if nproc is not None and nproc < 1:
        raise RecipeError(f"--nproc must be 1 or more, not {nproc}.")
    work.vouch_for_its_code()  # The work may have been loaded in another process.
    from llmft.distributed.device import hide_gpus, visible_gpus
    from llmft.distributed.topology import Degrees
    from llmft.launch import launcher, rank

    if is_under_torchrun():
        if nproc and nproc != int(os.environ.get("LOCAL_WORLD_SIZE", nproc)):
            raise RecipeError("--nproc disagrees with the job that torchrun started. Leave it out.")
        return rank.run_rank(function_named(function), work)
    nproc = nproc or max(visible_gpus(), 1)
    if visible_gpus() and nproc > visible_gpus():
        if not may_use_cpus:
            raise RecipeError(f"--nproc is {nproc}, but only {visible_gpus()} GPUs are visible.")
        console.notice(f"there are fewer than {nproc} GPUs, so the ranks run on the CPU")
        hide_gpus()
    Degrees.of(work.layout, nproc)  # This refuses an impossible layout before any rank starts.
    if nproc == 1:
        return rank.run_rank(function_named(function), work)
    return launcher.launch(function, work, nproc)


def is_under_torchrun() -> bool:
    """Whether this process is a rank that torchrun, or another launcher, has started."""
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def function_named(name: str) -> Any:
    module, _, function = name.partition(":")
    return getattr(importlib.import_module(module), function)
