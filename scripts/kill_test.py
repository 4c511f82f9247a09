#!/usr/bin/env python
"""Kills a run with SIGKILL at random moments, restarts it on 1 to 3 ranks, and compares it with an unbroken run.

Every other kill is aimed inside a save. The victim is the launcher, one rank, or all of them.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.models import save_tiny_model
from tests.support.reference import saved_weights, text_rows
from tests.support.running import read_metrics, write_jsonl

WEIGHT_TOLERANCE = 1e-4


def start(folder: Path, run: str, ranks: int) -> psutil.Popen:
    command = [sys.executable, "-m", "llmft", "train", "recipe.yaml", f"save_folder={run}", "--nproc", str(ranks)]
    with open(folder / "log", "w") as log:
        return psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)


def finish(folder: Path, run: str, ranks: int) -> None:
    if start(folder, run, ranks).wait() != 0:
        sys.exit((folder / "log").read_text())


def unfinished_saves(run: Path) -> set[Path]:
    return {path for path in run.glob("ep*") if not (path / "manifest.json").exists()}


def kill_once(folder: Path, ranks: int, rng: random.Random, aims_at_a_save: bool) -> bool:
    """Returns whether the kill left a save half done."""
    launcher, run, steps = start(folder, "killed", ranks), folder / "killed", rng.randint(1, 5)

    def wait_until(condition) -> None:
        while not condition():
            if launcher.poll() is not None:
                sys.exit(f"the run ended before it could be killed:\n{(folder / 'log').read_text()}")
            time.sleep(0.001)

    wait_until(lambda: (folder / "log").read_text().count("\nstep ") >= steps)
    processes, earlier = [launcher, *launcher.children(recursive=True)], unfinished_saves(run)
    if aims_at_a_save:
        wait_until(lambda: unfinished_saves(run) - earlier)
    time.sleep(rng.uniform(0, 0.004 if aims_at_a_save else 0.05))
    for victim in rng.choice([processes, processes, [rng.choice(processes)]]):
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    launcher.wait()
    while any(is_alive(process) for process in processes):
        time.sleep(0.01)
    return bool(unfinished_saves(run))


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, steps = random.Random(options.seed), 10 * options.kills + 20

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_tiny_model(folder / "model")
        write_jsonl(folder / "train.jsonl", text_rows(47))
        lora = {"args": {"r": 8, "target_modules": "all-linear"}}
        recipe = {
            "model": {"pretrained_model_name_or_path": "./model", "lora": lora},
            "train_loader": {"dataset": {"path": "train.jsonl"}},
            "optimizer": {"lr": 1e-3, "eps": 1e-3},
            "scheduler": {"name": "cosine_with_warmup", "t_warmup": "5ba"},
            "global_train_batch_size": 5,
            "max_duration": f"{steps}ba",
            "precision": "fp32",
            "fsdp_config": {},
            "save_interval": "1ba",
            "save_num_checkpoints_to_keep": 1,
            "autoresume": True,
        }
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        finish(folder, "unbroken", 2)
        sizes = [2, *(rng.randint(1, 3) for _ in range(options.kills))]
        torn = sum(kill_once(folder, ranks, rng, index % 2 == 0) for index, ranks in enumerate(sizes[:-1]))
        finish(folder, "killed", sizes[-1])

        found, expected = (read_metrics(folder / run) for run in ("killed", "unbroken"))
        weights, wanted = (saved_weights(folder / run) for run in ("killed", "unbroken"))
    is_same_data = [[line[key] for key in ("step", "tokens", "lr")] for line in found] == [
        [line[key] for key in ("step", "tokens", "lr")] for line in expected
    ]
    gap = max((weights[name] - wanted[name]).abs().max().item() for name in wanted)
    loss_gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(found, expected, strict=False))
    print(f"{options.kills} kills over {steps} steps, {torn} of them inside a save; ranks: {json.dumps(sizes)}")
    print(f"each step logged once, with the unbroken run's tokens and learning rate: {'yes' if is_same_data else 'NO'}")
    print(f"largest difference from the unbroken run: loss {loss_gap:.1e}, final weights {gap:.1e}")
    sys.exit(not (is_same_data and gap < WEIGHT_TOLERANCE))


if __name__ == "__main__":
    main()
