"""A head turns the hidden states at chosen positions into named outputs, such as each target's log-probability.

The caller chooses a head for each pass, so the model and the engine hold no state about it. Any head works on every
layout, because the scorer splits its rows over the ranks and gathers its outputs again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmft.distributed.device import working_dtype
from llmft.model.forward.softmax_head import LogitTransform, row_chunks, score_hidden, score_logits, trained_copy
from llmft.model.kernels import Kernels
from llmft.types.microbatch import Microbatch


class OutputLayer(NamedTuple):
    """The model's own last layer, which maps hidden states to the vocabulary."""

    module: Any
    transform: LogitTransform | None
    """None if the layer cannot run apart from the model's forward. A head then gets logits, not hidden states."""
    kernels: Kernels

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.transform:
            return hidden
        if type(self.module) is nn.Linear and not torch.is_grad_enabled():
            dtype = working_dtype(hidden)
            return self.transform(self.kernels.linear(hidden.to(dtype), self.module.weight.to(dtype), self.module.bias))
        return self.transform(self.module(hidden))


class Head(ABC):
    """Tasks share microbatches only if their heads are equal, so a subclass should be a frozen dataclass."""

    @abstractmethod
    def __call__(self, layer: OutputLayer, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Returns named outputs. Each has one entry for each row of `hidden`, which must depend on no other row."""

    def for_microbatch(self, microbatch: Microbatch) -> Self:
        """Returns the head for this microbatch, which is on the device. This is called just before the model runs."""
        return self

    def with_extra_columns(self, hidden: Tensor) -> Tensor:
        """Appends whatever else the head needs for each row, so that it is split over the ranks with the rows."""
        return hidden

    def after_passes(self) -> None:  # noqa: B027
        """Releases what `for_microbatch` has made, once the last backward pass is over."""


@dataclass(frozen=True)
class TokenHead(Head):
    """Gives the labels' `log_probs` and, outside training, the `likeliest` token at each label's position."""

    temperature: float = 1.0

    def __call__(self, layer: OutputLayer, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if layer.transform:
            transform = layer.transform.at_temperature(self.temperature)
            columns = score_hidden(layer.module, transform, layer.kernels, hidden, labels)
        else:
            columns = score_logits(hidden if self.temperature == 1 else hidden / self.temperature, labels)
        log_probs, likeliest = columns.unbind(1)
        return {"log_probs": log_probs} if torch.is_grad_enabled() else {"log_probs": log_probs, "likeliest": likeliest}


TOKEN_HEAD = TokenHead()


@dataclass(frozen=True)
class LogitsHead(Head):
    """Gives whole rows of `logits`. They are large, so this suits only a few positions, as in sampling."""

    def __call__(self, layer: OutputLayer, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"logits": layer.logits(hidden)}


@dataclass(frozen=True)
class ScoreHead(Head):
    """Gives a classifier's `logits`. They are in fp32, since a pair's loss depends on a small difference of two."""

    def __call__(self, layer: OutputLayer, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with torch.autocast(hidden.device.type, enabled=False):
            return {"logits": F.linear(hidden.float(), trained_copy(layer.module).weight.float())}


class HiddenStates(NamedTuple):
    """The input of a model's output layer for each prediction of a microbatch, and that layer's weights."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform


@dataclass(frozen=True)
class DistillationHead(Head):
    """Gives the outputs of `TokenHead`, and the KL `divergences` between the model's and a teacher's predictions.

    It works on a chunk of rows at a time, and backward computes each chunk's logits again. So neither model's full
    logits ever exist.
    """

    run_teacher: Callable[[Microbatch], HiddenStates]
    release_teacher: Callable[[], None]
    is_reversed: bool
    """Whether to compute KL(student ‖ teacher) in place of KL(teacher ‖ student)."""
    teacher_states: HiddenStates | None = field(default=None, compare=False)

    def for_microbatch(self, microbatch: Microbatch) -> Self:
        return replace(self, teacher_states=self.run_teacher(microbatch))

    def with_extra_columns(self, hidden: Tensor) -> Tensor:
        assert self.teacher_states is not None
        return torch.cat([hidden, self.teacher_states.hidden], dim=1)

    def after_passes(self) -> None:
        self.release_teacher()

    def __call__(self, layer: OutputLayer, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        teacher = self.teacher_states
        assert teacher is not None and layer.transform is not None
        teacher_width = teacher.hidden.shape[1]
        # One model's vocabulary may be padded further than the other's.
        vocab_size = min(layer.transform.vocab_size, teacher.transform.vocab_size)

        def score(hidden: Tensor, labels: Tensor) -> Tensor:
            student_log_probs = layer.logits(hidden[:, :-teacher_width])[:, :vocab_size].float().log_softmax(-1)
            with torch.no_grad():
                logits = F.linear(hidden[:, -teacher_width:].to(teacher.weight.dtype), teacher.weight, teacher.bias)
                teacher_log_probs = teacher.transform(logits)[:, :vocab_size].float().log_softmax(-1)
            if self.is_reversed:
                log_p, log_q = student_log_probs, teacher_log_probs
            else:
                log_p, log_q = teacher_log_probs, student_log_probs
            divergences = (log_p.exp() * (log_p - log_q)).sum(-1)
            log_probs = student_log_probs.detach().gather(1, labels[:, None].clamp(max=vocab_size - 1))[:, 0]
            return torch.stack([log_probs, student_log_probs.argmax(-1).float(), divergences], dim=1)

        chunks = row_chunks(hidden, labels, layer.transform.vocab_size)
        columns = torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])
        return dict(zip(("log_probs", "likeliest", "divergences"), columns.unbind(1), strict=True))
