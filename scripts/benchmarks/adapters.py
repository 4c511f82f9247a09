"""Several adapters in one job, against the same work in separate runs."""

import io
import itertools
import json
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.fresh_process import in_fresh_process
from benchmarks.trainers import LORA, Job, Trl
from benchmarks.workloads import chats, read_questions

_SWEEP_STEPS = 32
_GRID = {"optimizer.lr": [1e-4, 3e-4, 1e-3, 3e-3], "model.lora.args.r": [8, 32]}
_SWEEP_STEP_SIZE, _SWEEP_EVAL_ROWS = 8, 64


@dataclass(frozen=True)
class _Training:
    """One `llmft train`. Each of its `files` is a list of chats."""

    keys: dict[str, Any]
    files: dict[str, list[dict]]
    overrides: list[str]

    def load(self) -> Any:
        import llmft

        for name, rows in self.files.items():
            lines = (json.dumps({"messages": row["prompt"] + row["completion"]}) + "\n" for row in rows)
            Path(name).write_text("".join(lines))
        Path("recipe.yaml").write_text(json.dumps(self.keys))
        return llmft.load_recipe("recipe.yaml", self.overrides)

    def metrics(self) -> dict[str, list[dict]]:
        """The lines of each run folder."""
        import llmft

        with redirect_stdout(io.StringIO()):
            llmft.train(self.load(), nproc=1)
        files = sorted(Path("run").rglob("metrics.jsonl"))
        return {path.parent.name: list(map(json.loads, path.read_text().splitlines())) for path in files}

    def peak_bytes(self) -> tuple[int, int]:
        """Of live tensors and of the whole process, in the first step and before anything is saved."""
        import torch

        from llmft.builder.job import build_job
        from llmft.distributed.device import peak_memory
        from llmft.distributed.topology import Topology
        from llmft.plan.trace import Meter
        from llmft.training import loop
        from llmft.training.task import Hook

        recipe, peaks = self.load(), []

        class RealTensors(Meter):
            def _count(self, storage):
                if storage.device.type != "meta":
                    super()._count(storage)

        class Reading(Hook):
            def after_step(self, task, metrics):
                peaks.append((meter.peak, peak_memory(torch.device("cpu"))))

        with redirect_stdout(io.StringIO()), RealTensors([], ranks=1) as meter, build_job(recipe, Topology()) as job:
            tasks = job.tasks
            tasks[0].hooks.insert(0, Reading())
            loop.train(tasks)
        return peaks[0]

    def gathered_bytes(self) -> int:
        from llmft.launch.commands import run_job

        return run_job(f"{__name__}:_count_gathered", self.load(), nproc=2, may_use_cpus=True)


def _count_gathered(recipe: Any, topology: Any) -> int:
    from torch.utils._python_dispatch import TorchDispatchMode

    from llmft.builder.job import train

    sizes = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "allgather_base" in str(function):
                sizes.append(args[0].nbytes)
            return function(*args, **(kwargs or {}))

    with Counting():
        train(recipe, topology)
    return sum(sizes)


def _common_keys(options: Namespace) -> dict[str, Any]:
    return {
        "model": {"pretrained_model_name_or_path": options.model, "lora": {"args": LORA}},
        "train_loader": {"dataset": {"path": "0.jsonl", "shuffle": False}},
        "algorithms": {"gradient_clipping": {"clipping_threshold": 1.0}},
        "precision": "amp_bf16" if options.bf16 else "fp32",
        "save_folder": "run",
    }


