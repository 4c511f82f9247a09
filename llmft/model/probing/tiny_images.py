"""Gives a tiny copy of a model images from the real processor, and watches which of its modules they go through."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from llmft.model.loading.structure import is_within
from llmft.model.vision.features import Tensors, run_tower
from llmft.model.vision.tower import Processor, TowerParts
from llmft.types.examples import Image, Tokens

_MEDIA_ID = re.compile(r"(image|video|audio|vision|[be]o[ia])\w*_token_(id|index)")


def give_media_their_own_ids(config: PreTrainedConfig) -> None:
    """Shrinking leaves the tokens for images, video and audio with one id. They get the last ids of the vocabulary."""
    keys = [key for key, value in vars(config).items() if _MEDIA_ID.fullmatch(key) and value is not None]
    for number, key in enumerate(sorted(keys), 1):
        setattr(config, key, config.get_text_config().vocab_size - number)


@dataclass(frozen=True)
class TinyImages:
    processor: Processor
    real_token_id: int
    token_id: int

    def sequences(self) -> list[Tokens]:
        """Two sequences that share an image, and a third that starts with the same text but has another image there."""
        random = np.random.default_rng(1)
        opening, *texts = (Tokens(ids, np.ones(5, np.bool_)) for ids in random.integers(3, 30, (5, 5), dtype=np.int32))
        first, second = map(self._in_the_tiny_vocabulary, self.processor.probes)
        return [
            _joined([opening, first, texts[0]]),
            _joined([opening, first, texts[1]]),
            _joined([opening, second, texts[2], first, texts[3]]),
        ]

    def plain_inputs(self, tokens: Tokens) -> Tensors:
        """The model's inputs other than the ids, as in plain transformers: the processor gets all images at once."""
        if not tokens.images:
            return {}
        outputs = self.processor.inputs(*tokens.images)
        is_image = outputs.pop("input_ids") == self.real_token_id
        del outputs["attention_mask"]
        for name, values in outputs.items():
            if values.shape == is_image.shape:  # a value for each token
                outputs[name] = torch.zeros(1, len(tokens.ids), dtype=values.dtype)
                outputs[name][0, torch.from_numpy(tokens.ids == self.token_id)] = values[is_image]
        return outputs

    def _in_the_tiny_vocabulary(self, probe: Tokens) -> Tokens:
        is_image = probe.ids == self.real_token_id
        ids = np.where(is_image, self.token_id, 3 + probe.ids % 27).astype(np.int32)
        return replace(probe, ids=ids, is_target=~is_image)

    @torch.no_grad()
    def find_parts(self, model: PreTrainedModel, towers: Sequence[str]) -> TowerParts:
        """A projector is the outermost module that returns one of the features, and that is not the whole tower."""
        calls: list[tuple[str, bool, Any]] = []

        def note(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            calls.append((name, all(isinstance(value, Tensor) for value in (*args, *kwargs.values())), output))

        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if is_within(name, towers):
                    hooks.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
            features = run_tower(model, self.processor.inputs(*self.processor.probes[0].images))
        # A bare parameter, such as LLaVA-NeXT's line break, is never called, but may well be read.
        parameters = dict(model.named_parameters())
        used = [part for part in towers if part in parameters or any(is_within(name, [part]) for name, _, _ in calls)]
        projectors = {
            feature: name
            for feature, rows in features.items()
            for name, takes_tensors, output in calls  # an outer module returns later, and so wins
            if takes_tensors and isinstance(output, Tensor) and torch.equal(output.flatten(), rows.flatten())
        }
        return TowerParts(tuple(used), projectors if projectors.keys() == features.keys() else {})


def _joined(parts: list[Tokens]) -> Tokens:
    images: list[Image] = []
    start = 0
    for part in parts:
        images += [image.moved(start) for image in part.images]
        start += len(part.ids)
    is_target = np.concatenate([part.is_target for part in parts])
    is_target[0] = False
    return Tokens(np.concatenate([part.ids for part in parts]), is_target, images=tuple(images))
