"""The `generate_callback` callback: greedy answers during training."""

from typing import Any

from llmft.config.durations import Duration
from llmft.config.monitoring import GenerateCallback
from llmft.data.prompting import encode_prompt
from llmft.data.tokenizer import HfTokenizer
from llmft.engine.decoding import Limits
from llmft.training.task import Hook, Metrics, Task

_DEFAULT_PROMPTS = 2


class Samples(Hook):
    def __init__(
        self,
        settings: GenerateCallback,
        interval: Duration,
        most_tokens: int,
        tokenizer: HfTokenizer,
        prompt_format: dict[str, Any],
        task: Task,
    ) -> None:
        identity, self._interval, self._tokenizer = task.checkpoints.identity, interval, tokenizer
        self._limits = Limits([*identity.stop_token_ids, tokenizer.eos_token_id], settings.max_new_tokens, most_tokens)
        if settings.prompts:
            conversations = [[{"role": "user", "content": prompt}] for prompt in settings.prompts]
            self._prompts = [encode_prompt(tokenizer, prompt_format, turns) for turns in conversations]
        else:
            held = next(iter(task.eval_sources.values()))
            sequences = [example.sequences[0] for example in held.take(range(min(_DEFAULT_PROMPTS, len(held))))]
            self._prompts = [sequence.ids[: sequence.is_target.argmax()].tolist() for sequence in sequences]

    def after_step(self, task: Task, metrics: Metrics) -> None:
        if task.stop_signal or not task.is_due(self._interval):
            return
        answers, decode = task.engine.generate(self._prompts, self._limits), self._tokenizer.decode
        prompts = [decode(prompt, skip_special_tokens=True) for prompt in self._prompts]
        samples = list(zip(prompts, map(decode, answers), strict=True))
        for hook in task.hooks:
            hook.after_samples(task, samples)
