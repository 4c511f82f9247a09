"""A rank's activation memory for one long example, as context parallelism splits it over more CPU ranks."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks import random_llama
from benchmarks.fresh_process import in_fresh_process
from benchmarks.trainers import LORA

_TOKENS = 16384
# Llama 3's proportions, so that four ranks must repeat key-value heads.
_SHAPE = random_llama.TINY_LLAMA | {
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": _TOKENS,
}


def compare_degrees(options: Namespace) -> None:
    tokens = 512 if options.tiny else _TOKENS
    model = str(random_llama.model_folder(options.folder, _SHAPE))
    print(f"The most bytes of live tensors that a step adds on a rank, for one example of {tokens:,} tokens")
    for recomputes in (False, True):
        overrides = [*options.set, f"activation_checkpointing={recomputes}"]
        peaks = {degree: in_fresh_process(_measure, model, tokens, degree, overrides) for degree in (1, 2, 4)}
        figures = (
            f"degree {degree}: {peak / 2**20:,.0f} MiB ({peak / peaks[1]:.0%})" for degree, peak in peaks.items()
        )
        print(f"  {'recomputing' if recomputes else 'keeping all':<13}{'   '.join(figures)}", flush=True)


def _measure(model: str, tokens: int, degree: int, overrides: list[str]) -> int:
    import llmft
    from llmft.launch.commands import run_job

    (row,) = random_llama.random_rows(1, tokens, _SHAPE["vocab_size"])
    Path("rows.jsonl").write_text(json.dumps({"text": row["text"]}))
    recipe = {
        "model": {"pretrained_model_name_or_path": model, "lora": {"args": LORA}},
        "train_loader": {"dataset": {"path": "rows.jsonl"}},
        "max_seq_len": tokens,
        "precision": "fp32",
        "cp_config": {"context_parallel_degree": degree},
    }
    Path("recipe.yaml").write_text(json.dumps(recipe))
    return run_job(
        f"{__name__}:_peak_of_a_step", llmft.load_recipe("recipe.yaml", overrides), degree, may_use_cpus=True
    )


def _peak_of_a_step(recipe: Any, topology: Any) -> int:
    from llmft.builder.job import build_job
    from llmft.plan.trace import Meter

    with build_job(recipe, topology) as job:
        (task,) = job.tasks
        moments = (tensor for kind in task.updater.optimizer.moments.values() for tensor in kind.values())
        with Meter([*task.engine.scorer.parameters(), *moments], ranks=1) as meter:
            task.updater.update(task.feed.step(0).examples, task.progress)
    return max(topology.channel.gather(meter.peak))
