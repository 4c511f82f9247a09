"""A tiny random fp32 model with all of the real one's layers, and what its own forward gives.

Compared with that, a shortcut gets a tight tolerance whatever the run's precision, and an answer before weights load.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import logging

from llmft.examples import Example, Tokens
from llmft.model.forward.experts import group_experts
from llmft.model.forward.fusing import fuse_layers
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.kernels import Kernels
from llmft.model.loading.meta_model import block_list, decoder_of
from llmft.model.probing.shrinking import random_model, small_configs
from llmft.scores import Scores

_TOLERANCE = 2e-4  # on log-probabilities; rounding gives under 1e-5, and a wrong mask over 1e-2


@dataclass(frozen=True)
class TinyModel:
    config: PreTrainedConfig
    trust_remote_code: bool
    example: Example
    """Three sequences. As one example they are sure to share a microbatch."""
    expected: Tensor
    """The log-probabilities of their targets, from the model's own forward on one sequence at a time."""
    decoder_output: Any
    """For the last sequence."""
    blocks_return_tuples: bool

    @classmethod
    def of(cls, config: PreTrainedConfig, trust_remote_code: bool, tensor_ranks: int = 1) -> "TinyModel | None":
        for small in small_configs(config, tensor_ranks):
            try:
                with quietly():
                    return cls._run(small, trust_remote_code)
            except Exception:  # whatever this config does to the model's code, the next one shrinks less
                continue
        return None

    @classmethod
    def _run(cls, config: PreTrainedConfig, trust_remote_code: bool) -> "TinyModel":
        model = random_model(config, trust_remote_code)
        first, second, third = np.random.default_rng(0).integers(3, 30, (3, 21), dtype=np.int32)
        rows = [first, np.concatenate([first[:12], second[:5]]), third[:9]]  # a shared prefix, longer than the window
        sequences = tuple(Tokens(ids, np.arange(len(ids)) >= 4) for ids in rows)
        expected, outputs, block_outputs = [], [None], []
        for block in block_list(model)[:1]:
            block.register_forward_hook(lambda *call: block_outputs.append(call[2]))
        with torch.no_grad(), decoder_of(model).register_forward_hook(lambda *call: outputs.append(call[2])):
            for sequence in sequences:
                ids = torch.tensor(sequence.ids).long()
                log_probs = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
                expected.append(log_probs.gather(1, ids[1:, None])[sequence.is_target[1:], 0])
        if not torch.cat(expected).isfinite().all():
            raise ValueError("the tiny model's output is not finite")
        returns_tuples = any(isinstance(output, tuple | list) for output in block_outputs)
        return cls(config, trust_remote_code, Example(sequences), torch.cat(expected), outputs[-1], returns_tuples)

    def scorer(self, shortcuts: Shortcuts) -> Scorer:
        """A new model with the same weights, which takes these shortcuts."""
        model = random_model(self.config, self.trust_remote_code, shortcuts.attention)
        portable = Kernels()  # the kernels have checks of their own; this tries how they are wired in
        if shortcuts.replaces_layers:
            group_experts(model, portable)
            fuse_layers(model, portable)
        return Scorer(model, model, shortcuts, portable)

    def matches(self, scores: Scores) -> bool:
        return torch.allclose(scores.log_probs.cpu(), self.expected, rtol=0, atol=_TOLERANCE)


@contextmanager
def quietly() -> Iterator[None]:
    """A trial's complaints are not about the user's model."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
