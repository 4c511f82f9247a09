#!/usr/bin/env python
"""llmft against TRL on the same rows, each in a fresh process, on one CPU process or one GPU.

--data is a JSON Lines file with `question` and `answer`, such as GSM8K's training set. The first step is left out of
the speed. DPO is timed over all of its steps instead, since llmft scores the reference before its first one, and
the memory runs have only one step. On a machine that is shared, use --rounds: the contenders take turns that many
times, and each step counts with its shortest time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, product
from pathlib import Path

LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"}
LR = 1e-4
WORKS = ("chat", "few-shot", "dpo", "memory", "memory-4096")


@dataclass(frozen=True)
class Work:
    title: str
    rows: list[dict]
    step_size: int
    contenders: dict[str, dict]
    max_seq_len: int = 2048
    is_dpo: bool = False


def turn(role: str, content: str) -> list[dict]:
    return [{"role": role, "content": content}]


def make_work(name: str, data: list[dict], options: argparse.Namespace) -> Work:
    steps, tokenizer = options.steps, load_tokenizer(options.model)

    def chats(rows: list[dict], system: list[dict]) -> list[dict]:
        return [
            {"prompt": system + turn("user", r["question"]), "completion": turn("assistant", r["answer"])} for r in rows
        ]

    def text(first: int, tokens: int) -> str:
        joined = " ".join(f"{row['question']} {row['answer']}" for row in data[first : first + 80])
        return tokenizer.decode(tokenizer(joined, verbose=False).input_ids[:tokens]).strip()

    ours = {"llmft": {"overrides": options.set}}
    if options.compile and name != "dpo":  # its timing would include the compilation
        ours["llmft, compile"] = {"overrides": [*options.set, "compile=true"]}
    if options.ablations:
        ours["llmft, share_prefixes: false"] = {"overrides": [*options.set, "share_prefixes=false"]}
        ours["llmft, PEFT's own LoRA layer"] = {"overrides": options.set, "fused_lora": False}

    def theirs(step_size: int) -> dict[str, dict]:
        sizes = sorted({min(size, step_size) for size in options.trl_microbatches})
        tuned = {f"TRL, microbatch {size}": {"microbatch": size, "gradient_checkpointing": False} for size in sizes}
        return tuned | {"TRL, defaults": {"microbatch": 8, "steps": 2, "rounds": 1}}

    if name == "chat":
        return Work("Chats, 16 a step", chats(data[: 16 * steps], []), 16, ours | theirs(16))
    if name == "few-shot":
        worked = "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in data[:3])
        rows = chats(data[3 : 3 + 8 * steps], turn("system", f"Solve the problem as in these examples.\n\n{worked}"))
        return Work("Chats with three worked examples as the system prompt, 8 a step", rows, 8, ours | theirs(8))
    if name == "dpo":
        parts = [[text(3 * pair + part, 96) for part in range(3)] for pair in range(8 * steps)]
        rows = [{"prompt": f"{p}\n", "chosen": c, "rejected": r} for p, c, r in parts]
        return Work("DPO, prompt and answers of 96 tokens each, 8 pairs a step", rows, 8, ours | theirs(8), is_dpo=True)
    length = 2048 if name == "memory" else 4096
    rows = chats([{"question": text(0, length // 4), "answer": text(9, length * 3 // 4 - 45)}], [])
    contenders = {
        "llmft": {"overrides": [*options.set, "device_train_microbatch_size=1"]},
        "TRL": {"microbatch": 1, "gradient_checkpointing": False},
        "llmft, recompute": {
            "overrides": [*options.set, "device_train_microbatch_size=1", "activation_checkpointing=true"]
        },
        "TRL, recompute": {"microbatch": 1, "gradient_checkpointing": True},
    }
    return Work(f"One example of about {length:,} tokens a microbatch", rows, 1, contenders, length)


@cache
def load_tokenizer(model: str):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def run_llmft(job: dict) -> dict:
    import llmft

    if not job.get("fused_lora", True):
        from llmft.model.fused_lora import FusedLora

        del FusedLora.forward
    rows = job["rows"]
    if not job["is_dpo"]:
        rows = [{"messages": row["prompt"] + row["completion"]} for row in rows]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": {"pretrained_model_name_or_path": job["model"], "lora": {"args": LORA}},
        "train_loader": {"dataset": {"path": "rows.jsonl", "shuffle": False, "chat": not job["is_dpo"]}},
        "objective": {"name": "dpo" if job["is_dpo"] else "sft"},
        "max_seq_len": job["max_seq_len"],
        "global_train_batch_size": job["step_size"],
        "optimizer": {"lr": LR},
        "algorithms": {"gradient_clipping": {"clipping_threshold": 1.0}},
        "precision": "amp_bf16" if job["bf16"] else "fp32",
        "save_folder": "run",
    }
    Path("recipe.yaml").write_text(json.dumps(recipe))
    printed = sys.stdout = TimedLines()
    llmft.train(llmft.load_recipe("recipe.yaml", job["overrides"]), nproc=1)
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    ends = [at for at, line in printed.lines if line.startswith("step ")]
    began = next((at for at, line in printed.lines if line.startswith("Scoring")), ends[0] - lines[0]["step_seconds"])
    return {"began": began, "ends": ends, "loss": lines[0]["loss"], "tokens": [line["tokens"] for line in lines]}


class TimedLines:
    """Stands in for standard output, so that llmft's steps are timed by the same clock as TRL's."""

    def __init__(self) -> None:
        self.lines: list[tuple[float, str]] = []

    def write(self, text: str) -> None:
        self.lines.append((time.time(), text))

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False


def run_trl(job: dict) -> dict:
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback

    times = {"ends": []}

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            times.setdefault("began", time.time())

        def on_log(self, args, state, control, logs, **kwargs):  # logging reads the loss, so the device has finished
            times["ends"] += [time.time()] * ("loss" in logs)

    settings = {
        "per_device_train_batch_size": job["microbatch"],
        "gradient_accumulation_steps": job["step_size"] // job["microbatch"],
        "max_length": job["max_seq_len"],
        "num_train_epochs": 1,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "bf16": job["bf16"],
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        **{key: job[key] for key in ("gradient_checkpointing",) if key in job},
    }
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.bfloat16 if job["bf16"] else torch.float32)
    trainer_class, config = (trl.DPOTrainer, trl.DPOConfig) if job["is_dpo"] else (trl.SFTTrainer, trl.SFTConfig)
    rows = job["rows"] if job["is_dpo"] else [tokenised(row, load_tokenizer(job["model"])) for row in job["rows"]]
    trainer = trainer_class(
        model,
        args=config("trl", **settings),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **LORA),
        callbacks=[Clock()],
    )
    trainer.train()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    seen = [0, *(int(line["num_tokens"]) for line in lines)]
    return {**times, "loss": lines[0]["loss"], "tokens": [b - a for a, b in pairwise(seen)]}


def tokenised(row: dict, tokenizer) -> dict:
    """TRL's own mask also trains the newline after the end-of-turn token; this gives it llmft's targets."""
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
    last = max(index for index, token in enumerate(ids) if token == tokenizer.eos_token_id)
    return {"input_ids": ids, "labels": [t if len(prompt) <= i <= last else -100 for i, t in enumerate(ids)]}


def best_product_rate(job: dict) -> dict:
    """Operations a second, in the fastest kernel that either side has."""
    import torch

    from llmft.model.kernels import linear

    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 2048)
    left, right = torch.randn(2, size, size, device=device, dtype=torch.bfloat16 if job["bf16"] else torch.float32)
    seconds = []
    for multiply in [torch.nn.functional.linear, linear] * 8:
        started = time.perf_counter()
        multiply(left, right)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return {"rate": 2 * size**3 / min(seconds)}


def child(job_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    result = globals()[job["function"]](job)
    import torch

    from llmft.device import peak_memory

    result["peak"] = peak_memory(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    Path("result.json").write_text(json.dumps(result))


def in_fresh_process(job: dict) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job))
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        environment = {
            **os.environ,
            "LLMFT_CACHE": folder,
            "CUDA_VISIBLE_DEVICES": first_gpu,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        started = time.time()
        command = [sys.executable, os.path.abspath(__file__), "--child", "job.json"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{job['function']} failed:\n{done.stderr[-3000:]}")
        return {"started": started, **json.loads(Path(folder, "result.json").read_text())}


def operations_per_token(model: str) -> int:
    """What a plain LoRA loop spends in the frozen matrices: one product forward and one backward."""
    from transformers import AutoConfig

    from llmft.model.skeleton import meta_model

    built = meta_model(AutoConfig.from_pretrained(model), False)
    return 4 * sum(layer.weight.numel() for layer in built.modules() if hasattr(layer, "in_features"))


def summarised(runs: list[dict], work: Work) -> dict:
    seconds = [[end - start for start, end in pairwise([run["began"], *run["ends"]])] for run in runs]
    shortest = list(map(min, zip(*seconds, strict=True)))
    skipped = 0 if work.is_dpo or len(shortest) == 1 else 1
    return runs[0] | {
        "speed": sum(runs[0]["tokens"][skipped:]) / sum(shortest[skipped:]),
        "peak": max(run["peak"] for run in runs),
        "to_first_step": min(run["ends"][0] - run["started"] for run in runs),
    }


def compare(work: Work, shared: dict, rounds: int, rate_per_token: float) -> None:
    runs = {name: [] for name in work.contenders}
    for _, (name, settings) in product(range(rounds), work.contenders.items()):
        if len(runs[name]) == settings.get("rounds"):
            continue
        job = {**shared, **settings, **vars(work), "function": "run_llmft" if name.startswith("llmft") else "run_trl"}
        job["rows"] = work.rows[: settings.get("steps", len(work.rows)) * work.step_size]
        runs[name].append(in_fresh_process(job))
        print(f"{name}: {summarised(runs[name][-1:], work)['speed']:,.0f} tokens/s", file=sys.stderr)
    results = {name: summarised(own, work) for name, own in runs.items()}
    fastest = max(result["speed"] for name, result in results.items() if name.startswith("TRL"))
    print(f"\n### {work.title}\n")
    print("| | Tokens/s | Against TRL's fastest | Peak GiB | Seconds to step 1 | Share of matmul rate | First loss |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, r in results.items():
        speeds = f"{r['speed']:,.0f} | {r['speed'] / fastest:.2f}x"
        costs = f"{r['peak'] / 2**30:.2f} | {r['to_first_step']:.0f}"
        print(f"| {name} | {speeds} | {costs} | {r['speed'] / rate_per_token:.0%} | {r['loss']:.5f} |", flush=True)
    ours, tolerance = results["llmft"], 2e-2 if shared["bf16"] else 1e-4
    for name, result in results.items():
        if (
            result["tokens"] != ours["tokens"][: len(result["tokens"])]
            or abs(result["loss"] / ours["loss"] - 1) > tolerance
        ):
            sys.exit(
                f"{name} did not do the same work: tokens {result['tokens']} against {ours['tokens']}, or its loss"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--bf16", action="store_true", help="the default is fp32")
    parser.add_argument(
        "--trl-microbatches", type=int, nargs="+", default=[1], help="1 is the fastest on a CPU; on a GPU, try 4 8 16"
    )
    parser.add_argument("--compile", action="store_true", help="add a row with compile: true")
    parser.add_argument("--ablations", action="store_true", help="add rows with single speed-ups switched off")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for llmft")
    options = parser.parse_args()
    options.model = os.path.abspath(options.model) if os.path.isdir(options.model) else options.model
    data = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    shared = {"model": options.model, "bf16": options.bf16}
    rate = in_fresh_process({**shared, "function": "best_product_rate"})["rate"]
    print(f"Best matrix-multiply rate: {rate / 1e9:,.0f} GFLOP/s")
    for name in options.work:
        compare(make_work(name, data, options), shared, options.rounds, rate / operations_per_token(options.model))


if __name__ == "__main__":
    child(sys.argv[2]) if sys.argv[1:2] == ["--child"] else main()
