"""`llmft plan`: checks its flags before torch is imported, and prints the plan as text or JSON."""

import json
import math
import sys
from contextlib import redirect_stdout

from llmft.config.loader import check_model_paths
from llmft.config.recipe import Recipe
from llmft.errors import LayoutError, RecipeError
from llmft.io import console


def show_plan(recipe: Recipe, world_size: int, memory_gib: float | None, host_gib: float | None, as_json: bool) -> None:
    if memory_gib is not None and not 0 < memory_gib < math.inf:
        raise RecipeError(f"--memory is one GPU's memory in GiB, such as 80, not {memory_gib:g}.")
    if host_gib is not None and not 0 < host_gib < math.inf:
        raise RecipeError(f"--host-memory is one node's memory in GiB, such as 512, not {host_gib:g}.")
    check_model_paths(recipe.model)  # A plan can do without the tokenizer and the data.
    for notice in recipe.notices:
        console.notice(notice)
    from llmft.plan.hardware import GIB, Hardware
    from llmft.plan.report import make_plan

    memory = None if memory_gib is None else math.ceil(memory_gib * GIB)
    host_memory = None if host_gib is None else math.ceil(host_gib * GIB)
    hardware = Hardware(world_size, memory, host_memory=host_memory)
    try:
        with redirect_stdout(sys.stderr):
            plan = make_plan(recipe, hardware)
    except LayoutError as error:
        raise LayoutError(str(error).replace("--nproc", "--world-size")) from None
    for notice in plan.estimate.model.notices:
        console.notice(notice)
    console.say(json.dumps(plan.as_json(), indent=2) if as_json else plan.as_text())
