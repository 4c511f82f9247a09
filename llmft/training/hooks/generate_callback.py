"""The recipe's `generate_callback`, which shows the model's greedy answers to a few prompts during training."""

from typing import NamedTuple

import numpy as np

from llmft.config.durations import Duration
from llmft.config.monitoring import GenerateCallback
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.prompt_format import PromptFormat
from llmft.data.readers.rows import BadRow
from llmft.engine.sampling import Decoding, Request
from llmft.errors import RecipeError
from llmft.training.task import Answer, Hook, Task
from llmft.types.examples import Example, Image

_DEFAULT_PROMPTS = 2  # taken from the first eval set, if the recipe lists no prompts


class _Prompt(NamedTuple):
    ids: list[int]
    images: tuple[Image, ...] = ()
    expected: str | None = None
    """The answer in the data, if the prompt comes from the data."""


class SampleAnswers(Hook):
    def __init__(
        self,
        settings: GenerateCallback,
        interval: Duration,
        most_tokens: int,
        tokenizer: HfTokenizer,
        prompt_format: PromptFormat,
        task: Task,
    ) -> None:
        self._interval = interval
        self._tokenizer = tokenizer
        self._decoding = Decoding(prompt_format.stops(tokenizer), settings.max_new_tokens, most_tokens)
        if settings.prompts:
            conversations = [[{"role": "user", "content": prompt}] for prompt in settings.prompts]
            try:
                self._prompts = [_Prompt(prompt_format.encode(tokenizer, turns)) for turns in conversations]
            except BadRow as error:
                raise RecipeError(f"callbacks.generate_callback.prompts: {error}") from None
        else:
            eval_source = next(iter(task.eval_sources.values()))
            examples = eval_source.take(range(min(_DEFAULT_PROMPTS, len(eval_source))))
            self._prompts = list(map(self._first_prompt, examples))

    def _first_prompt(self, example: Example) -> _Prompt:
        sequence = example.sequences[0]
        prompt = sequence.up_to(int(sequence.is_target.argmax()))
        return _Prompt(prompt.ids.tolist(), prompt.images, self._first_answer(example))

    def _first_answer(self, example: Example) -> str | None:
        """Returns the data's answer to the example's first prompt, or None if it has none or is labelled false."""
        if "columns" in example.values:  # the row is only a prompt
            response = example.values["columns"].get("response")
            return None if response is None else str(response)
        if not example.values.get("label", True):
            return None
        sequence = example.sequences[0]
        start = int(sequence.is_target.argmax())
        length = int(np.append(sequence.is_target[start:], False).argmin())
        ids = sequence.ids[start : start + min(length, self._decoding.max_new_tokens)].tolist()
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def between_steps(self, task: Task) -> None:
        if task.stop_signal or not task.is_due(self._interval):
            return
        requests = [
            Request(prompt.ids, self._decoding, adapter=task.engine.adapter, images=prompt.images)
            for prompt in self._prompts
        ]
        decode = self._tokenizer.decode
        samples = [
            Answer(decode(prompt.ids, skip_special_tokens=True), decode(generation.answer_ids), prompt.expected)
            for prompt, (generation,) in zip(self._prompts, task.sampler.sample(requests), strict=True)
        ]
        task.tell_hooks(lambda hook: hook.after_samples(task, samples))
