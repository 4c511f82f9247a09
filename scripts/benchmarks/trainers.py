"""The contenders: llmft and TRL, each set up to train the same job. Run them with `in_fresh_process`."""

import io
import json
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Literal

from benchmarks.hardware import has_gpu

LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": "all-linear"}
LR = 1e-4


@dataclass(frozen=True)
class Job:
    """One pass over `rows`, in order.

    A `chat` row has the message lists `prompt` and `completion`, a `dpo` row the strings `prompt`, `chosen` and
    `rejected`, a `reward` row those as message lists, and a `text` row has `text` and its `input_ids`.
    """

    model: str
    bf16: bool
    kind: Literal["chat", "dpo", "reward", "text"]
    rows: list[dict]
    rows_per_step: int
    max_seq_len: int = 2048


@dataclass(frozen=True)
class Run:
    """What one training run measured. Times are those of `time.time()`, which compare across processes."""

    training_began: float
    step_ends: list[float]
    step_tokens: list[int]
    first_loss: float
    peak_bytes: int


@dataclass(frozen=True)
class Llmft:
    overrides: list[str]
    fused_lora: bool = True

    def why_unavailable(self) -> str | None:
        return None

    def train(self, job: Job, after_step: Callable[[], None] = lambda: None) -> Run:
        import llmft

        if not self.fused_lora:
            from llmft.model.adapters.fused_lora import FusedLora

            del FusedLora.forward  # which leaves the one that it inherits from PEFT
        Path("rows.jsonl").write_text("".join(json.dumps(_llmft_row(row, job.kind)) + "\n" for row in job.rows))
        # Truncating is what TRL does.
        dataset = {
            "path": "rows.jsonl",
            "shuffle": False,
            "chat": job.kind in ("chat", "reward"),
            "overlong": "truncate",
        }
        recipe = {
            "model": {"pretrained_model_name_or_path": job.model, "lora": {"args": LORA}},
            "train_loader": {"dataset": dataset},
            "objective": {"name": job.kind if job.kind in ("dpo", "reward") else "sft"},
            "max_seq_len": job.max_seq_len,
            "global_train_batch_size": job.rows_per_step,
            "optimizer": {"lr": LR},
            "algorithms": {"gradient_clipping": {"clipping_threshold": 1.0}},
            "precision": "amp_bf16" if job.bf16 else "fp32",
            "save_folder": "run",
        }
        Path("recipe.yaml").write_text(json.dumps(recipe))
        with redirect_stdout(ConsoleClock(after_step)) as clock:
            llmft.train(llmft.load_recipe("recipe.yaml", self.overrides), nproc=1)
        steps = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
        began = clock.scoring_began or clock.step_ends[0] - steps[0]["step_seconds"]
        # llmft counts the placeholder at which a reward model's head runs.
        tokens = [step["tokens"] - (step["target_tokens"] if job.kind == "reward" else 0) for step in steps]
        return Run(began, clock.step_ends, tokens, steps[0]["loss"], _peak_bytes())


class ConsoleClock(io.TextIOBase):
    """Stands in for standard output, so that llmft's steps are timed by the same clock as TRL's."""

    def __init__(self, after_step: Callable[[], None]) -> None:
        self.scoring_began: float | None = None  # DPO scores the reference model before its first step
        self.step_ends: list[float] = []
        self._after_step = after_step

    def write(self, text: str) -> int:
        if text.startswith("Scoring") and self.scoring_began is None:
            self.scoring_began = time.time()
        elif text.startswith("step "):
            self.step_ends.append(time.time())
            self._after_step()
        return len(text)


def _llmft_row(row: dict, kind: str) -> dict:
    if kind == "chat":
        return {"messages": row["prompt"] + row["completion"]}
    if kind == "text":
        return {"text": row["text"]}
    return row


