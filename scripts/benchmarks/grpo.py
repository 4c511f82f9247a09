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
from benchmarks.hardware import has_gpu
from benchmarks.trainers import LORA, LR
from benchmarks.workloads import DATA_STEPS, read_questions

_PROMPTS, _GROUP, _NEW_TOKENS = 2, 8, 64


def _length(completions: list, **others: object) -> list[float]:
    """It differs within a group, so that every sample has a gradient."""
    return [float(len(completion[0]["content"])) for completion in completions]


@dataclass(frozen=True)
class _Work:
    """Each trainer returns the seconds and the mean sample length of each step."""

    model: str
    bf16: bool
    rows: list[dict]

    def llmft(self, overrides: list[str]) -> list[tuple[float, float]]:
        import llmft

        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        sampling = {"samples_per_prompt": _GROUP, "max_new_tokens": _NEW_TOKENS}
        recipe = {
            "model": {"pretrained_model_name_or_path": self.model, "lora": {"args": LORA}},
            "objective": {"name": "grpo", "rewards": f"{__name__}:_length", **sampling},
            "train_loader": {"dataset": {"path": "rows.jsonl", "shuffle": False}},
            "global_train_batch_size": _PROMPTS,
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
            gradient_accumulation_steps=_PROMPTS * _GROUP // microbatch,
            num_generations=_GROUP,
            max_completion_length=_NEW_TOKENS,
            num_train_epochs=1,
            shuffle_dataset=False,
            learning_rate=LR,
            gradient_checkpointing=False,
            bf16=self.bf16,
            use_cpu=not has_gpu(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype, use_kernels=False)
        lora, data = LoraConfig(task_type="CAUSAL_LM", **LORA), Dataset.from_list(self.rows)
        GRPOTrainer(model, _length, config, train_dataset=data, peft_config=lora, callbacks=[Clock()]).train()
        return [(end - start, length) for (start, end), length in zip(pairwise(ends), lengths, strict=True)]


def compare_grpo(options: Namespace) -> None:
    from transformers import AutoTokenizer

    tokenizer, count = AutoTokenizer.from_pretrained(options.model), _PROMPTS * (options.steps or DATA_STEPS)
    prompts = [[{"role": "user", "content": row["question"]}] for row in read_questions(options.data)[: 20 * count]]
    sizes = [len(tokenizer.apply_chat_template(own, add_generation_prompt=True)["input_ids"]) for own in prompts]
    chosen = [index for index, size in enumerate(sizes) if size >= _NEW_TOKENS][:count]
    work = _Work(options.model, options.bf16, [{"prompt": prompts[index]} for index in chosen])
    contenders = {"llmft": (work.llmft, options.set)}
    if not options.no_trl:
        contenders |= {f"TRL, microbatch {size}": (work.trl, size) for size in options.trl_microbatches}

    mean_prompt = sum(sizes[index] for index in chosen[_PROMPTS:]) / len(chosen[_PROMPTS:])
    print(f"GRPO: {_PROMPTS} prompts of {mean_prompt:.0f} tokens a step, {_GROUP} samples of up to {_NEW_TOKENS} each")
    rounds = [[in_fresh_process(*call)[1:] for call in contenders.values()] for _ in range(options.rounds)]
    ours = None
    for name, own in zip(contenders, zip(*rounds, strict=True), strict=True):
        best = [min(step) for step in zip(*own, strict=True)]
        seconds, length = (sum(column) / len(best) for column in zip(*best, strict=True))
        ours = ours or seconds
        print(f"  {name:<20}{seconds:>7.1f} s a step  {seconds / ours:>4.1f}x  samples of {length:.1f} tokens")
