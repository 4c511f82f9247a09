"""Proves each shortcut against the model's own forward before it is used.

The trials run on a tiny fp32 twin with all of the model's layers: that gives a tight tolerance whatever the run's
precision, and an answer before any weights load. The head is measured on the real config, since its scale may depend
on the sizes that the twin changes.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from llmft.examples import Tokens
from llmft.microbatch import Microbatch, PackingRules
from llmft.model.forward.attention import PACKED
from llmft.model.forward.experts import group_experts
from llmft.model.forward.fusing import fuse_layers
from llmft.model.forward.head import LogitTransform
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.kernels import Kernels
from llmft.model.loading.base import Base
from llmft.model.loading.meta_model import block_list, decoder_of, empty_transformer
from llmft.model.probing.shrinking import random_model, small_configs
from llmft.packing import pack

_TOLERANCE = 2e-4  # on log-probabilities; rounding gives under 1e-5, and a wrong mask over 1e-2


@dataclass(frozen=True)
class TinyModel:
    """A tiny model of the same architecture, and what its own forward gives for a few sequences, one at a time."""

    config: PreTrainedConfig
    trust_remote_code: bool
    sequences: list[Tokens]
    expected: Tensor
    decoder_output: Any
    blocks_return_tuples: bool

    @classmethod
    def of(cls, base: Base, split: int = 1) -> "TinyModel | None":
        for config in small_configs(base.config, split):
            try:
                with quietly():
                    return cls._run(config, base.trust_remote_code)
            except Exception:  # whatever this config does to the model's code, the next one shrinks less
                continue
        return None

    @classmethod
    def _run(cls, config: PreTrainedConfig, trust_remote_code: bool) -> "TinyModel":
        model = random_model(config, trust_remote_code)
        first, second, third = np.random.default_rng(0).integers(3, 30, (3, 21), dtype=np.int32)
        rows = [first, np.concatenate([first[:12], second[:5]]), third[:9]]  # a shared prefix, longer than the window
        sequences = [Tokens(ids, np.arange(len(ids)) >= 4) for ids in rows]
        expected, outputs, block_outputs = [], [None], []
        for block in block_list(model)[:1]:
            block.register_forward_hook(lambda *call: block_outputs.append(call[2]))
        with torch.no_grad(), decoder_of(model).register_forward_hook(lambda *call: outputs.append(call[2])):
            for sequence in sequences:
                ids = torch.tensor(sequence.ids).long()
                log_probs = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)
                expected.append(log_probs.gather(1, ids[1:, None])[sequence.is_target[1:], 0])
        if not torch.cat(expected).isfinite().all():
            raise ValueError("the twin's output is not finite")
        returns_tuples = any(isinstance(output, tuple | list) for output in block_outputs)
        return cls(config, trust_remote_code, sequences, torch.cat(expected), outputs[-1], returns_tuples)

    def scorer(self, shortcuts: Shortcuts) -> Scorer:
        model = random_model(self.config, self.trust_remote_code, shortcuts.attention)
        portable = Kernels()  # the kernels have checks of their own; this tries how they are wired in
        if shortcuts.replaces_layers:
            group_experts(model, portable)
            fuse_layers(model, portable)
        return Scorer(model, model, shortcuts, portable)

    def microbatch(self, rules: PackingRules) -> Microbatch:
        return pack([(sequence,) for sequence in self.sequences], range(len(self.sequences)), rules)

    def agrees(self, microbatch: Microbatch, log_probs: Tensor) -> bool:
        return torch.allclose(log_probs[microbatch.target_prediction].cpu(), self.expected, rtol=0, atol=_TOLERANCE)

    def passes(self, shortcuts: Shortcuts) -> bool:
        microbatch = self.microbatch(PackingRules(packed=shortcuts.packs, shares_prefixes=True, length_multiple=8))
        try:
            with quietly(), torch.no_grad():
                return self.agrees(microbatch, self.scorer(shortcuts)(microbatch).log_probs)
        except Exception:  # the model's code does not take this path
            return False


def prove_shortcuts(base: Base, twin: TinyModel | None) -> tuple[Shortcuts, list[str]]:
    """The shortcuts that hold, and a notice for each one that does not."""
    kind = base.config.model_type
    if twin is None:
        return Shortcuts("eager"), [
            f"no shortcut could be tried on this {kind} model: it runs padded, with full logits"
        ]
    twin_head, head = (_measure_head(config, twin) for config in (twin.config, base.config))
    if head is None or twin_head is None:
        head = twin_head = None
    best = Shortcuts(PACKED, twin_head, replaces_layers=True)
    if twin.passes(best):
        found = best
    else:
        attention = next((name for name in (PACKED, "sdpa") if twin.passes(Shortcuts(name))), "eager")
        found = Shortcuts(attention, twin_head if twin_head and twin.passes(Shortcuts(attention, twin_head)) else None)
        if twin.passes(replaced := replace(found, replaces_layers=True)):
            found = replaced
    notices = []
    if not found.packs:
        notices.append(f"this {kind} model cannot keep packed examples apart, so it runs on padded rows")
    if not found.head:
        notices.append(f"this {kind} model's output head cannot run in chunks, so its full logits take memory")
    if not found.replaces_layers:
        notices.append(f"this {kind} model's layers run as transformers has them, without fused kernels")
    return replace(found, head=head if found.head else None), notices


def twin_shortcuts(twin: TinyModel, shortcuts: Shortcuts) -> Shortcuts:
    return replace(shortcuts, head=_measure_head(twin.config, twin) if shortcuts.head else None)


def _measure_head(config: PreTrainedConfig, twin: TinyModel) -> LogitTransform | None:
    try:
        with quietly(), torch.no_grad():
            return _fit_transform(empty_transformer(config, twin.trust_remote_code, attention="eager"), twin)
    except Exception:  # there are weights, or worse, between the decoder and the logits
        return None


def _fit_transform(model: PreTrainedModel, twin: TinyModel) -> LogitTransform | None:
    """Make a throwaway model's head emit chosen values, and see what logits its forward turns them into."""
    head, ids = model.get_output_embeddings(), torch.tensor(twin.sequences[-1].ids).long()[None]
    tiny, huge = 2.0**-20, 2.0**40
    emitted = torch.randn(1, ids.shape[1], head.weight.shape[0], generator=torch.Generator().manual_seed(0)) * 40
    emitted[0, 0, :2] = torch.tensor([tiny, huge])
    decoder_of(model).forward = lambda *args, **kwargs: twin.decoder_output
    head.forward = lambda hidden: emitted.clone()
    head.weight = torch.nn.Parameter(torch.empty(0))  # some models read its device
    logits = model(input_ids=ids, use_cache=False).logits
    scale, largest = logits[0, 0, 0].item() / tiny, logits[0, 0, 1].item()
    scale = 1.0 if abs(scale - 1) < 3e-7 else scale
    transform = LogitTransform(emitted.shape[-1], scale, largest if largest < scale * huge / 2 else None)
    return transform if torch.allclose(transform(emitted), logits, rtol=1e-5, atol=1e-5) else None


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
