"""A tiny random fp32 model with all of the real model's layers, and the results of its unmodified forward.

An optimisation is compared with those results. That allows a tight tolerance whatever the run's precision, and gives an
answer before the real weights load.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from llmft.model.adapters.fused_lora import fuse_lora
from llmft.model.forward.experts import group_experts
from llmft.model.forward.fused_layers import fuse_layers
from llmft.model.forward.mixers import isolate_mixers
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.kernels import Kernels
from llmft.model.loading.meta_model import unload_towers
from llmft.model.loading.structure import language_model
from llmft.model.probing.observer import Observations, observing
from llmft.model.probing.tiny_config import random_model, require_small, small_configs
from llmft.model.probing.tiny_images import TinyImages, give_media_their_own_ids
from llmft.model.vision.inputs import Vision
from llmft.model.vision.tower import Processor, Tower, TowerParts
from llmft.types.examples import Example, Tokens
from llmft.types.scores import Scores

# The tolerance is on log-probabilities. With a few layers, rounding gives under 1e-5 and a wrong mask over 1e-2.
_TOLERANCE = 2e-4
# A model with many layers amplifies rounding errors and mistakes alike, so its tolerance grows with its `noise`.
_TIMES_THE_NOISE = 10
_LOOSEST_TOLERANCE = 2e-2
_SHARED_TOKENS = 12  # the length of the prefix that the first two sequences share


@dataclass(frozen=True)
class TinyModel:
    config: PreTrainedConfig
    trust_remote_code: bool
    as_wrapper: bool
    example: Example
    """Three texts, and then any sequences with images. They form one example, so they share a microbatch."""
    expected: Tensor
    """The log-probabilities of their targets, from the model's own forward on one sequence at a time."""
    observed: Observations
    """What was observed while the model ran on the third text."""
    head_splits: int
    """The number of ranks over which the tiny model's attention heads can be split."""
    images: TinyImages | None = None
    tower_parts: TowerParts | None = None

    @classmethod
    def of(
        cls, config: PreTrainedConfig, trust_remote_code: bool, head_splits: int = 1, as_wrapper: bool = False
    ) -> "TinyModel | None":
        """Uses the smallest config with which the model runs. Returns None if it runs with none of them."""
        for small in small_configs(config, head_splits):
            try:
                with quietly(), torch.no_grad():
                    return cls._run(small, trust_remote_code, as_wrapper, head_splits)
            except Exception:  # this config breaks the model's code in some way, and the next one is shrunk less
                continue
        return None

    def with_images(self, real_config: PreTrainedConfig, processor: Processor) -> "TinyModel":
        """Adds sequences with images to the example. Raises whatever the model does if it cannot run on them."""
        problems = []
        for small in small_configs(real_config, self.head_splits):
            try:
                give_media_their_own_ids(small)
                images = TinyImages(processor, real_config.image_token_id, small.image_token_id)
                with quietly(), torch.no_grad():
                    return self._run(small, self.trust_remote_code, self.as_wrapper, self.head_splits)._add(images)
            except Exception as error:
                problems.append(error)
        raise problems[0]

    def _unmodified_model(self) -> PreTrainedModel:
        """Builds the model again. Its weights come from a fixed seed, so they are the same each time."""
        return random_model(self.config, self.trust_remote_code, as_wrapper=self.as_wrapper)

    def _add(self, images: TinyImages) -> "TinyModel":
        model = self._unmodified_model()
        sequences = images.sequences()
        return replace(
            self,
            example=Example((*self.example.sequences, *sequences)),
            expected=torch.cat([self.expected, *(_log_probs(model, tokens, images) for tokens in sequences)]),
            images=images,
            tower_parts=images.find_parts(model, self.observed.towers),
        )

    @classmethod
    def _run(cls, config: PreTrainedConfig, trust_remote_code: bool, as_wrapper: bool, head_splits: int) -> "TinyModel":
        require_small(config, trust_remote_code, as_wrapper)
        model = random_model(config, trust_remote_code, as_wrapper=as_wrapper)
        first, second, third = np.random.default_rng(0).integers(3, 30, (3, 21), dtype=np.int32)
        # The shared prefix is longer than the tiny model's attention window.
        with_shared_prefix = np.concatenate([first[:_SHARED_TOKENS], second[:5]])
        rows = [first, with_shared_prefix, third[:9]]
        # A short convolution would leak only into a sequence's first tokens, so those are targets too.
        sequences = tuple(Tokens(ids, np.arange(len(ids)) > 0) for ids in rows)
        expected = [_log_probs(model, tokens) for tokens in sequences[:-1]]
        with observing(model) as observed:
            expected.append(_log_probs(model, sequences[-1]))
        if not torch.cat(expected).isfinite().all():
            raise ValueError("the tiny model's output is not finite")
        return cls(
            config, trust_remote_code, as_wrapper, Example(sequences), torch.cat(expected), observed, head_splits
        )

    def scorer(self, shortcuts: Shortcuts, adapt: Callable[[PreTrainedModel], nn.Module] | None = None) -> Scorer:
        """Builds a new model with the same weights, which uses these optimisations. `adapt` adds adapters to it."""
        model = random_model(self.config, self.trust_remote_code, shortcuts.attention, self.as_wrapper)
        outermost = adapt(model) if adapt else model
        unload_towers(model, self.unused_towers)
        portable = Kernels()  # kernels have their own checks, so this tests only how they are wired in
        fuse_lora(model, portable, shortcuts.shared_inputs)
        if shortcuts.replaces_layers:
            group_experts(language_model(model), portable)
            fuse_layers(language_model(model), portable)
        isolate_mixers(model, shortcuts.mixers, portable)
        scorer = Scorer(outermost, model, shortcuts, portable)
        if self.images and self.tower_parts:
            model.requires_grad_(False)
            scorer.vision = Vision(model, Tower(model, self.tower_parts, self.images.processor, portable, cache=None))
        return scorer

    @property
    def unused_towers(self) -> tuple[str, ...]:
        for_images = self.tower_parts.modules if self.tower_parts else ()
        return tuple(tower for tower in self.observed.towers if tower not in for_images)

    def matches(self, scores: Scores) -> bool:
        return self.is_only_rounding(scores.log_probs.cpu() - self.expected)

    @torch.no_grad()
    def log_probs_of(self, sequences: list[Tokens]) -> list[Tensor]:
        """For each sequence, the log-probabilities of its targets, from the model's unmodified forward."""
        model = self._unmodified_model()
        return [_log_probs(model, tokens, self.images) for tokens in sequences]

    def is_only_rounding(self, differences: Tensor) -> bool:
        gap = differences.abs().max().item()
        return gap <= _TOLERANCE or (gap <= _LOOSEST_TOLERANCE and gap <= _TIMES_THE_NOISE * self.noise)

    @property
    def is_causal(self) -> bool:
        """False if a token's output depends on the tokens after it."""
        first, second, *_ = self.expected.split([sequence.target_count for sequence in self.example.sequences])
        gap = (first[: _SHARED_TOKENS - 1] - second[: _SHARED_TOKENS - 1]).abs().max().item()
        return gap <= _LOOSEST_TOLERANCE or gap <= _TIMES_THE_NOISE * self.noise

    @cached_property
    @torch.no_grad()
    def noise(self) -> float:
        """How far the model's log-probabilities move when its weights are perturbed by about a rounding error."""
        model = self._unmodified_model()
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            parameter *= 1 + 1e-7 * torch.randn(parameter.shape, generator=generator)
        perturbed = torch.cat([_log_probs(model, tokens, self.images) for tokens in self.example.sequences])
        return (perturbed - self.expected).abs().max().item()


def _log_probs(model: PreTrainedModel, tokens: Tokens, images: TinyImages | None = None) -> Tensor:
    ids = torch.tensor(tokens.ids).long()
    inputs = images.plain_inputs(tokens) if images else {}
    log_probs = model(input_ids=ids[None], use_cache=False, **inputs).logits[0, :-1].float().log_softmax(-1)
    return log_probs.gather(1, ids[1:, None])[:, 0][torch.from_numpy(tokens.is_target[1:])]


@contextmanager
def quietly() -> Iterator[None]:
    """Silences warnings and transformers' log, which would be about the tiny model and not about the user's."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
