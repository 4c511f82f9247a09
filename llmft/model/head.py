"""The output head, on the positions that have a target and a chunk at a time, so that the full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmft.model.fused_lora import working_dtype
from llmft.model.kernels import linear

_CHUNK_LOGITS = 1 << 24  # 64 MiB in fp32
_FEWEST_CHUNK_ROWS = 256  # with fewer, reading the head's weight takes longer than multiplying by it
_FEWEST_ROUNDED_ROWS = 1024  # each chunk's gradient for a trainable head is rounded as it is added


@dataclass(frozen=True)
class LogitTransform:
    """What the model does to its head's output: `cap * tanh(scale * x / cap)`."""

    vocab_size: int
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def score_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's log-probability of its label and, outside training, its likeliest token, as two fp32 columns."""
    log_probs = -nn.functional.cross_entropy(logits.float(), labels, reduction="none")
    best = torch.zeros_like(log_probs) if torch.is_grad_enabled() else logits.argmax(-1).float()
    return torch.stack([log_probs, best], dim=1)


def score_hidden(head: nn.Module, transform: LogitTransform, hidden: Tensor, labels: Tensor) -> Tensor:
    """`score_logits` of the head's output."""
    is_frozen = type(head) is nn.Linear and not any(parameter.requires_grad for parameter in head.parameters())
    sums_in_16_bits = not is_frozen and working_dtype(hidden) != torch.float32
    rows = max(_CHUNK_LOGITS // transform.vocab_size, _FEWEST_ROUNDED_ROWS if sums_in_16_bits else _FEWEST_CHUNK_ROWS)

    def score(hidden: Tensor, labels: Tensor) -> Tensor:
        if is_frozen and not hidden.requires_grad:
            return score_logits(transform(_project(head, hidden.to(working_dtype(hidden)))), labels)
        if is_frozen:
            log_probs = _FrozenHead.apply(hidden.to(working_dtype(hidden)), labels, head, transform)
            return torch.stack([log_probs, torch.zeros_like(log_probs)], dim=1)
        return checkpoint(lambda: score_logits(transform(head(hidden)), labels), use_reentrant=False)

    return torch.cat([score(*chunk) for chunk in zip(hidden.split(rows), labels.split(rows), strict=True)])


def _project(head: Any, hidden: Tensor) -> Tensor:
    logits = linear(hidden, head.weight.to(hidden.dtype))
    return logits if head.bias is None else logits.add_(head.bias)


class _FrozenHead(torch.autograd.Function):
    """A log-probability depends on its own row alone, so its slope is found while the logits are at hand.

    That takes two products with the head's weight, where recomputing the logits in backward would take three.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, labels: Tensor, head: nn.Linear, transform: LogitTransform) -> Tensor:
        logits = transform(_project(head, hidden))
        through_cap = None if transform.cap is None else 1 - (logits / transform.cap).square_()
        labels = labels[:, None]
        log_probs = torch.log_softmax(logits, dim=1, out=logits).gather(1, labels)
        error = logits.exp_().scatter_(1, labels, log_probs.expm1())
        if through_cap is not None:
            error *= through_cap
        ctx.save_for_backward(linear(error.to(hidden.dtype), head.weight.to(hidden.dtype).T))
        ctx.scale = transform.scale
        return log_probs[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (slope,) = ctx.saved_tensors
        return (slope * (grad[:, None] * -ctx.scale)).to(slope.dtype), None, None, None
