"""`llmft generate`, for one prompt or a conversation."""

import itertools
import sys
from contextlib import suppress
from typing import Any

from transformers import TextStreamer

from llmft import console
from llmft.data.prompting import encode_prompt
from llmft.errors import DataError
from llmft.inference.loaded_model import LoadedModel
from llmft.inference.model_source import ModelSource, inference_dtype
from llmft.inference.randomness import Randomness


def answer_or_chat(
    source: ModelSource, prompt: str | None, most_tokens: int, randomness: Randomness, precision: str | None
) -> None:
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
    if prompt is not None and not prompt.strip():
        raise DataError("the prompt is empty. Give it after SOURCE, or on standard input.")
    model = LoadedModel(source.load_trained(inference_dtype(precision)), source.stops, source.trust_remote_code)
    numbers = itertools.count()

    def answer(messages: list[dict[str, Any]]) -> str:
        ids = encode_prompt(source.tokenizer, source.prompt_format, messages)
        (found,) = model.answer(
            [ids], most_tokens, randomness, [next(numbers)], _Printer(source.tokenizer, source.stops)
        )
        if len(found) >= most_tokens:
            console.notice(f"the answer was cut at {most_tokens} tokens; --max-new-tokens allows more")
        return source.tokenizer.decode(found)

    if prompt is not None:
        answer([{"role": "user", "content": prompt}])
        return

    remembers = source.prompt_format["kind"] == "chat"
    start = "Type a message. An empty line starts a new conversation." if remembers else "Type a prompt."
    console.say(f"{start} Ctrl-D ends.")
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    history: list[dict[str, Any]] = []
    with suppress(EOFError):
        while True:
            text = input("> ")
            history = [*(history if remembers else []), {"role": "user", "content": text}] if text.strip() else []
            if history:
                history.append({"role": "assistant", "content": answer(history)})
    print()


class _Printer(TextStreamer):
    def __init__(self, tokenizer: Any, stops: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self._stops = stops

    def put(self, tokens: Any) -> None:
        if self.next_tokens_are_prompt or tokens.item() not in self._stops:
            super().put(tokens)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(console.printable(text), end="\n" if stream_end else "", flush=True)
