"""`llmft generate`. `answer_or_chat` answers one prompt or holds a conversation, and `answer_file` answers a file."""

import hashlib
import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from llmft.config import yaml_parsing
from llmft.config.data import Dataset, written_sections
from llmft.config.loader import dataset_from_keys
from llmft.config.recipe import USUAL_SEQ_LEN
from llmft.data.chat.messages import Conversation, Message
from llmft.data.chat.templates import Template
from llmft.data.encode.whole_texts import WholeTexts
from llmft.data.images.files import FROM_THE_DATA_FILE
from llmft.data.images.marks import sources_in, with_images
from llmft.data.readers.file_search import find_files, require_no_input
from llmft.data.readers.rows import BadRow
from llmft.data.readers.sources import Source
from llmft.data.readers.stored_rows import StoredRows
from llmft.data.rows.prompt_file import KEY, PromptFile, PromptRow
from llmft.data.tally import Tally
from llmft.distributed.agreement import on_first_rank
from llmft.distributed.device import compute_dtype
from llmft.distributed.topology import Topology
from llmft.engine.sampling import Decoding, Request
from llmft.errors import DataError, RecipeError
from llmft.export.usage import format_keys, prompt_keys
from llmft.inference.loaded_model import LoadedModel, ModelLoader
from llmft.inference.model_source import ModelSource
from llmft.inference.options import GenerateOptions
from llmft.inference.predictions_file import COLUMN, SCORE, PredictionsFile
from llmft.io import console
from llmft.io.progress import showing_progress
from llmft.io.user_code import TRUST_FLAG
from llmft.model.loading.initial_values import seed_of
from llmft.types.examples import ImageSource

# So many rows go to the sampler together, which keeps its slots full. An interruption loses their answers.
_ROWS_AT_ONCE = {"cpu": 64, "cuda": 1024}
_CLASSES_SHOWN = 3


def answer_or_chat(options: GenerateOptions, topology: Topology) -> None:
    """Only the first rank reads from the terminal and prints. Collective."""
    source = _source_of(options)
    if source.labels:
        _judge_texts(options, source, topology)
        return
    sources = _image_sources(options.images, source)
    source.gets_images = bool(sources)
    model = ModelLoader(source, options.layout, topology).load_trained()
    decoding = model.decoding(options.max_new_tokens, options.temperature, options.top_p)
    answer_numbers = itertools.count()

    def answer(messages: list[Message]) -> Message:
        try:
            conversation = Conversation(with_images(messages, sources, "") if sources else messages, options.tools)
            ids, images = source.prompt_format.encode_with_images(source.tokenizer, source.processor, conversation)
        except BadRow as error:
            raise DataError(f"The prompt cannot be formatted: {error}") from None
        if not decoding.room_after(len(ids)):
            raise DataError(
                f"the prompt has {len(ids):,} tokens, which leaves none of the model's {model.positions:,} positions "
                "for an answer. Shorten it."
            )
        printer = _Printer(source.tokenizer)
        seeds = [seed_of(options.seed, next(answer_numbers))]
        request = Request(ids, decoding, seeds, on_token=printer.add if topology.is_first else None, images=images)
        (generation,) = model.answer([request])
        if topology.is_first:
            printer.end()
        if generation.finish_reason == "length":
            has_positions = len(generation.ids) == options.max_new_tokens
            remedy = "--max-new-tokens allows more" if has_positions else "the model has no more positions"
            console.notice(f"the answer was cut at {len(generation.ids)} tokens; {remedy}")
        parsed = source.prompt_format.parse(source.tokenizer, ids, generation.answer_ids, options.tools or None)
        if options.tools and parsed.tool_calls:
            return parsed.as_message()
        return {"role": "assistant", "content": source.tokenizer.decode(generation.answer_ids)}

    if options.prompt is not None:
        answer([{"role": "user", "content": options.prompt}])
        return

    remembers = source.prompt_format.kind == "chat"
    instructions = "Type a message. An empty line starts a new conversation." if remembers else "Type a prompt."
    console.say(f"{instructions} Ctrl-D ends.")
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    history: list[Message] = []
    while (text := topology.channel.from_first(_read_line)) is not None:
        if not remembers or not text.strip():
            history = []
        if text.strip():
            is_result = bool(history) and "tool_calls" in history[-1]
            history = [*history, {"role": "tool" if is_result else "user", "content": text}]
            history.append(answer(history))
            if "tool_calls" in history[-1]:
                console.say("Type the tool's result.")
    console.say("")


def _source_of(options: GenerateOptions) -> ModelSource:
    source = ModelSource.of(options)
    if (options.system is not None or options.tools) and source.prompt_format.kind != "chat":
        raise RecipeError("--system and --tools need a chat template, and this model was trained without one.")
    if options.tools and not Template(source.tokenizer).lists_tools:
        raise RecipeError("--tools: this model's chat template has no place for tools.")
    if options.system is not None:
        source.prompt_format = replace(source.prompt_format, system=options.system)
    return source


