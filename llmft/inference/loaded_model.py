"""Loads a trained model or its base into the engine that training uses, on one rank or split over several."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llmft.config.parallel import Layout, TensorParallel
from llmft.data.encode.whole_texts import to_be_judged
from llmft.distributed import device as devices
from llmft.distributed.topology import Degrees, Topology
from llmft.engine import Engine
from llmft.engine.runner import Runner
from llmft.engine.sampling import Decoding, Generation, Request, Sampler
from llmft.errors import LayoutError
from llmft.inference.model_source import ModelSource
from llmft.inference.options import Options
from llmft.io import console
from llmft.layout.blueprint import Blueprint, Machine
from llmft.layout.data_fit import packing_rules, positions_of
from llmft.layout.engine_loader import find_cache_use, load_engine, load_teacher, make_sampler
from llmft.layout.model_spec import ModelSpec
from llmft.model.forward.heads import ScoreHead
from llmft.model.loading.meta_model import empty_base
from llmft.types.examples import Example

_WEIGHTS_SHARE = 0.7  # the share of a GPU that weights may fill; the rest is for the cache and the activations

Describe = Callable[[Degrees], tuple[Blueprint, ModelSpec | None]]
"""Returns the model to load in a layout with these degrees, and its teacher if it needs one."""


@dataclass
class LoadedModel:
    spec: ModelSpec
    engine: Engine
    layout: Layout
    stop_token_ids: tuple[int, ...]
    teacher: Runner | None = None

    @property
    def positions(self) -> int | None:
        return positions_of(self.spec.base.config.get_text_config())

    @cached_property
    def sampler(self) -> Sampler:
        """The first use of this property is collective."""
        use = find_cache_use(self.spec, self.layout, self.engine.topology)
        if isinstance(use, str):
            console.notice(f"this model's cache cannot be used ({use}), so each new token runs the whole text again")
        return make_sampler(self.engine, self.spec, None if isinstance(use, str) else use)

    def decoding(self, max_new_tokens: int, temperature: float = 0.0, top_p: float = 1.0) -> Decoding:
        """The sampling settings that came with the base model are not used."""
        return Decoding(self.stop_token_ids, max_new_tokens, self.positions, temperature, top_p)

    def answer(self, requests: Sequence[Request]) -> list[Generation]:
        """Returns one answer for each request, which must ask for one sample. Collective."""
        return [generation for (generation,) in self.sampler.sample(requests)]

    def judge(self, texts: Sequence[list[int]]) -> list[dict[str, Any]]:
        """Returns each text's `score`, or a classifier's `prediction` with all `probabilities`. Collective."""
        if not texts:
            return []
        labels = self.spec.base.labels
        examples = [Example((to_be_judged(ids),)) for ids in texts]
        logits = self.engine.score(examples, ScoreHead()).outputs["logits"].cpu()
        if len(labels) == 1:
            return [{"score": score} for score in logits[:, 0].tolist()]
        return [
            {"prediction": labels[int(row.argmax())], "probabilities": dict(zip(labels, row.tolist(), strict=True))}
            for row in logits.softmax(1)
        ]


class ModelLoader:
    """On several ranks this prefers tensor parallelism, since FSDP gathers the whole model for each new token."""

    def __init__(self, source: ModelSource, layout: Layout, topology: Topology) -> None:
        devices.advise_fp16(layout.precision, topology.device, "--precision fp16")
        self._source = source
        self._choices = [(layout, topology)]
        if topology.world_size > 1:
            split = TensorParallel(tensor_parallel_degree=topology.world_size)
            tensor_layout = layout.model_copy(update={"fsdp_config": None, "tp_config": split})
            self._choices.insert(0, (tensor_layout, Topology.join(tensor_layout)))

    def load(self, describe: Describe) -> LoadedModel:
        """Loads the model in the first layout that works for it. Collective."""
        *preferred, last_resort = self._choices
        for layout, topology in preferred:
            with suppress(LayoutError):  # every rank raises it, before any weights load
                return self._load(describe, layout, topology)
        return self._load(describe, *last_resort)

    def load_trained(self) -> LoadedModel:
        return self.load(lambda degrees: (self._source.trained_model(degrees), None))

    def _load(self, describe: Describe, layout: Layout, topology: Topology) -> LoadedModel:
        machine = Machine.of(layout, topology)
        with _without_notices():
            blueprint, teacher_spec = describe(topology.degrees)
            spec = blueprint.spec
            rules = packing_rules(spec.base.config, spec.shortcuts, True, topology.degrees, longest=sys.maxsize)
            engine = load_engine(blueprint, machine, rules, topology)[1]
            teacher = load_teacher(teacher_spec, machine, rules, topology) if teacher_spec else None
        return LoadedModel(spec, engine, layout, self._source.stop_token_ids, teacher)


@contextmanager
def _without_notices() -> Iterator[None]:
    """Drops the notices of building a model, which are about training's speed and memory. Warnings are passed on."""
    remarks: list[tuple[str, str]] = []
    try:
        with console.remarks_to(lambda label, text: remarks.append((label, text))):
            yield
    finally:
        for label, text in remarks:
            if label != "notice":
                console.remark(label, text)


def ranks_needed(options: Options) -> int:
    """Returns 1, unless there are several GPUs and the weights do not clearly fit on one. Then it uses them all."""
    if (gpus := devices.visible_gpus()) < 2:
        return 1
    with _without_notices():
        source = ModelSource.of(options)
    device = devices.claim_device(0)
    bytes_per_weight = 0.6 if source.quantization else devices.compute_dtype(options.precision, device).itemsize
    weight_count = sum(parameter.numel() for parameter in empty_base(source.underlying_base).parameters())
    memory = devices.dedicated_memory(device)
    return gpus if memory and bytes_per_weight * weight_count > _WEIGHTS_SHARE * memory else 1
