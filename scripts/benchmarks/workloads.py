"""What is trained, and by which contenders."""

import json
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from benchmarks import random_llama
from benchmarks.trainers import Job, Llmft, Trl

DATA_WORKLOADS = ("chat", "few-shot", "dpo", "reward", "memory", "memory-4096")
DATA_STEPS = 3
LLAMA_WORKLOAD = "llama-8b"
SMALL_WORKLOAD = "qwen-1.5b"
LLAMA_STEPS = 10
# The first step compiles kernels. The second is the first with the optimizer's state, so the allocator still grows.
LLAMA_WARMUP_STEPS = 3


@dataclass(frozen=True)
class RandomWork:
    """A Llama with a real model's sizes and random weights, and the rows that it trains on."""

    model: str
    shape: dict
    rows_per_step: int
    lengths: range


RANDOM_WORKLOADS = {
    LLAMA_WORKLOAD: RandomWork("Llama 3 8B", random_llama.LLAMA_3_8B, 4, range(4096, 4097)),
    SMALL_WORKLOAD: RandomWork("Qwen2.5-1.5B", random_llama.QWEN_2_5_1_5B, 8, range(100, 501)),
}


@dataclass(frozen=True)
class Contender:
    """A row of the table. The limits are for one that is too slow to run in full."""

    name: str
    trainer: Llmft | Trl
    max_steps: int | None = None
    max_rounds: int | None = None


@dataclass(frozen=True)
class Workload:
    title: str
    job: Job
    contenders: list[Contender]
    """llmft with its default settings comes first."""
    warmup_steps: int
    """The first steps, which are left out of the speed."""
    loss_tolerance: float
    """The relative difference between first losses that still counts as the same work."""


def make_workload(name: str, options: Namespace) -> Workload:
    return _random_workload(name, options) if name in RANDOM_WORKLOADS else _data_workload(name, options)


def random_shape(name: str, tiny: bool) -> dict:
    return random_llama.TINY_LLAMA if tiny else RANDOM_WORKLOADS[name].shape