def _judge_texts(options: GenerateOptions, source: ModelSource, topology: Topology) -> None:
    """Prints the likeliest classes of the prompt, or of each line that is typed."""
    if options.images:
        raise RecipeError("--image: a classifier or a reward model takes only text.")
    if len(source.labels) == 1:
        raise RecipeError("a reward model scores a prompt with its answer. Give rows of both, by --input and --output.")
    model = ModelLoader(source, options.layout, topology).load_trained()
    whole_texts = WholeTexts(source.tokenizer, source.prompt_format.day)
    texts: Iterable[str] = [options.prompt or ""]
    if options.prompt is None:
        console.say("Type a text. Ctrl-D ends.")
        texts = filter(str.strip, iter(lambda: topology.channel.from_first(_read_line), None))
    for text in texts:
        try:
            ids = whole_texts.ids(source.prompt_format.to_judge([{"role": "user", "content": text}]))
        except BadRow as error:
            raise DataError(f"The text cannot be formatted: {error}") from None
        _require_room(model, PromptRow("PROMPT", {}, ids))
        probabilities = Counter(model.judge([ids])[0]["probabilities"])
        rows = [[f"{share:.1%}", label] for label, share in probabilities.most_common(_CLASSES_SHOWN)]
        console.say(console.table(rows, "rl"))


def _require_room(model: LoadedModel, row: PromptRow) -> None:
    """A classifier's text may fill all of the model's positions, but a prompt must leave one for the answer."""
    if not model.positions:
        return
    length = _length_of(row)
    if model.spec.base.labels and length > model.positions:
        problem = f"but the model has {model.positions:,} positions"
    elif not model.spec.base.labels and length >= model.positions:
        problem = f"which leaves none of the model's {model.positions:,} positions for an answer"
    else:
        return
    raise DataError(f"{row.place}: the prompt has {length:,} tokens, {problem}. Shorten it.")


def _length_of(row: PromptRow) -> int:
    return max(len(row.ids or ()), len(row.rejected_ids or ()))


def _image_sources(paths: list[str], source: ModelSource) -> list[ImageSource]:
    """Checks the images before the model loads. In a chat, they go with each conversation's first message."""
    if paths and not source.processor.exists:
        raise RecipeError("--image: this model has no processor for images.")
    try:
        return [source.processor.open(found).source for found in sources_in(paths, "")]
    except BadRow as fault:
        raise DataError(f"--image: {str(fault).removesuffix(FROM_THE_DATA_FILE)}") from None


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


def answer_file(options: GenerateOptions, topology: Topology) -> None:
    """Every rank reads the input, and the first writes the output. Collective."""
    input_path = options.input
    output_path = options.output
    assert input_path and output_path
    source = _source_of(options)
    dataset = _dataset_keys(source, input_path, options.overrides)
    settings = _settings(source, dataset, options, topology)
    column = SCORE if len(source.labels) == 1 else COLUMN
    require_no_input(output_path, [input_path])
    with ExitStack() as cleanup:
        outputs: list[PredictionsFile] = []  # only the first rank has one

        def claim() -> None:
            outputs.append(cleanup.enter_context(PredictionsFile.claimed(output_path, settings, column)))

        on_first_rank(topology.channel, claim)
        downloads = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        if options.is_from_python:
            files: Source = StoredRows("prompts", Path(input_path))
        else:
            files = find_files((input_path,), "--input", downloads, "test", bool(dataset.sample_by))
        prompts = PromptFile(files, dataset, source.tokenizer, source.processor, source.prompt_format, options.tools)
        total, longest, source.gets_images = _check(prompts, input_path, column)
        done = on_first_rank(topology.channel, lambda: outputs[0].count_done(prompts.rows(Tally())))
        if done == total:
            console.warn(f"{output_path} has all {total:,} predictions already. To make them again, remove it")
            return
        model = ModelLoader(source, options.layout, topology).load_trained()
        decoding = model.decoding(options.max_new_tokens, options.temperature, options.top_p)
        _require_room(model, longest)
        if done:
            console.notice(f"continuing after the {done:,} predictions that {output_path} has")
        rows = islice(enumerate(prompts.rows(Tally())), done, None)
        cut_count = 0
        with showing_progress("answering", total, done) as advance:
            while part := dict(islice(rows, _ROWS_AT_ONCE[topology.device.type])):
                if source.labels:
                    predicted = _judged(model, part)
                else:
                    predicted, newly_cut = _answered(model, source, part, decoding, options.seed)
                    cut_count += newly_cut
                for output in outputs:
                    output.append([(row, predicted.get(number, {column: None})) for number, row in part.items()])
                advance(len(part))
    if cut_count:
        console.notice(
            f"{cut_count:,} answers were cut off, by --max-new-tokens {options.max_new_tokens} or the model's positions"
        )
    console.say(f"Wrote {total:,} predictions to {output_path}")


