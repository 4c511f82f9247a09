"""Counts the multiplications and additions of a training step, from the model's shape. Recomputing does not count."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from llmft.model.loading.architectures import per_layer
from llmft.model.loading.structure import block_list


@dataclass(frozen=True)
class FlopCount:
    per_token: float
    """In the blocks' matrices."""
    per_target: float
    """In the head."""
    per_pair: dict[float, float]
    """Of a query and a key, in all layers that have this window."""

    @classmethod
    def of(cls, transformer: PreTrainedModel) -> "FlopCount":
        """It has its adapters, and is neither quantised nor split."""
        config, blocks = transformer.config.get_text_config(), block_list(transformer)
        experts = _largest(config, "num_local_experts", "num_experts", "n_routed_experts")
        chosen = _largest(config, "num_experts_per_tok", "top_k_experts", "moe_topk")
        used_share = chosen / experts if experts and chosen else 1.0
        per_token = sum(
            _of_matrix(weight) * (used_share if ".experts." in name else 1)
            for name, weight in blocks.named_parameters()
        )
        heads = _largest(config, "num_attention_heads")
        width = heads * _largest(config, "head_dim") or _largest(config, "hidden_size")
        window = _largest(config, "sliding_window", "attention_chunk_size") or math.inf
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(blocks)
        windows = Counter(
            window if kind.startswith(("sliding", "chunked")) else math.inf
            for kind in kinds
            if heads and "attention" in kind and "linear" not in kind
        )
        # Attention has two matmuls forward, and four backward.
        per_pair = {size: 12.0 * width * layers for size, layers in windows.items()}
        return cls(per_token, sum(map(_of_matrix, transformer.get_output_embeddings().parameters())), per_pair)

    def total(self, lengths: Sequence[float], targets: float) -> float:
        """Forward and backward, of sequences of these lengths."""
        tokens = np.asarray(lengths, np.float64)
        flops = self.per_token * tokens.sum() + self.per_target * targets
        for window, each in self.per_pair.items():
            seen = np.minimum(tokens, window)
            flops += each * (seen * (tokens - seen / 2)).sum()
        return float(flops)


def _of_matrix(weight: Any) -> int:
    """One matmul forward, one for the input's gradient, and one for its own if it trains."""
    return (6 if weight.requires_grad else 4) * int(weight.numel()) if weight.ndim > 1 else 0


def _largest(config: Any, *keys: str) -> int:
    return max((value for key in keys for value in per_layer(config, key) if isinstance(value, int)), default=0)
