"""`llmft generate`."""

import sys
from contextlib import suppress
from typing import Any

from transformers import TextStreamer

from llmft import console
from llmft.data.prompting import encode_prompt
from llmft.errors import DataError
from llmft.inference.generation import greedy
from llmft.inference.model_source import ModelSource, inference_dtype
from llmft.model.probing.tiny_model import quietly


def answer_or_chat(source: str, prompt: str | None, most_tokens: int, precision: str | None) -> None:
    subject = ModelSource.at(source)
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read().removesuffix("\n")
    if prompt is not None and not prompt.strip():
        raise DataError("the prompt is empty. Give it after SOURCE, or on standard input.")
    model = subject.load_trained(inference_dtype(precision))
    if prompt is not None:
        _answer(subject, model, [{"role": "user", "content": prompt}], most_tokens)
        return

    remembers = subject.prompt_format["kind"] == "chat"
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
                history.append({"role": "assistant", "content": _answer(subject, model, history, most_tokens)})
    print()


def _answer(subject: ModelSource, model: Any, messages: list[dict[str, Any]], most_tokens: int) -> str:
    ids = encode_prompt(subject.tokenizer, subject.prompt_format, messages)
    with quietly():
        (answer,) = greedy(model, [ids], subject.stops, most_tokens, _Printer(subject.tokenizer, subject.stops))
    if len(answer) >= most_tokens:
        console.notice(f"the answer was cut at {most_tokens} tokens; --max-new-tokens allows more")
    return subject.tokenizer.decode(answer)


class _Printer(TextStreamer):
    def __init__(self, tokenizer: Any, stops: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True)
        self._stops = stops

    def put(self, tokens: Any) -> None:
        if self.next_tokens_are_prompt or tokens.item() not in self._stops:
            super().put(tokens)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(console.printable(text), end="\n" * stream_end, flush=True)