def _answered(
    model: LoadedModel, source: ModelSource, rows: dict[int, PromptRow], decoding: Decoding, seed: int
) -> tuple[dict[int, dict[str, Any]], int]:
    """Returns the output columns of each row that has a prompt, by its number, and how many answers were cut off."""
    requests = {
        number: Request(row.ids, decoding, [seed_of(seed, number)], images=row.images)
        for number, row in rows.items()
        if row.ids
    }
    answers = model.answer(list(requests.values()))
    predicted = {
        number: _described(source, request.prompt, answer.answer_ids)
        for (number, request), answer in zip(requests.items(), answers, strict=True)
    }
    return predicted, sum(answer.finish_reason == "length" for answer in answers)


def _described(source: ModelSource, prompt_ids: list[int], answer_ids: list[int]) -> dict[str, Any]:
    """The prediction is the whole answer. Its reasoning and its calls are also given apart, if it has any."""
    parsed = source.prompt_format.parse(source.tokenizer, prompt_ids, answer_ids)
    parts = {"reasoning": parsed.reasoning, "tool_calls": parsed.tool_calls}
    return {COLUMN: source.tokenizer.decode(answer_ids)} | {name: part for name, part in parts.items() if part}


def _judged(model: LoadedModel, rows: dict[int, PromptRow]) -> dict[int, dict[str, Any]]:
    """Returns a classifier's or a reward model's output columns. A pair's `score` is its chosen side's lead."""
    verdicts = iter(model.judge([ids for row in rows.values() for ids in (row.ids, row.rejected_ids) if ids]))
    judged = {}
    for number, row in rows.items():
        if row.rejected_ids:
            chosen = next(verdicts)[SCORE]
            rejected = next(verdicts)[SCORE]
            judged[number] = {SCORE: chosen - rejected, "chosen_score": chosen, "rejected_score": rejected}
        elif row.ids:
            judged[number] = next(verdicts)
    return judged


def _settings(source: ModelSource, dataset: Dataset, options: GenerateOptions, topology: Topology) -> dict[str, Any]:
    """Returns all that the answers depend on. The prompt format is hashed, since a system message may be private."""
    reading = dataset.model_dump(mode="json", exclude={"path"}, exclude_defaults=True)
    form = json.dumps([reading, source.prompt_format.to_json(), *options.tools], sort_keys=True)
    return {
        "the command": "generate",
        "model": source.description,
        "precision": str(compute_dtype(options.precision, topology.device)),
        **options.model_dump(include={"max_new_tokens", "temperature", "top_p", "seed"}),
        "prompts of the form": hashlib.sha256(form.encode()).hexdigest()[:8],
    }


def _check(prompts: PromptFile, name: str, column: str) -> tuple[int, PromptRow, bool]:
    """Reads the whole file first. Returns the number of rows, the longest, and whether any has images."""
    tally = Tally()
    total = 0
    longest = None
    has_images = False
    for row in prompts.rows(tally):
        total += 1
        has_images |= bool(row.images)
        if longest is None or _length_of(row) > _length_of(longest):
            longest = row
        if column in row.columns:
            tally.note(f"the output replaces the column '{column}'", row.place)
    for notice in tally.notices():
        console.notice(notice)
    if longest is None:
        raise DataError(f"--input: {name} has no rows.")
    return total, longest, has_images


def _dataset_keys(source: ModelSource, path: str, overrides: Sequence[str]) -> Dataset:
    """Returns the settings for reading the input file, which is read as the training data was."""
    strays = (override for override in overrides if not (override.startswith(f"{KEY}.") and "=" in override))
    if stray := next(strays, None):
        raise RecipeError(
            f"'{stray:.80}' cannot go with --input, which holds the prompts. What may follow SOURCE is how to read "
            f"that file, as in {KEY}.columns.prompt=question."
        )
    keys = format_keys(source.recipe_keys) | yaml_parsing.literal(prompt_keys(source.prompt_format, source.recipe_keys))
    length_keys = {}
    if source.labels and keys.get("overlong") in ("truncate", "split"):  # long texts are cut as in training
        limit = keys.get("max_seq_len") or source.recipe_keys.get("max_seq_len") or USUAL_SEQ_LEN
        length_keys = {"overlong": "truncate", "max_seq_len": limit}
    keys = length_keys | {
        name: value
        for name, value in keys.items()
        if name in ("columns", "sample_by", "chat", "system", "chat_template_kwargs", "ignore_images")
    }
    keys |= {"path": yaml_parsing.literal(path)}
    function = written_sections(source.recipe_keys)[0].get("preprocessing_fn")
    if isinstance(function, dict) or (function and source.is_recipe_trusted):
        keys["preprocessing_fn"] = function
    elif function and not any(override.startswith(f"{KEY}.preprocessing_fn=") for override in overrides):
        console.notice(  # a checkpoint may come from anyone, so its code is not trusted
            f"training's preprocessing_fn is not imported on a checkpoint's word. If these rows need it, add "
            f"{TRUST_FLAG} or {KEY}.preprocessing_fn={function}"
        )
    return dataset_from_keys(source.recipe_keys | {KEY: keys}, overrides)
