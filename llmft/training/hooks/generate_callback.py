"""The recipe's `generate_callback`, which shows the model's greedy answers to a few prompts during training."""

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
                self._prompts = [prompt_format.encode(tokenizer, turns) for turns in conversations]
            except BadRow as error:
                raise RecipeError(f"callbacks.generate_callback.prompts: {error}") from None
            self._expected: list[str | None] = [None] * len(conversations)
            self._images: list[tuple[Image, ...]] = [()] * len(conversations)
        else:
            eval_source = next(iter(task.eval_sources.values()))
            examples = eval_source.take(range(min(_DEFAULT_PROMPTS, len(eval_source))))
            sequences = [example.sequences[0] for example in examples]
            prompts = [sequence.up_to(int(sequence.is_target.argmax())) for sequence in sequences]
            self._prompts = [prompt.ids.tolist() for prompt in prompts]
            self._images = [prompt.images for prompt in prompts]
            self._expected = list(map(self._first_answer, examples))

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
            Request(prompt, self._decoding, adapter=task.engine.adapter, images=images)
            for prompt, images in zip(self._prompts, self._images, strict=True)
        ]
        answers = [generation.answer_ids for (generation,) in task.sampler.sample(requests)]
        decode = self._tokenizer.decode
        prompts = [decode(prompt, skip_special_tokens=True) for prompt in self._prompts]
        samples = list(map(Answer, prompts, map(decode, answers), self._expected))
        task.tell_hooks(lambda hook: hook.after_samples(task, samples))
