"""Runs each block's MLP on one tile of the tokens at a time, and recomputes each tile in backward.

Once every block is recomputed, peak memory is set by one block's activations, and most of those are the MLP's. Tiling
keeps only a small share of them at a time. It costs the MLP one more forward, which is little beside attention over a
long text.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from llmft.model.forward.token_spans import Excerpt, running_on
from llmft.model.loading.structure import block_list

_MLP_CLASS = re.compile(r"MLP|Mlp|FeedForward|FFN|MoE|Moe")


class MlpTiles:
    """Tiles the MLPs of a model. Create it before the model is split.

    A check on the tiny model must show that these layers treat each token independently.
    """

    def __init__(self, transformer: PreTrainedModel) -> None:
        self.count = 1
        """The number of tiles. It may change between passes."""
        parts = (part for block in block_list(transformer) for part in block.children())
        self.layers = [part for part in parts if _MLP_CLASS.search(type(part).__name__)]
        for layer in self.layers:
            layer.forward = partial(self._run, layer.forward)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        count = self.count
        self.count = 1
        try:
            yield
        finally:
            self.count = count

    def _run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.count == 1 or kwargs or len(args) != 1 or args[0].ndim != 3:
            return forward(*args, **kwargs)
        return _in_tiles(forward, args[0], self.count)


@torch.compiler.disable
def _in_tiles(forward: Callable[..., Any], hidden: Tensor, count: int) -> Any:
    def run(places: np.ndarray, tile: Tensor) -> Any:
        with running_on(Excerpt((tile.shape[0], tile.shape[1]), places.ravel())):
            return forward(tile)

    tiles = hidden.chunk(count, dim=1)
    all_places = np.arange(hidden.shape[0] * hidden.shape[1]).reshape(hidden.shape[:2])
    by_tile = np.split(all_places, np.cumsum([tile.shape[1] for tile in tiles[:-1]]), axis=1)
    outputs = [
        checkpoint(partial(run, places), tile, use_reentrant=False) for places, tile in zip(by_tile, tiles, strict=True)
    ]
    if isinstance(outputs[0], tuple):  # the other items are a router's scores, which only the router loss would use
        return torch.cat([output[0] for output in outputs], dim=1), *outputs[0][1:]
    return torch.cat(outputs, dim=1)
