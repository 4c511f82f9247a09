"""`llmft generate`, for one prompt or a conversation."""

import itertools
from contextlib import suppress

import torch
from transformers import TextStreamer

from llmft import console
from llmft.data.chat.messages import Message
from llmft.data.readers.rows import BadRow
from llmft.engine.sampler import Request
from llmft.errors import DataError
from llmft.inference.loaded_model import ModelLoader
from llmft.inference.model_source import ModelSource
from llmft.inference.options import GenerateOptions
from llmft.model.loading.initial_values import seed_of
from llmft.topology import Topology


def answer_or_chat(options: GenerateOptions, topology: Topology) -> None:
    """The first rank reads and prints. Collective."""
    source = ModelSource.of(options)
    model = ModelLoader(source, options.layout, topology).load_trained()
    decoding = model.decoding(options.max_new_tokens, options.temperature, options.top_p)
    numbers = itertools.count()

    def answer(messages: list[Message]) -> str:
        try:
            ids = source.prompt_format.encode(source.tokenizer, messages)
        except BadRow as error:
            raise DataError(f"The prompt cannot be formatted: {error}") from None
        if not decoding.room_after(len(ids)):
            raise DataError(
                f"the prompt has {len(ids):,} tokens, which leaves none of the model's {model.positions:,} positions "
                "for an answer. Shorten it."
            )
        printer = _Printer(source.tokenizer)
        seeds = [seed_of(options.seed, next(numbers))]
        (generation,) = model.answer(
            [Request(ids, decoding, seeds, on_token=printer.add if topology.is_first else None)]
        )
        if topology.is_first:
            printer.end()
        if generation.finish_reason == "length":
            has_positions = len(generation.ids) == options.max_new_tokens
            remedy = "--max-new-tokens allows more" if has_positions else "the model has no more positions"
            console.notice(f"the answer was cut at {len(generation.ids)} tokens; {remedy}")
        return str(source.tokenizer.decode(generation.answer_ids))

    if options.prompt is not None:
        answer([{"role": "user", "content": options.prompt}])
        return

    remembers = source.prompt_format.kind == "chat"
    start = "Type a message. An empty line starts a new conversation." if remembers else "Type a prompt."
    console.say(f"{start} Ctrl-D ends.")
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    history: list[Message] = []
    while (text := topology.channel.from_first(_read_line)) is not None:
        history = [*(history if remembers else []), {"role": "user", "content": text}] if text.strip() else []
        if history:
            history.append({"role": "assistant", "content": answer(history)})
    console.say("")


def _read_line() -> str | None:
    try:
        return input("> ")
    except EOFError:
        return None


class _Printer(TextStreamer):
    def add(self, token: int) -> None:
        self.put(torch.tensor([token]))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(console.printable(text), end="\n" if stream_end else "", flush=True)
