"""A whole GRPO step, sampling included, against TRL's with its in-process sampler."""

import io
import json
import time
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.fresh_process import in_fresh_process
from benchmarks.random_llama import model_folder, random_rows
from benchmarks.trainers import LORA, LR, trl_arguments
from benchmarks.workloads import DATA_STEPS, random_shape, read_questions

_GROUP = 8
_PROMPT_TOKENS = 200  # of a random prompt


def _reward(completion_ids: list[list[int]], **others: object) -> list[float]:
    """It differs within a group, so that every sample has a gradient."""
    return [float(sum(ids) % 1000) for ids in completion_ids]


@dataclass(frozen=True)
class _Work:
    """Each trainer returns the seconds and the mean sample length of each step."""

    model: str
    bf16: bool
    rows: list[dict]
    prompts_per_step: int
    prompt_tokens: float
    new_tokens: int

    def llmft(self, overrides: list[str]) -> list[tuple[float, float]]:
        import llmft

        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        sampling = {"samples_per_prompt": _GROUP, "max_new_tokens": self.new_tokens}
        recipe = {
            "model": {"pretrained_model_name_or_path": self.model, "lora": {"args": LORA}},
            "objective": {"name": "grpo", "rewards": f"{__name__}:_reward", **sampling},
            "train_loader": {"dataset": {"path": "rows.jsonl", "shuffle": False}},
            "global_train_batch_size": self.prompts_per_step,
            "optimizer": {"lr": LR},
            "precision": "amp_bf16" if self.bf16 else "fp32",
            "save_folder": "run",
        }
        Path("recipe.yaml").write_text(json.dumps(recipe))
        with redirect_stdout(io.StringIO()):
            llmft.train(llmft.load_recipe("recipe.yaml", overrides), nproc=1)
        lines = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
        return [(line["step_seconds"], line["sample_tokens"]) for line in lines]

    def trl(self, microbatch: int) -> list[tuple[float, float]]:
        import torch
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import AutoModelForCausalLM, TrainerCallback
        from trl import GRPOConfig, GRPOTrainer

        ends, lengths = [time.time()], []

        class Clock(TrainerCallback):
            def on_log(self, args, state, control, logs, **kwargs):
                if "loss" in logs:
                    ends.append(time.time())
                    lengths.append(logs["completions/mean_length"])

        config = GRPOConfig(
            "run",
            per_device_train_batch_size=microbatch,
            gradient_accumulation_steps=self.prompts_per_step * _GROUP // microbatch,
            num_generations=_GROUP,
            max_completion_length=self.new_tokens,
            shuffle_dataset=False,
            **trl_arguments(self.bf16),
        )
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype, use_kernels=False)
        lora, data = LoraConfig(task_type="CAUSAL_LM", **LORA), Dataset.from_list(self.rows)
        GRPOTrainer(model, _reward, config, train_dataset=data, peft_config=lora, callbacks=[Clock()]).train()
        return [(end - start, length) for (start, end), length in zip(pairwise(ends), lengths, strict=True)]


def _work_on_data(options: Namespace) -> _Work:
    from transformers import AutoTokenizer

    prompts_per_step, new_tokens = 2, 64
    tokenizer, count = AutoTokenizer.from_pretrained(options.model), prompts_per_step * (options.steps or DATA_STEPS)
    prompts = [[{"role": "user", "content": row["question"]}] for row in read_questions(options.data)[: 20 * count]]
    sizes = [len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]) for chat in prompts]
    chosen = [index for index, size in enumerate(sizes) if size >= new_tokens][:count]
    timed = [sizes[index] for index in chosen[prompts_per_step:]]
    if not timed:
        raise SystemExit(f"--grpo needs two steps or more, and questions of at least {new_tokens} tokens in --data.")
    rows = [{"prompt": prompts[index]} for index in chosen]
    return _Work(options.model, options.bf16, rows, prompts_per_step, sum(timed) / len(timed), new_tokens)


def _random_work(options: Namespace) -> _Work:
    shape = random_shape(options.work[0], options.tiny)
    prompts_per_step, length, new_tokens = (2, 16, 8) if options.tiny else (8, _PROMPT_TOKENS, 256)
    rows = random_rows(
        prompts_per_step * (options.steps or DATA_STEPS), range(length + 1, length + 2), shape["vocab_size"]
    )
    model = str(model_folder(options.folder, shape))
    return _Work(model, True, [{"prompt": row["text"]} for row in rows], prompts_per_step, length, new_tokens)


def compare_grpo(options: Namespace) -> None:
    work = _work_on_data(options) if options.data else _random_work(options)
    contenders = {"llmft": (work.llmft, options.set)}
    if not options.no_trl:
        contenders |= {f"TRL, microbatch {size}": (work.trl, size) for size in options.trl_microbatches}

    prompts = f"{work.prompts_per_step} prompts of {work.prompt_tokens:.0f} tokens a step"
    print(f"GRPO: {prompts}, {_GROUP} samples of up to {work.new_tokens} each")
    rounds = [[in_fresh_process(*call)[1:] for call in contenders.values()] for _ in range(options.rounds)]
    ours = None
    for name, own in zip(contenders, zip(*rounds, strict=True), strict=True):
        best = [min(step) for step in zip(*own, strict=True)]
        seconds, length = (sum(column) / len(best) for column in zip(*best, strict=True))
        ours = ours or seconds
        print(f"  {name:<20}{seconds:>7.2f} s a step  {seconds / ours:>4.1f}x  samples of {length:.1f} tokens")
