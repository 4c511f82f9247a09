"""Runs the output head on the positions that have a target, a chunk at a time, so that the full logits never exist."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmft.distributed.device import working_dtype
from llmft.model.kernels import Kernels
from llmft.model.kernels.softmax import LabelScores, Softmax, transformed

_CHUNK_LOGITS = 1 << 24  # 64 MiB in fp32
_FEWEST_ROWS = 256  # with fewer rows, reading the head's weight takes longer than multiplying by it
_FEWEST_16_BIT_ROWS = 1024  # 16-bit matmuls are faster, so they need more rows to hide that read
_CHUNK_COLUMNS = 4096  # the slice of the vocabulary that a trainable head's backward takes at a time


@dataclass(frozen=True)
class LogitTransform:
    """What the model does to its head's output: `cap * tanh(scale * x / cap)`."""

    vocab_size: int
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        return transformed(logits, self.scale, self.cap)

    def at_temperature(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.vocab_size, self.scale / temperature, self.cap and self.cap / temperature)


def score_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns two fp32 columns: each row's log-probability of its label and, outside training, its likeliest token."""
    log_probs = -nn.functional.cross_entropy(logits.float(), labels, reduction="none")
    likeliest = torch.zeros_like(log_probs) if torch.is_grad_enabled() else logits.argmax(-1).float()
    return torch.stack([log_probs, likeliest], dim=1)


def trained_copy(head: Any) -> Any:
    """Returns the copy of a layer that an adapter trains in full, or else the layer itself."""
    return head.modules_to_save[head.active_adapters[0]] if isinstance(head, ModulesToSaveWrapper) else head


def score_hidden(head: Any, transform: LogitTransform, kernels: Kernels, hidden: Tensor, labels: Tensor) -> Tensor:
    """Computes `score_logits` of the head's output, one chunk of rows at a time."""
    head = trained_copy(head)
    if type(head) is not nn.Linear:  # the head has an adapter

        def score(hidden: Tensor, labels: Tensor) -> Tensor:
            return score_logits(transform(head(hidden)), labels)

        # As arguments, the tensors tell `checkpoint` which device's random state to restore for the adapter's dropout.
        chunks = row_chunks(hidden, labels, transform.vocab_size)
        return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])

    hidden = hidden.to(working_dtype(hidden))
    softmax = Softmax(kernels, transform.scale, transform.cap)
    if not torch.is_grad_enabled():
        weight = head.weight.to(hidden.dtype)
        scores = []
        for rows, chunk_labels in row_chunks(hidden, labels, len(weight)):
            logits = _logits(kernels, rows, weight, head.bias)
            scores.append(
                torch.stack([softmax.score(logits, chunk_labels).log_probs, logits.argmax(-1).float()], dim=1)
            )
        return torch.cat(scores)
    function = _TrainableHead if any(parameter.requires_grad for parameter in head.parameters()) else _FrozenHead
    log_probs = function.apply(hidden, head.weight, head.bias, labels, softmax)
    return torch.stack([log_probs, torch.zeros_like(log_probs)], dim=1)


def chunk_rows(vocab_size: int, dtype: torch.dtype) -> int:
    return max(_CHUNK_LOGITS // vocab_size, _FEWEST_ROWS if dtype == torch.float32 else _FEWEST_16_BIT_ROWS)


def row_chunks(hidden: Tensor, labels: Tensor, vocab_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    rows = chunk_rows(vocab_size, working_dtype(hidden))
    return zip(hidden.split(rows), labels.split(rows), strict=True)


def _logits(kernels: Kernels, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = kernels.linear(hidden, weight)
    return logits if bias is None else logits.add_(bias)


class _FrozenHead(torch.autograd.Function):
    """A log-probability depends only on its own row, so forward computes its gradient while the logits are at hand.

    That takes two matmuls with the head's weight, where recomputing the logits in backward would take three.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, softmax: Softmax) -> Any:
        weight = weight.to(hidden.dtype)
        all_log_probs = []
        gradients = []
        for rows, chunk_labels in row_chunks(hidden, labels, len(weight)):
            logits = _logits(softmax.kernels, rows, weight, bias)
            scores = softmax.score(logits, chunk_labels)
            softmax.to_gradient_(logits, chunk_labels, scores, torch.ones_like(scores.log_probs))
            gradients.append(softmax.kernels.linear(logits, weight.T))
            all_log_probs.append(scores.log_probs)
            del logits  # free them before the next chunk's logits are allocated
        ctx.save_for_backward(torch.cat(gradients))
        return torch.cat(all_log_probs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return torch.mul(gradient, grad[:, None], out=torch.empty_like(gradient)), None, None, None, None


class _TrainableHead(torch.autograd.Function):
    """The weight's gradient depends on how the loss weighs each row, so backward has to compute the logits again.

    Backward works on slices of the vocabulary, not on chunks of rows. A slice's gradient is then one matmul over all
    rows, so no chunk adds to a tensor of the weight's size, and nothing is summed in 16 bits.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, softmax: Softmax) -> Any:
        cast_weight = weight.to(hidden.dtype)
        chunks = [
            softmax.score(_logits(softmax.kernels, rows, cast_weight, bias), chunk_labels)
            for rows, chunk_labels in row_chunks(hidden, labels, len(weight))
        ]
        log_probs, log_sums = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        ctx.save_for_backward(hidden, cast_weight, bias, labels, log_probs, log_sums)
        ctx.softmax = softmax
        ctx.weight_dtype = weight.dtype
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, log_probs, log_sums = ctx.saved_tensors
        softmax = ctx.softmax
        kernels = ctx.softmax.kernels
        grad = grad.contiguous()
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight, dtype=ctx.weight_dtype) if ctx.needs_input_grad[1] else None
        grad_bias = None if bias is None else torch.empty_like(bias)
        for start in range(0, len(weight), _CHUNK_COLUMNS):
            vocab = slice(start, start + _CHUNK_COLUMNS)
            logits = _logits(kernels, hidden, weight[vocab], None if bias is None else bias[vocab])
            grad_logits = softmax.to_gradient_(logits, labels - start, LabelScores(log_probs, log_sums), grad)
            grad_hidden += kernels.linear(grad_logits, weight[vocab].T)
            if grad_weight is not None:
                grad_weight[vocab] = grad_logits.T @ hidden
            if grad_bias is not None:
                grad_bias[vocab] = grad_logits.sum(0, dtype=torch.float32)
        return grad_hidden, grad_weight, grad_bias, None, None
