"""The load-balancing loss of a mixture of experts.

transformers computes it over whatever shares a forward pass, which would make it depend on the layout. Here it is the
same formula over each sequence alone.
"""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from llmft.microbatch import Microbatch


def balance_losses(router_logits: tuple[Tensor, ...], config: PreTrainedConfig, microbatch: Microbatch) -> Tensor:
    """For each sequence: experts x the sum over experts of (share of tokens routed there x mean probability)."""
    probabilities = torch.stack([logits.float().flatten(0, -2).softmax(-1) for logits in router_logits])
    chosen = probabilities.topk(config.num_experts_per_tok).indices
    routed = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
    sequences = torch.arange(microbatch.sequences, device=probabilities.device)
    belongs = (microbatch.sequence_at == sequences[:, None]).float()
    means = belongs / belongs.sum(1, keepdim=True)
    with torch.autocast(probabilities.device.type, enabled=False):
        return probabilities.shape[-1] * ((means @ routed.mean(0)) * (means @ probabilities.mean(0))).sum(1)
