"""A model that transformers has loaded whole, on one device or spread over several: it scores, and it answers."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import LogitsProcessorList

from llmft.builder.compatibility import packing_rules, positions_of
from llmft.builder.parallelizing import unsplit_engine
from llmft.builder.sampling import find_cache_use
from llmft.builder.trials import prove_shortcuts
from llmft.device import visible_gpus
from llmft.engine import Engine
from llmft.engine.decoding import Limits
from llmft.inference.randomness import GREEDY, Randomness
from llmft.model.forward.mixers import isolate_mixers
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.kernels import Kernels
from llmft.model.loading.architectures import for_the_language_model, has_two_classes
from llmft.model.probing.tiny_model import TinyModel, quietly
from llmft.topology import Degrees

PROMPTS_AT_ONCE = 32
_TOKENS_AT_ONCE = 32768  # in a batch's cache, if every answer runs to its limit


class LoadedModel:
    def __init__(self, model: Any, stop_token_ids: list[int], trust_remote_code: bool) -> None:
        self._model, self._stops, self._trust_remote_code = model, stop_token_ids, trust_remote_code
        self._transformer = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._own_attention = self._transformer.config._attn_implementation
        self.positions = positions_of(model.config.get_text_config())

    @cached_property
    def _tiny(self) -> TinyModel | None:
        config = self._model.config
        return TinyModel.of(config, self._trust_remote_code, as_wrapper=has_two_classes(config))

    @cached_property
    def _shortcuts(self) -> Shortcuts:
        return prove_shortcuts(self._model.config, self._tiny)[0]

    @cached_property
    def _pads(self) -> bool:
        """Whether padding leaves a prompt's answer as it is. Under LongRoPE, a longer neighbour would change it."""
        ropes = str(getattr(self._model.config.get_text_config(), "rope_parameters", None))
        use = None if "longrope" in ropes else find_cache_use(self._tiny, self._shortcuts)
        return use is not None and use.pads

    def scoring_engine(self, is_portable: bool, longest: int) -> Engine:
        """For sequences of up to `longest` tokens. Spread over several GPUs, the model runs its own padded forward."""
        model, transformer = self._model, self._transformer
        shortcuts = self._shortcuts if visible_gpus() <= 1 else Shortcuts()
        kernels = Kernels() if is_portable else Kernels.for_device(model.device, fuses=False)
        rules = packing_rules(model.config, shortcuts, shares_prefixes=True, degrees=Degrees(), longest=longest)
        engine = unsplit_engine(Scorer(model, transformer, shortcuts, kernels), rules, model.device)
        if shortcuts.packs:
            self._use_attention(shortcuts.attention)
            isolate_mixers(transformer, shortcuts.mixers, kernels)
        return engine

    def room_after(self, prompt: list[int], most_new_tokens: int) -> int:
        """An answer ends at the model's last position, unless the prompt is beyond that already."""
        room = Limits(self._stops, most_new_tokens, self.positions).room_after(len(prompt))
        return room if room > 0 else most_new_tokens

    def answer(
        self,
        prompts: Sequence[list[int]],
        most_new_tokens: int,
        randomness: Randomness = GREEDY,
        numbers: Sequence[int] | None = None,
        streamer: Any = None,
    ) -> list[list[int]]:
        """Each without its stop token. It depends on its own prompt and number, and not on the other prompts."""
        rooms = [self.room_after(prompt, most_new_tokens) for prompt in prompts]
        answers: list[list[int]] = [[] for _ in prompts]
        for batch in self._batches(prompts, rooms):
            chooser = randomness.chooser([numbers[at] if numbers else at for at in batch])
            found = self._generate([prompts[at] for at in batch], rooms[batch[0]], chooser, streamer)
            for at, answer in zip(batch, found, strict=True):
                answers[at] = answer
        return answers

    def _batches(self, prompts: Sequence[list[int]], rooms: list[int]) -> Iterator[list[int]]:
        """Indices of prompts of like length, the longest first."""
        batch: list[int] = []
        for at in sorted(range(len(prompts)), key=lambda at: -len(prompts[at])):
            if batch:
                width, room = len(prompts[batch[0]]), rooms[batch[0]]
                is_full = len(batch) == PROMPTS_AT_ONCE or (len(batch) + 1) * (width + room) > _TOKENS_AT_ONCE
                if is_full or rooms[at] != room or (len(prompts[at]) != width and not self._pads):
                    yield batch
                    batch = []
            batch.append(at)
        if batch:
            yield batch

    def _generate(self, prompts: list[list[int]], room: int, chooser: Any, streamer: Any) -> list[list[int]]:
        """The sampling settings that came with the base model are overruled."""
        stops, width, device = self._stops, len(prompts[0]), self._transformer.device
        ids = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        for_scoring = self._transformer.config._attn_implementation
        self._use_attention(self._own_attention)  # which knows transformers' caches
        try:
            with quietly():
                output = self._transformer.generate(
                    input_ids=ids,
                    attention_mask=mask,
                    max_new_tokens=room,
                    max_length=None,
                    do_sample=False,
                    num_beams=1,
                    repetition_penalty=1.0,
                    logits_processor=LogitsProcessorList([chooser] if chooser else []),
                    eos_token_id=stops,
                    pad_token_id=stops[0],
                    use_cache=True,
                    streamer=streamer,
                )
        finally:
            self._use_attention(for_scoring)
        answers = output[:, width:].tolist()
        return [answer[: next((i for i, token in enumerate(answer) if token in stops), None)] for answer in answers]

    def _use_attention(self, name: str | None) -> None:
        if name != self._transformer.config._attn_implementation:
            self._transformer.set_attn_implementation(for_the_language_model(self._transformer.config, name))
