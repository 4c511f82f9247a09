"""Counts the FLOPs of a training step from the model's shape. Recomputed activations are not counted."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from llmft.model.loading.architectures import per_layer
from llmft.model.loading.structure import block_list, output_layer


@dataclass(frozen=True)
class FlopCount:
    per_token: float
    """The FLOPs that one token costs in the blocks' weight matrices."""
    per_target: float
    """The FLOPs that one target costs in the output head."""
    per_pair: dict[float, float]
    """For each attention window, the FLOPs of one query-key pair, summed over the layers with that window."""

    @classmethod
    def of(cls, transformer: PreTrainedModel) -> "FlopCount":
        """`transformer` must already have its adapters, and must be neither quantised nor split over ranks."""
        config = transformer.config.get_text_config()
        blocks = block_list(transformer)
        experts = _largest(config, "num_local_experts", "num_experts", "n_routed_experts")
        experts_per_token = _largest(config, "num_experts_per_tok", "top_k_experts", "moe_topk")
        active_share = experts_per_token / experts if experts and experts_per_token else 1.0
        per_token = sum(
            _matrix_flops(weight) * (active_share if ".experts." in name else 1)
            for name, weight in blocks.named_parameters()
        )
        heads = _largest(config, "num_attention_heads")
        width = heads * _largest(config, "head_dim") or _largest(config, "hidden_size")
        window = _largest(config, "sliding_window", "attention_chunk_size") or math.inf
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(blocks)
        layers_by_window = Counter(
            window if layer_type.startswith(("sliding", "chunked")) else math.inf
            for layer_type in layer_types
            if heads and "attention" in layer_type and "linear" not in layer_type
        )
        # Attention has two matmuls forward, and four backward.
        per_pair = {size: 12.0 * width * layers for size, layers in layers_by_window.items()}
        per_target = sum(map(_matrix_flops, output_layer(transformer).parameters()))
        return cls(per_token, per_target, per_pair)

    def total(self, lengths: Sequence[float], targets: float) -> float:
        """The FLOPs of the forward and backward passes over sequences of these lengths."""
        tokens = np.asarray(lengths, np.float64)
        flops = self.per_token * tokens.sum() + self.per_target * targets
        for window, per_pair in self.per_pair.items():
            visible_keys = np.minimum(tokens, window)
            flops += per_pair * (visible_keys * (tokens - visible_keys / 2)).sum()
        return float(flops)


def _matrix_flops(weight: Any) -> int:
    """A matrix costs one matmul forward, one for the input's gradient and, if it trains, one for its own gradient."""
    if weight.ndim <= 1:
        return 0
    return (6 if weight.requires_grad else 4) * int(weight.numel())


def _largest(config: Any, *keys: str) -> int:
    """The largest integer that any layer has under any of these config keys, or 0 if there is none."""
    return max((value for key in keys for value in per_layer(config, key) if isinstance(value, int)), default=0)
