"""Training on images against TRL, with each contender's frozen tower and LoRA on the language model."""

import json
import time
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from benchmarks.fresh_process import in_fresh_process
from benchmarks.trainers import LORA, LR, ConsoleClock, trl_arguments

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ROWS_PER_STEP = 4
_PROCESSOR = {"do_image_splitting": False}
_QUESTIONS = ["What does it show?", "Which colour is commonest?", "Is there any writing in it?", "How sharp is it?"]
_ANSWERS = ["It shows patches of many colours, and nothing else.", "There is no way to tell from this picture."]


@dataclass(frozen=True)
class _Work:
    """Each trainer returns the seconds that a row takes, in each epoch that it runs."""

    model: str
    bf16: bool
    steps: int
    questions: int = 1
    is_dpo: bool = False

    def _rows(self, steps: int, first_image: int = 0) -> list[dict]:
        """No step has an image twice, as is usual in a large shuffled data set."""
        import numpy as np
        from PIL import Image

        count = max(steps * _ROWS_PER_STEP // self.questions, _ROWS_PER_STEP)
        rows = []
        for index in range(steps * _ROWS_PER_STEP):
            number = first_image + index % count
            patches = np.random.default_rng(number).integers(0, 256, (12, 16, 3), np.uint8)
            Image.fromarray(patches).resize((640, 480)).save(f"{number}.jpg")
            prompt = [{"role": "user", "content": _QUESTIONS[index // count % len(_QUESTIONS)]}]
            answers = [[{"role": "assistant", "content": text}] for text in _ANSWERS]
            sides = dict(zip(("chosen", "rejected") if self.is_dpo else ("completion",), answers, strict=False))
            rows.append({"prompt": prompt, **sides, "images": [f"{number}.jpg"]})
        return rows

    def llmft(self, overrides: list[str], epochs: int) -> list[float]:
        self._train_llmft(self._rows(1, first_image=10_000), overrides, 1)  # this compiles the kernels
        return self._train_llmft(self._rows(self.steps), overrides, epochs)

    def _train_llmft(self, rows: list[dict], overrides: list[str], epochs: int) -> list[float]:
        import llmft

        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        recipe = {
            "model": {"pretrained_model_name_or_path": self.model, "lora": {"args": LORA}},
            "objective": {"name": "dpo" if self.is_dpo else "sft"},
            "train_loader": {"dataset": {"path": "rows.jsonl", "shuffle": False}},
            "global_train_batch_size": _ROWS_PER_STEP,
            "max_duration": f"{epochs}ep",
            "optimizer": {"lr": LR},
            "precision": "amp_bf16" if self.bf16 else "fp32",
            "save_folder": f"run{len(rows)}",
        }
        recipe["model"]["processor_kwargs"] = _PROCESSOR
        Path("recipe.yaml").write_text(json.dumps(recipe))
        with redirect_stdout(ConsoleClock(lambda: None)) as clock:
            llmft.train(llmft.load_recipe("recipe.yaml", overrides), nproc=1)
        first = json.loads(Path(recipe["save_folder"], "metrics.jsonl").read_text().splitlines()[0])
        steps = len(rows) // _ROWS_PER_STEP
        ends = [clock.scoring_began or clock.step_ends[0] - first["step_seconds"], *clock.step_ends[steps - 1 :: steps]]
        return [(ends[epoch + 1] - ends[epoch]) / len(rows) for epoch in range(epochs)]

    def trl(self, microbatch: int) -> list[float]:
        """Every row costs TRL the same in every epoch, so it runs one step to warm up and two to be timed."""
        import datasets
        import torch
        import trl
        from peft import LoraConfig
        from transformers import AutoModelForMultimodalLM, AutoProcessor, TrainerCallback

        ends = []

        class Clock(TrainerCallback):
            def on_log(self, args, state, control, logs, **kwargs):
                if "loss" in logs:
                    ends.append(time.time())

        config_class, trainer_class = (
            (trl.DPOConfig, trl.DPOTrainer) if self.is_dpo else (trl.SFTConfig, trl.SFTTrainer)
        )
        config = config_class(
            "run",
            per_device_train_batch_size=microbatch,
            gradient_accumulation_steps=_ROWS_PER_STEP // microbatch,
            max_length=None,
            **trl_arguments(self.bf16),
        )
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        data = datasets.Dataset.from_list(self._rows(3)).cast_column("images", datasets.List(datasets.Image()))
        trainer_class(
            AutoModelForMultimodalLM.from_pretrained(self.model, dtype=dtype),
            args=config,
            train_dataset=data,
            processing_class=AutoProcessor.from_pretrained(self.model, **_PROCESSOR),
            peft_config=LoraConfig(**LORA | {"target_modules": r".*(text|language)_model.*_proj"}),
            callbacks=[Clock()],
        ).train()
        return [(ends[-1] - ends[0]) / (2 * _ROWS_PER_STEP)]


def compare_images(options: Namespace) -> None:
    steps = options.steps or 4
    print(f"Images: seconds a row on {options.images}, with {_ROWS_PER_STEP} rows a step")

    def best(function, *arguments) -> list[float]:
        rounds = [in_fresh_process(function, *arguments) for _ in range(options.rounds)]
        return list(map(min, zip(*rounds, strict=True)))

    def of_trl(work: _Work) -> float | None:
        return None if options.no_trl else min(best(work.trl, size)[0] for size in options.trl_microbatches)

    def show(name: str, ours: float, theirs: float | None) -> None:
        against = f"  TRL {theirs:5.2f}  {theirs / ours:4.1f}x" if theirs else ""
        print(f"  {name:<30}llmft {ours:5.2f}{against}", flush=True)

    sft = _Work(options.images, options.bf16, steps)
    trl_on_sft = of_trl(sft)
    for name, seconds in zip(("First epoch", "Later epochs"), best(sft.llmft, options.set, 2), strict=True):
        show(name, seconds, trl_on_sft)
    several = _Work(options.images, options.bf16, steps, questions=4)
    show("Four questions for each image", best(several.llmft, options.set, 1)[0], trl_on_sft)
    dpo = _Work(options.images, options.bf16, steps, is_dpo=True)
    show("DPO, first epoch", best(dpo.llmft, options.set, 1)[0], of_trl(dpo))
