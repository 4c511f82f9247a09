"""The head's softmax and its gradient. Fused, each is one pass over the logits as they are, with no fp32 copy."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.model.kernels.checking import CHECKED_ROWS, random_like, require_match
from llmft.model.kernels.compiling import fused
from llmft.model.kernels.selection import Kernel, Kernels


def transformed(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits.float()
    if scale != 1:
        logits = logits * scale
    return logits if cap is None else torch.tanh(logits / cap) * cap


@dataclass(frozen=True)
class Softmax:
    """Over `cap * tanh(scale * logits / cap)`, for logits of (rows, vocabulary)."""

    kernels: Kernels
    scale: float
    cap: float | None

    def log_probs(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each label's log-probability, and its transformed logit, which `gradient` needs."""
        return self._log_probs(_fused_label_log_probs if self._is_fused(logits) else _label_log_probs, logits, labels)

    def gradient(self, logits: Tensor, labels: Tensor, log_probs: Tensor, label_logits: Tensor, grad: Tensor) -> Tensor:
        """Of `(grad * log_probs).sum()`. `logits` may be a slice of the vocabulary, with `labels` shifted to it."""
        function = _fused_logit_gradient if self._is_fused(logits) else _logit_gradient
        return function(logits, labels, log_probs, label_logits, grad, self.scale, self.cap)

    def _log_probs(self, function: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        label_logits = transformed(logits.gather(1, labels[:, None])[:, 0], self.scale, self.cap)
        return function(logits, label_logits, self.scale, self.cap), label_logits

    def _is_fused(self, logits: Tensor) -> bool:
        case = (logits.dtype, logits.shape[1], self.scale, self.cap)
        return self.kernels.allows(Kernel.SOFTMAX, case, lambda: self._check(logits))

    def _check(self, like: Tensor) -> None:
        rows, width = CHECKED_ROWS // 4, like.shape[1]  # fewer rows, since each is a whole vocabulary wide
        logits, labels = random_like(like, rows, width) * 5, torch.arange(rows, device=like.device) * 7 % width

        def portable(logits: Tensor) -> Tensor:
            return -F.cross_entropy(transformed(logits, self.scale, self.cap), labels, reduction="none")

        def portable_gradient(logits: Tensor) -> Tensor:
            return torch.autograd.grad(portable(logits.requires_grad_()), logits, grad)[0]

        log_probs, label_logits = self._log_probs(_fused_label_log_probs, logits, labels)
        grad = random_like(log_probs, rows)
        gradient = _fused_logit_gradient(logits, labels, log_probs, label_logits, grad, self.scale, self.cap)
        require_match(lambda _: log_probs, portable, [logits], has_backward=False)
        require_match(lambda _: gradient, portable_gradient, [logits], has_backward=False)


def _label_log_probs(logits: Tensor, label_logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = transformed(logits, scale, cap)
    largest = logits.amax(-1, keepdim=True)
    return (label_logits - largest[:, 0]) - (logits - largest).exp_().sum(-1).log()


def _logit_gradient(
    logits: Tensor,
    labels: Tensor,
    log_probs: Tensor,
    label_logits: Tensor,
    grad: Tensor,
    scale: float,
    cap: float | None,
) -> Tensor:
    values = transformed(logits, scale, cap)
    probabilities = (values - (label_logits - log_probs)[:, None]).exp_()
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    error = torch.where(is_label, log_probs.expm1()[:, None], probabilities)  # expm1 keeps the digits of a sure answer
    if cap is not None:
        error = error * (1 - (values / cap).square())
    return error.mul_(-scale * grad[:, None]).to(logits.dtype)


# The check has few rows, for which the compiler would split each row's sum over two kernels.
_fused_label_log_probs = fused(_label_log_probs, split_reductions=False)
_fused_logit_gradient = fused(_logit_gradient)
