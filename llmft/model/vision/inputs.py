"""Makes the arguments with which the model's own forward sees the images of a pass.

There are three: the features, the token types by which some models let an image's tokens see each other, and, under
multimodal RoPE, a position for each token along time, height and width. An image then takes fewer positions than it has
tokens, which shifts all that follows it in its own example:

    tokens    a  b  I  I  I  I  c  d        a 2 x 2 image
    height    0  1  2  2  3  3  4  5
    width     0  1  2  3  2  3  4  5
"""

import inspect
import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from llmft.distributed.device import sent_to
from llmft.model.vision.features import Tensors, as_encoder_output
from llmft.model.vision.tower import Tower
from llmft.types.examples import Image
from llmft.types.microbatch import PassImages

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


class Vision:
    def __init__(self, transformer: Any, tower: Tower) -> None:
        self.tower = tower
        self.token_id: int = transformer.config.image_token_id
        arguments = inspect.signature(type(transformer).forward).parameters
        self._token_types = next((name for name in _TOKEN_TYPES if name in arguments), None)
        self._rope_index = getattr(transformer.base_model, "get_rope_index", None)
        self._offsets = lru_cache(maxsize=1024)(self._find_offsets)
        if tower.trains:
            transformer.get_input_embeddings().register_forward_hook(_needing_a_gradient)

    def inputs(self, images: PassImages, position_ids: Tensor) -> dict[str, Any]:
        """`position_ids` count each sequence's tokens. Under context parallelism they are this rank's part."""
        device = position_ids.device
        local_tokens = range(images.first_token, images.first_token + position_ids.numel())
        is_image = images.ids == self.token_id
        inputs: dict[str, Any] = {}
        if features := self._features(images, is_image.ravel(), local_tokens):
            inputs["mm_encoder_outputs"] = {"image": as_encoder_output(features)}
        if self._token_types:  # they only shape the mask, which covers the whole row on every rank
            inputs[self._token_types] = sent_to(device, torch.from_numpy(is_image).long())
        if self._rope_index:
            moves = torch.from_numpy(self._moves(images)[:, local_tokens.start : local_tokens.stop].copy())
            inputs["position_ids"] = position_ids + sent_to(device, moves).view(-1, *position_ids.shape)
        return inputs

    def lookahead(self, images: PassImages) -> int:
        """How far beyond itself a token may see."""
        return max(span.image.length for span in images.spans) if self._token_types else 0

    def shift_after(self, images: Iterable[Image]) -> int:
        """What to add to the index of a token that follows these images, to get its position."""
        if not self._rope_index:
            return 0
        return sum(int(self._offsets_of(image).max()) + 1 - image.length for image in images)

    def _features(self, images: PassImages, is_image: NDArray[np.bool_], local_tokens: range) -> list[Tensors]:
        """Each image's features, cut down to the image tokens that lie among `local_tokens`."""
        computed: dict[str, Tensors] = {}
        parts = []
        for image, start, _ in images.spans:
            bounds = np.clip([local_tokens.start, local_tokens.stop], start, start + image.length)
            first, end = (int(is_image[start:bound].sum()) for bound in bounds)
            if first < end:
                if image.digest not in computed:
                    computed[image.digest] = self.tower.features(image)
                parts.append({name: rows[..., first:end, :] for name, rows in computed[image.digest].items()})
        return parts

    def _moves(self, images: PassImages) -> NDArray[np.int64]:
        """For each axis and each token of the flattened rows, its position less its index in its sequence."""
        moves = np.zeros((len(self._offsets_of(images.spans[0].image)), images.ids.size), np.int64)
        for image, start, reach in images.spans:
            moves[:, start : start + image.length] += self._offsets_of(image) - np.arange(image.length)
            moves[:, start + image.length : reach] += self.shift_after([image])
        return moves

    def _offsets_of(self, image: Image) -> NDArray[np.int64]:
        return self._offsets(image.length, json.dumps(image.shapes))

    def _find_offsets(self, length: int, shapes: str) -> NDArray[np.int64]:
        """Asks the model for the positions of a sequence that is only this image."""
        assert self._rope_index is not None
        ids = torch.full((1, length), self.token_id)
        sizes = {name: torch.tensor(value) for name, value in json.loads(shapes).items()}
        positions, _ = self._rope_index(input_ids=ids, mm_token_type_ids=torch.ones_like(ids), **sizes)
        return np.asarray(positions[:, 0])


def _needing_a_gradient(embedding: nn.Module, args: Any, output: Tensor) -> Tensor:
    """Makes backward go through all blocks even on a rank without images, so that the ranks' collectives agree."""
    return output.requires_grad_() if torch.is_grad_enabled() else output
