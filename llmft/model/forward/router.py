"""The load-balancing loss of a mixture of experts.

transformers computes it over whatever shares a forward pass, which would make it depend on the layout. Here it is the
same formula over each sequence alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from llmft.microbatch import Microbatch


def balance_losses(
    router_logits: tuple[Tensor, ...],
    config: PreTrainedConfig,
    microbatch: Microbatch,
    total: Callable[[Tensor], Tensor],
) -> Tensor:
    """For each sequence: experts x the sum over experts of (share of tokens routed there x mean probability).

    `total` adds up the sums of the ranks that split the row.
    """
    probabilities = torch.stack([logits.float().flatten(0, -2).softmax(-1) for logits in router_logits])
    chosen = probabilities.topk(config.num_experts_per_tok).indices
    routed = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
    sequences = torch.arange(microbatch.sequences, device=probabilities.device)
    belongs = (microbatch.sequence_at == sequences[:, None]).float()
    with torch.autocast(probabilities.device.type, enabled=False):
        sums = total(belongs @ torch.stack([routed.mean(0), probabilities.mean(0)]))
        shares, means = sums / total(belongs.sum(1, keepdim=True))
        return probabilities.shape[-1] * (shares * means).sum(1)
