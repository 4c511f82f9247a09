"""A plain one-process transformers + PEFT loop, one example at a time.

It imports nothing from llmft, so that no fault of the trainer's can be repeated here.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

LR = 1e-3  # a larger one lets a random model amplify rounding from step to step
EPS = 1e-3  # with Adam's default, a gradient that is only rounding would move a weight by the whole learning rate
CLIP = 1.0


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    answers: list[list[int]]
    """One, or the chosen and the rejected one."""
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Trajectory:
    losses: list[float]
    norms: list[float]
    weights: dict[str, Tensor]


def load(auto_class: Any, folder: Path, trust_remote_code: bool) -> Any:
    return auto_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code, use_kernels=False
    )


def for_training(model: Any, adapter_folder: Path | None, is_quantized: bool) -> Any:
    if adapter_folder:
        model = PeftModel.from_pretrained(model, adapter_folder, is_trainable=True, torch_device="cpu")
        # PEFT puts an adapter's names through transformers' rules for old checkpoints, which garble a few.
        saved = load_file(adapter_folder / "adapter_model.safetensors")
        model.load_state_dict({re.sub(r"\.weight$", ".default.weight", n): t for n, t in saved.items()}, strict=False)
    if is_quantized:
        _round_to_nf4(model)
    return model.train()


def train(model: Any, steps: list[list[Row]], loss_of: Callable[[list[Row]], Tensor]) -> Trajectory:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(trainable.values(), lr=LR, eps=EPS, weight_decay=0.0)
    losses, norms = [], []
    for rows in steps:
        loss = loss_of(rows)
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trainable.values(), CLIP).item())
        optimizer.step()
    return Trajectory(losses, norms, {name: parameter.detach() for name, parameter in trainable.items()})


def predictions(model: Any, prompt: list[int], answer: list[int], temperature: float = 1.0) -> Tensor:
    """The log-probability of every token, in the place of each of the answer's."""
    logits = model(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return F.log_softmax(logits.float() / temperature, dim=-1)


@torch.no_grad()
def _round_to_nf4(model: Any) -> None:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def rounded(weight: Tensor) -> Tensor:
        return dequantize_4bit(*quantize_4bit(weight.reshape(-1, 64), blocksize=64, quant_type="nf4")).view(
            weight.shape
        )

    head = set(model.get_output_embeddings().modules())
    for layer in model.modules():
        if type(layer) in (torch.nn.Linear, Conv1D) and layer not in head and not layer.weight.requires_grad:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            if weight.numel() % 64 == 0:
                weight.copy_(rounded(weight))
        elif "Expert" in type(layer).__name__:  # fused experts, each a matrix of a parameter
            for weight in layer.parameters(recurse=False):
                if weight.ndim == 3 and weight.shape[2] % 64 == 0 and not weight.requires_grad:
                    weight.copy_(rounded(weight))
