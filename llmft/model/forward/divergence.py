"""The KL divergence between a student's and a teacher's predictions, a chunk of rows at a time.

Backward computes each chunk's logits again, so neither model's full logits ever exist.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llmft.model.forward.head import LogitTransform, row_chunks


class TeacherRows(NamedTuple):
    """What a teacher's head would get for each of a microbatch's predictions, and that head."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform
    reverses: bool = False
    """KL(student ‖ teacher) in place of KL(teacher ‖ student)."""


def score_against(teacher: TeacherRows, head: Any, transform: LogitTransform, both: Tensor, labels: Tensor) -> Tensor:
    """Each row's log-probability of its label, likeliest token and divergence, as three fp32 columns.

    `both` has the student's hidden states and then the teacher's in each row, so that they are cut up together.
    """
    width = teacher.hidden.shape[1]
    words = min(transform.vocab_size, teacher.transform.vocab_size)  # one embedding may be padded further

    def score(both: Tensor, labels: Tensor) -> Tensor:
        student = transform(head(both[:, :-width]))[:, :words].float().log_softmax(-1)
        with torch.no_grad():
            logits = F.linear(both[:, -width:].to(teacher.weight.dtype), teacher.weight, teacher.bias)
            taught = teacher.transform(logits)[:, :words].float().log_softmax(-1)
        first, second = (student, taught) if teacher.reverses else (taught, student)
        divergences = (first.exp() * (first - second)).sum(-1)
        log_probs = student.detach().gather(1, labels[:, None].clamp(max=words - 1))[:, 0]
        return torch.stack([log_probs, student.argmax(-1).float(), divergences], dim=1)

    chunks = row_chunks(both, labels, transform.vocab_size)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])
