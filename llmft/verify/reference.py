"""A plain one-process transformers + PEFT loop, one example at a time.

It imports nothing from llmft, so that no fault of the trainer's can be repeated here.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

LR = 1e-3  # a larger one lets a random model amplify rounding from step to step
EPS = 1e-3  # with Adam's default, a gradient that is only rounding would move a weight by the whole learning rate
CLIP = 1.0


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    answer: list[int]
    rejected: list[int]


@dataclass(frozen=True)
class Trajectory:
    losses: list[float]
    norms: list[float]
    weights: dict[str, Tensor]


def load(model_folder: Path, adapter_folder: Path | None, is_quantized: bool, trust_remote_code: bool) -> Any:
    model = AutoModelForCausalLM.from_pretrained(
        model_folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code
    )
    if adapter_folder:
        model = PeftModel.from_pretrained(model, adapter_folder, is_trainable=True, torch_device="cpu")
    if is_quantized:
        _round_to_nf4(model)
    return model.train()


def train(model: Any, steps: list[list[Row]], dpo: dict[str, float] | None) -> Trajectory:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(trainable.values(), lr=LR, eps=EPS, weight_decay=0.0)
    with torch.no_grad():
        at_start = [[_log_ratio(model, row) if dpo else None for row in rows] for rows in steps]
    losses, norms = [], []
    for rows, references in zip(steps, at_start, strict=True):
        if dpo:
            loss = torch.stack(
                [_dpo_loss(model, row, start, **dpo) for row, start in zip(rows, references, strict=True)]
            ).mean()
        else:
            total = torch.stack([_log_prob(model, row.prompt, row.answer) for row in rows]).sum()
            loss = -total / sum(len(row.answer) for row in rows)
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trainable.values(), CLIP).item())
        optimizer.step()
    return Trajectory(losses, norms, {name: parameter.detach() for name, parameter in trainable.items()})


def _log_prob(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    logits = model(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits.float(), torch.tensor(answer), reduction="sum")


def _log_ratio(model: Any, row: Row) -> Tensor:
    return _log_prob(model, row.prompt, row.answer) - _log_prob(model, row.prompt, row.rejected)


def _dpo_loss(model: Any, row: Row, reference: Any, beta: float, label_smoothing: float, sft_weight: float) -> Tensor:
    margin = beta * (_log_ratio(model, row) - reference)
    loss = -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)
    return loss - sft_weight * _log_prob(model, row.prompt, row.answer) / len(row.answer)


@torch.no_grad()
def _round_to_nf4(model: Any) -> None:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    head = set(model.get_output_embeddings().modules())
    for layer in model.modules():
        if type(layer) in (torch.nn.Linear, Conv1D) and layer not in head and not layer.weight.requires_grad:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            if weight.numel() % 64 == 0:
                rounded = dequantize_4bit(*quantize_4bit(weight.reshape(-1, 64), blocksize=64, quant_type="nf4"))
                weight.copy_(rounded.view(weight.shape))
