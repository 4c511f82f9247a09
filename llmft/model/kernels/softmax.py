"""The head's softmax and its gradient. Fused, each is one pass over the logits as they are, with no fp32 copy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.model.kernels.selection import Kernel, Kernels
from llmft.model.kernels.toolkit import CHECKED_ROWS, fused, random_like, require_match


def transformed(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits.float()
    if scale != 1:
        logits = logits * scale
    return logits if cap is None else torch.tanh(logits / cap) * cap


class LabelScores(NamedTuple):
    log_probs: Tensor
    log_sums: Tensor
    """The logarithm of each row's softmax denominator."""


@dataclass(frozen=True)
class Softmax:
    """The softmax of `cap * tanh(scale * logits / cap)`, for logits of shape (rows, vocabulary)."""

    kernels: Kernels
    scale: float
    cap: float | None

    def score(self, logits: Tensor, labels: Tensor) -> LabelScores:
        return self._score(_fused_label_log_probs if self._is_fused(logits) else _label_log_probs, logits, labels)

    def to_gradient_(self, logits: Tensor, labels: Tensor, scores: LabelScores, grad: Tensor) -> Tensor:
        """Overwrites the logits with their gradient, given `grad`, the gradient of the log-probabilities.

        The logits may be a slice of the vocabulary, with `labels` shifted to match.
        """
        function = _fused_overwrite_with_gradient if self._is_fused(logits) else _overwrite_with_gradient
        return self._to_gradient_(function, logits, labels, scores, grad)

    def _to_gradient_(
        self, function: Callable[..., None], logits: Tensor, labels: Tensor, scores: LabelScores, grad: Tensor
    ) -> Tensor:
        label_error = scores.log_probs.expm1()  # the probability minus 1, which stays precise for a confident answer
        function(logits, labels.int(), scores.log_sums, label_error, grad * -self.scale, self.scale, self.cap)
        return logits

    def _score(self, function: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> LabelScores:
        label_logits = transformed(logits.gather(1, labels[:, None])[:, 0], self.scale, self.cap)
        log_probs = function(logits, label_logits, self.scale, self.cap)
        return LabelScores(log_probs, label_logits - log_probs)

    def _is_fused(self, logits: Tensor) -> bool:
        case = (logits.dtype, logits.shape[1], self.scale, self.cap)
        return self.kernels.allows(Kernel.SOFTMAX, case, lambda: self._check(logits))

    def _check(self, like: Tensor) -> None:
        rows = CHECKED_ROWS // 4  # fewer rows than in other checks, since each is a whole vocabulary wide
        width = like.shape[1]
        logits = random_like(like, rows, width) * 5
        labels = torch.arange(rows, device=like.device) * 7 % width

        def portable(logits: Tensor) -> Tensor:
            return -F.cross_entropy(transformed(logits, self.scale, self.cap), labels, reduction="none")

        def portable_gradient(logits: Tensor) -> Tensor:
            return torch.autograd.grad(portable(logits.requires_grad_()), logits, grad)[0]

        scores = self._score(_fused_label_log_probs, logits, labels)
        grad = random_like(scores.log_probs, rows)
        gradient = self._to_gradient_(_fused_overwrite_with_gradient, logits.clone(), labels, scores, grad)
        require_match(lambda _: scores.log_probs, portable, [logits], has_backward=False)
        require_match(lambda _: gradient, portable_gradient, [logits], has_backward=False)


def _label_log_probs(logits: Tensor, label_logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = transformed(logits, scale, cap)
    largest = logits.amax(-1, keepdim=True)
    return (label_logits - largest[:, 0]) - (logits - largest).exp_().sum(-1).log()


def _overwrite_with_gradient(
    logits: Tensor, labels: Tensor, log_sums: Tensor, label_error: Tensor, grad: Tensor, scale: float, cap: float | None
) -> None:
    values = transformed(logits, scale, cap)
    is_label = torch.arange(logits.shape[1], dtype=labels.dtype, device=logits.device) == labels[:, None]
    error = torch.where(is_label, label_error[:, None], (values - log_sums[:, None]).exp_())
    if cap is not None:
        error *= 1 - (values / cap).square()
    logits.copy_(error.mul_(grad[:, None]))


# The check has few rows, for which the compiler would split each row's sum over two kernels.
_fused_label_log_probs = fused(_label_log_probs, split_reductions=False)
_fused_overwrite_with_gradient = fused(_overwrite_with_gradient, overwrites=("logits",))