def _split(options: Namespace, adapters: int, step_size: int, steps: int, **keys: Any) -> _Training:
    """Steps of `step_size` examples in all, which are the same rows however many adapters they are dealt to."""
    rows = chats(read_questions(options.data)[: step_size * steps])
    files = {f"{index}.jsonl": rows[index::adapters] for index in range(adapters)}
    keys |= {"global_train_batch_size": step_size // adapters}
    if adapters > 1:
        keys["adapters"] = {f"a{index}": {"train_loader.dataset.path": name} for index, name in enumerate(files)}
    return _Training(_common_keys(options) | keys, files, options.set)


def _gathered(options: Namespace) -> None:
    keys = {"fsdp_config": {"keep_base_gathered": False}, "kernels": "portable"}
    together = _split(options, 4, step_size=8, steps=1, **keys)
    alone = _split(options, 1, step_size=2, steps=1, **keys)  # each solo run gathers the same bytes
    joint, solo = (in_fresh_process(training.gathered_bytes) for training in (together, alone))
    print("Bytes gathered in a step on two FSDP ranks, with two examples for each adapter")
    print(f"  four adapters {joint:,}; one solo run {solo:,}; {joint / (4 * solo):.1%} of four such runs")


def _memory(options: Namespace) -> None:
    keys = {"share_prefixes": False, "max_seq_len": 1024, "device_train_microbatch_size": 1}
    peaks = [in_fresh_process(_split(options, count, step_size=8, steps=1, **keys).peak_bytes) for count in (1, 4)]
    own = 3 * 16 * in_fresh_process(_adapter_parameters, options.model)
    print("Peak memory on a CPU with microbatches of 1,024 tokens, in MiB")
    for kind, one, four in zip(("live tensors", "the process"), *peaks, strict=True):
        print(f"  {kind}: one adapter {one / 2**20:,.0f}; four {four / 2**20:,.0f}; {(four - one) / 2**20:+,.0f}")
    print(f"  three adapters' weights, gradients and optimizer state are {own / 2**20:,.0f}")


def _adapter_parameters(model: str) -> int:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        adapted = get_peft_model(
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)), LoraConfig(**LORA)
        )
    return adapted.get_nb_trainable_parameters()[0]


def _speed(options: Namespace) -> None:
    steps = options.steps or 4
    seconds: dict[int, list[list[float]]] = {1: [], 8: []}
    for _, adapters in itertools.product(range(options.rounds), seconds):
        runs = list(in_fresh_process(_split(options, adapters, step_size=16, steps=steps).metrics).values())
        tokens = sum(line["tokens"] for lines in runs for line in lines[1:])
        seconds[adapters].append([line["step_seconds"] for line in runs[0][1:]])
    one, eight = (tokens / sum(map(min, zip(*rounds, strict=True))) for rounds in seconds.values())
    print("Tokens/s with 16 examples a step in all")
    print(f"  one adapter {one:,.0f}; eight {eight:,.0f}; {eight / one:.0%}")


def _sweep(options: Namespace) -> None:
    count = (options.steps or _SWEEP_STEPS) * _SWEEP_STEP_SIZE
    rows = chats(read_questions(options.data)[: count + _SWEEP_EVAL_ROWS])
    files = {"0.jsonl": rows[:count], "eval.jsonl": rows[count:]}
    keys = _common_keys(options) | {"global_train_batch_size": _SWEEP_STEP_SIZE}
    keys["eval_loader"] = {"dataset": {"path": "eval.jsonl"}}
    sweep = {"grid": _GRID, "halve_at": ["0.125dur", "0.25dur", "0.5dur"]}
    together, runs = _timed(_Training(keys | {"sweep": sweep}, files, options.set).metrics)
    print(f"A sweep of eight settings, {count // _SWEEP_STEP_SIZE} steps each: {together:,.0f} s for the whole command")
    print(f"  {'setting':<16}{'steps':>6}{'eval loss':>11}{'in full':>9}{'llmft s':>9}{'TRL s':>7}", flush=True)
    job = Job(options.model, options.bf16, "chat", rows[:count], _SWEEP_STEP_SIZE)
    ours = theirs = 0.0
    for lr, rank in itertools.product(*_GRID.values()):
        setting = [f"{key}={value}" for key, value in zip(_GRID, (lr, rank), strict=True)]
        solo_seconds, solo = _timed(_Training(keys, files, [*options.set, *setting]).metrics)
        sizes = [] if options.no_trl else options.trl_microbatches
        trl_seconds = min((_timed(Trl(size, lr=lr, rank=rank).train, job)[0] for size in sizes), default=0.0)
        ours, theirs, name = ours + solo_seconds, theirs + trl_seconds, f"lr-{lr}_r-{rank}"
        losses = f"{runs[name][-1]['eval_loss']:>11.4f}{solo['run'][-1]['eval_loss']:>9.4f}"
        print(f"  {name:<16}{runs[name][-1]['step']:>6}{losses}{solo_seconds:>9.0f}{trl_seconds:>7.0f}", flush=True)
    print(f"  eight llmft runs {ours:,.0f} s, {ours / together:.1f}x")
    if theirs:
        print(f"  eight TRL runs, which neither evaluate nor save, {theirs:,.0f} s, {theirs / together:.1f}x")


def _timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = in_fresh_process(function, *arguments)
    return time.perf_counter() - started, result


PARTS = {"gathered": _gathered, "memory": _memory, "speed": _speed, "sweep": _sweep}