def _random_workload(name: str, options: Namespace) -> Workload:
    work, shape = RANDOM_WORKLOADS[name], random_shape(name, options.tiny)
    size, lengths = work.rows_per_step, work.lengths
    if options.tiny:
        longest = random_llama.TINY_ROW_TOKENS
        lengths = range(longest * lengths[0] // lengths[-1], longest + 1)
    rows = random_llama.random_rows(size * (options.steps or LLAMA_STEPS), lengths, shape["vocab_size"])
    model = str(random_llama.model_folder(options.folder, shape))
    job = Job(model, bf16=True, kind="text", rows=rows, rows_per_step=size, max_seq_len=lengths[-1])
    contenders = [
        *_llmft_contenders(options, shares_prefixes=False),
        *_trl_contenders(options, size),
        *_trl_contenders(options, size, liger=True),
    ]
    model_name = "A tiny Llama" if options.tiny else f"{work.model}'s shape"
    tokens = " to ".join(f"{length:,}" for length in sorted({lengths[0], lengths[-1]}))
    title = f"{model_name} with random weights, bf16, rows of {tokens} tokens, {size} a step"
    # Any random model has nearly the same loss on any random rows, so bf16's usual 2% would let everything pass.
    return Workload(title, job, contenders, LLAMA_WARMUP_STEPS, loss_tolerance=1e-3)


def _data_workload(name: str, options: Namespace) -> Workload:
    from transformers import AutoTokenizer

    data = read_questions(options.data)
    steps, tokenizer = options.steps or DATA_STEPS, AutoTokenizer.from_pretrained(options.model)
    tolerance = 2e-2 if options.bf16 else 1e-4

    def text(first_row: int, tokens: int) -> str:
        joined = " ".join(f"{row['question']} {row['answer']}" for row in data[first_row : first_row + 80])
        return tokenizer.decode(tokenizer(joined, verbose=False).input_ids[:tokens]).strip()

    def speed_workload(title: str, kind: str, rows: list[dict], rows_per_step: int) -> Workload:
        # llmft scores DPO's reference before the first step and TRL inside each, so no step of DPO can be left out.
        is_dpo = kind == "dpo"
        contenders = [
            *_llmft_contenders(options, may_compile=not is_dpo),  # its timing would include the compilation
            *_trl_contenders(options, rows_per_step),
            Contender("TRL, defaults", Trl(microbatch=8, gradient_checkpointing=None), max_steps=2, max_rounds=1),
        ]
        model = _with_a_score_head(options, tokenizer) if kind == "reward" else options.model
        job = Job(model, options.bf16, kind, rows, rows_per_step)
        return Workload(title, job, contenders, warmup_steps=0 if is_dpo else 1, loss_tolerance=tolerance)

    if name == "chat":
        return speed_workload("Chats, 16 a step", "chat", chats(data[: 16 * steps]), 16)
    if name == "few-shot":
        worked = "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in data[:3])
        rows = chats(data[3 : 3 + 8 * steps], system=f"Solve the problem as in these examples.\n\n{worked}")
        return speed_workload("Chats with three worked examples as the system prompt, 8 a step", "chat", rows, 8)
    if name in ("dpo", "reward"):
        pairs = [[text(3 * pair + part, 96) for part in range(3)] for pair in range(8 * steps)]
        rows = [{"prompt": f"{prompt}\n", "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in pairs]
        if name == "reward":
            roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
            rows = [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in rows]
        title = "DPO" if name == "dpo" else "A reward model"
        return speed_workload(f"{title}, prompt and answers of 96 tokens each, 8 pairs a step", name, rows, 8)

    length = 2048 if name == "memory" else 4096
    rows = chats([{"question": text(0, length // 4), "answer": text(9, length * 3 // 4 - 45)}])
    one_at_a_time = [*options.set, "device_train_microbatch_size=1"]
    contenders = [
        Contender("llmft", Llmft(one_at_a_time)),
        Contender("TRL", Trl(microbatch=1)),
        Contender("llmft, recompute", Llmft([*one_at_a_time, "activation_checkpointing=true"])),
        Contender("TRL, recompute", Trl(microbatch=1, gradient_checkpointing=True)),
    ]
    job = Job(options.model, options.bf16, "chat", rows, rows_per_step=1, max_seq_len=length)
    title = f"One example of about {length:,} tokens a microbatch"
    return Workload(title, job, contenders, warmup_steps=0, loss_tolerance=tolerance)


def _with_a_score_head(options: Namespace, tokenizer) -> str:
    """Saves the model with a random head, so that both trainers start from the same one, and have the same loss."""
    import torch
    from transformers import AutoModelForSequenceClassification

    folder = Path(options.folder, "reward-model").absolute()
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def read_questions(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def chats(data: list[dict], system: str | None = None) -> list[dict]:
    opening = [{"role": "system", "content": system}] if system else []
    return [
        {
            "prompt": [*opening, {"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in data
    ]


def _llmft_contenders(options: Namespace, may_compile: bool = True, shares_prefixes: bool = True) -> list[Contender]:
    contenders = [Contender("llmft", Llmft(options.set))]
    if options.compile and may_compile:
        contenders.append(Contender("llmft, compile", Llmft([*options.set, "compile=true"])))
    if options.ablations:
        if shares_prefixes:
            contenders.append(Contender("llmft, share_prefixes: false", Llmft([*options.set, "share_prefixes=false"])))
        contenders.append(Contender("llmft, kernels: portable", Llmft([*options.set, "kernels=portable"])))
        contenders.append(Contender("llmft, PEFT's own LoRA layer", Llmft(options.set, fused_lora=False)))
    return contenders


def _trl_contenders(options: Namespace, rows_per_step: int, liger: bool = False) -> list[Contender]:
    name = "TRL with Liger" if liger else "TRL"
    sizes = sorted({min(size, rows_per_step) for size in options.trl_microbatches})
    return [Contender(f"{name}, microbatch {size}", Trl(size, liger=liger)) for size in sizes]