@dataclass(frozen=True)
class Trl:
    microbatch: int
    gradient_checkpointing: bool | None = False
    """None leaves it at TRL's default."""
    liger: bool = False
    """Liger's RMSNorm, RoPE and SwiGLU. TRL keeps its own chunked head, and so its loss and its count of tokens."""
    lr: float = LR
    rank: int = LORA["r"]

    def why_unavailable(self) -> str | None:
        if self.liger and not has_gpu():
            return "Liger needs a GPU"
        if self.liger and find_spec("liger_kernel") is None:
            return "liger-kernel is not installed"
        return None

    def train(self, job: Job) -> Run:
        import torch
        import trl
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback

        step_starts, step_ends = [], []

        class Clock(TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                step_starts.append(time.time())

            def on_log(self, args, state, control, logs, **kwargs):
                if "loss" in logs:  # logging has read the loss, so the device has finished the step
                    step_ends.append(time.time())

        settings = {
            "per_device_train_batch_size": self.microbatch,
            "gradient_accumulation_steps": job.rows_per_step // self.microbatch,
            "max_length": job.max_seq_len,
            "num_train_epochs": 1,
            "learning_rate": self.lr,
            "lr_scheduler_type": "constant",
            "train_sampling_strategy": "sequential",
            "bf16": job.bf16,
            "use_cpu": not has_gpu(),
            "use_liger_kernel": self.liger,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
        }
        if self.gradient_checkpointing is not None:
            settings["gradient_checkpointing"] = self.gradient_checkpointing
        dtype = torch.bfloat16 if job.bf16 else torch.float32
        is_reward = job.kind == "reward"
        model_class = AutoModelForSequenceClassification if is_reward else AutoModelForCausalLM
        model = model_class.from_pretrained(job.model, dtype=dtype, use_kernels=False)
        by_kind = {"dpo": (trl.DPOTrainer, trl.DPOConfig), "reward": (trl.RewardTrainer, trl.RewardConfig)}
        trainer_class, config_class = by_kind.get(job.kind, (trl.SFTTrainer, trl.SFTConfig))
        trainer = trainer_class(
            model,
            args=config_class("run", **settings),
            train_dataset=Dataset.from_list(_trl_rows(job)),
            peft_config=LoraConfig(task_type="SEQ_CLS" if is_reward else "CAUSAL_LM", **LORA | {"r": self.rank}),
            callbacks=[Clock()],
        )
        trainer.train()
        steps = [line for line in trainer.state.log_history if "loss" in line]
        running_totals = [0, *(int(step["num_tokens"]) for step in steps)]
        step_tokens = [after - before for before, after in pairwise(running_totals)]
        return Run(step_starts[0], step_ends, step_tokens, steps[0]["loss"], _peak_bytes())


def _trl_rows(job: Job) -> list[dict]:
    from transformers import AutoTokenizer

    if job.kind == "chat":
        tokenizer = AutoTokenizer.from_pretrained(job.model)
        return [_tokenized_chat(row, tokenizer) for row in job.rows]
    if job.kind == "text":
        return [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in job.rows]
    return job.rows


def _tokenized_chat(row: dict, tokenizer) -> dict:
    """TRL's own mask also trains the newline after the end-of-turn token; this gives it llmft's targets."""
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
    last = max(index for index, token in enumerate(ids) if token == tokenizer.eos_token_id)
    labels = [token if len(prompt) <= index <= last else -100 for index, token in enumerate(ids)]
    return {"input_ids": ids, "labels": labels}


def _peak_bytes() -> int:
    import torch

    from llmft.distributed.device import peak_memory

    return peak_memory(torch.device("cuda" if has_gpu() else "cpu"))


def trl_arguments(bf16: bool) -> dict[str, object]:
    """One epoch that logs each step, and spends no time on recomputing, saving or reporting."""
    return {
        "num_train_epochs": 1,
        "learning_rate": LR,
        "gradient_checkpointing": False,
        "bf16": bf16,
        "use_cpu": not has_gpu(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
