"""A plain one-process transformers + PEFT loop, one example at a time.

This is the reference for `llmft verify`. It imports nothing from llmft, so it cannot repeat a bug of the trainer's.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

LR = 1e-3  # With a larger one, a random model amplifies rounding errors from step to step.
EPS = 1e-3  # With Adam's default, a gradient that is only rounding error would move a weight by the whole of LR.
CLIP = 1.0


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    answers: list[list[int]]
    """One answer, or the chosen and the rejected answer of a pair."""
    values: dict[str, Any] = field(default_factory=dict)
    images: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Trajectory:
    """The loss and the gradient norm of each step, and the trainable weights after the last step."""

    losses: list[float]
    norms: list[float]
    weights: dict[str, Tensor]


def load(auto_class: Any, folder: Path, trust_remote_code: bool) -> Any:
    return auto_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code, use_kernels=False
    )


def for_training(model: Any, adapter_folder: Path | None, is_quantized: bool, towers: Collection[str] = ()) -> Any:
    in_towers = {part for name, module in model.named_modules() if name in towers for part in module.modules()}
    if adapter_folder:
        model = PeftModel.from_pretrained(model, adapter_folder, is_trainable=True, torch_device="cpu")
        # PEFT renames an adapter's tensors by transformers' rules for old checkpoints, which garble a few names.
        # So the tensors are loaded once more, directly.
        saved = load_file(adapter_folder / "adapter_model.safetensors")
        renamed = {re.sub(r"\.weight$", ".default.weight", name): tensor for name, tensor in saved.items()}
        model.load_state_dict(renamed, strict=False)
    if is_quantized:
        _round_to_nf4(model, in_towers)
    return model.train()


def train(model: Any, steps: list[list[Row]], loss_of: Callable[[list[Row]], Tensor]) -> Trajectory:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(trainable.values(), lr=LR, eps=EPS, weight_decay=0.0)
    losses = []
    norms = []
    for rows in steps:
        loss = loss_of(rows)
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trainable.values(), CLIP).item())
        optimizer.step()
    return Trajectory(losses, norms, {name: parameter.detach() for name, parameter in trainable.items()})


def predictions(
    model: Any, prompt: list[int], answer: list[int], temperature: float = 1.0, inputs: dict[str, Tensor] | None = None
) -> Tensor:
    """Returns the log-probabilities that predict each token of the answer, with shape (answer tokens, vocabulary)."""
    ids = torch.tensor([prompt + answer])
    logits = model(input_ids=ids, use_cache=False, **inputs or {}).logits[0, len(prompt) - 1 : -1]
    return F.log_softmax(logits.float() / temperature, dim=-1)


def class_logits(model: Any, text: list[int]) -> Tensor:
    """Returns a classifier's output for one text, with shape (1, classes)."""
    logits: Tensor = model(input_ids=torch.tensor([text]), use_cache=False).logits
    return logits


@torch.no_grad()
def _round_to_nf4(model: Any, spared: set[Any]) -> None:
    """Replaces each frozen weight that QLoRA quantises with its value after a round trip through NF4."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def rounded(weight: Tensor) -> Tensor:
        quantized = quantize_4bit(weight.reshape(-1, 64), blocksize=64, quant_type="nf4")
        return dequantize_4bit(*quantized).view(weight.shape)

    spared = spared | set((model.get_output_embeddings() or model.score).modules())
    for layer in model.modules():
        if type(layer) in (torch.nn.Linear, Conv1D) and layer not in spared and not layer.weight.requires_grad:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            if weight.numel() % 64 == 0:
                weight.copy_(rounded(weight))
        elif "Expert" in type(layer).__name__:  # Fused experts stack one matrix for each expert in a 3-D parameter.
            for weight in layer.parameters(recurse=False):
                if weight.ndim == 3 and weight.shape[2] % 64 == 0 and not weight.requires_grad:
                    weight.copy_(rounded(weight))
