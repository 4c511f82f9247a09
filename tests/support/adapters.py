"""Jobs of several adapters, and the solo runs that they must equal."""

import json
from contextlib import suppress

from tests.support.reference import LORA, Trajectory, text_rows, write_recipe
from tests.support.running import command_line, on_ranks, write_jsonl

PAIRS = [
    {"prompt": row["prompt"], "chosen": row["response"], "rejected": other["response"]}
    for row, other in zip(text_rows(), text_rows(seed=5), strict=True)
]
UNLIKE = {
    # One example a step and only the last block, so that some rank's backward has no reason to go far.
    "late": {
        "train_loader.dataset": {"path": "other.jsonl", "shuffle": True},
        "model.lora.args": {"r": 2, "target_modules": ["v_proj"], "layers_to_transform": [1]},
        "global_train_batch_size": 1,
        "max_duration": "5ba",
        "seed": 3,
        "optimizer.lr": 0.03,
        "scheduler": {"name": "linear_decay_with_warmup", "t_warmup": "1ba"},
    },
    "plain": {},
    "twin": {"seed": 4, "algorithms.gradient_clipping.clipping_threshold": 0.1, "max_duration": "2ba"},
    "pairs": {"train_loader.dataset.path": "pairs.jsonl", "objective.name": "dpo", "model.lora.args.r": 6},
}
_SOLO_RUNS = {}


def write_job(model, adapters, lora=LORA, **keys):
    write_jsonl("other.jsonl", text_rows(seed=1))
    write_jsonl("pairs.jsonl", PAIRS)
    return write_recipe(model, lora, adapters=adapters, **keys)


def _train_each_alone(adapters, overrides):
    for name, own in adapters.items():
        typed = [f"{key}={json.dumps(value)}" for key, value in own.items()]
        with suppress(SystemExit):
            command_line(
                "train", "recipe.yaml", "adapters=null", "sweep=null", f"save_folder=solo/{name}", *typed, *overrides
            )


def solo_runs(adapters, *overrides):
    """Each adapter of `recipe.yaml`, trained in a run of its own."""
    with open("recipe.yaml") as recipe:
        key = repr((recipe.read(), adapters, overrides))
    if key not in _SOLO_RUNS:
        on_ranks(_train_each_alone, adapters, overrides).ok()
        _SOLO_RUNS[key] = {name: Trajectory.of_run(f"solo/{name}") for name in adapters}
    return _SOLO_RUNS[key]


def assert_like_solo_runs(adapters, *overrides, folder="run"):
    for name, expected in solo_runs(adapters, *overrides).items():
        Trajectory.of_run(f"{folder}/{name}").assert_matches(expected)
