"""`llmft generate --input FILE --output FILE`: answers a whole file."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from llmft import console
from llmft.config import yaml_parsing
from llmft.config.data import Dataset, written_sections
from llmft.config.loading import dataset_from_keys
from llmft.data.prompt_file import KEY, PromptFile, PromptRow
from llmft.data.readers.finding import find_files, require_no_input
from llmft.data.tally import Tally
from llmft.errors import DataError, RecipeError
from llmft.export.usage import format_keys, prompt_keys
from llmft.inference.loaded_model import PROMPTS_AT_ONCE, LoadedModel
from llmft.inference.model_source import ModelSource, inference_dtype
from llmft.inference.predictions_file import COLUMN, PredictionsFile
from llmft.inference.progress import showing_progress
from llmft.inference.randomness import Randomness
from llmft.user_code import TRUST_FLAG

_ROWS_AT_ONCE = 2 * PROMPTS_AT_ONCE  # they are sorted into batches by length, and an interruption loses their work


def answer_file(
    source: ModelSource,
    input_path: str,
    output_path: str,
    overrides: Sequence[str],
    most_tokens: int,
    randomness: Randomness,
    precision: str | None,
) -> None:
    dataset, dtype = _dataset_keys(source, input_path, overrides), inference_dtype(precision)
    settings = {
        "the command": "generate",
        "model": source.description,
        "max_new_tokens": most_tokens,
        "precision": str(dtype),
    }
    # As a digest, since a system message may be private.
    reading = json.dumps(
        [dataset.model_dump(mode="json", exclude={"path"}, exclude_defaults=True), source.prompt_format], sort_keys=True
    )
    settings |= asdict(randomness) | {"prompts of the form": hashlib.sha256(reading.encode()).hexdigest()[:8]}
    require_no_input(output_path, [input_path])
    with PredictionsFile.claimed(output_path, settings) as output, tempfile.TemporaryDirectory() as downloads:
        files = find_files((input_path,), "--input", Path(downloads), "test", bool(dataset.sample_by))
        prompts = PromptFile(files, dataset, source.tokenizer, source.prompt_format["kind"])
        total, longest = _check(prompts, input_path)
        done = output.count_done(prompts.rows(Tally()))
        if done == total:
            console.warn(f"{output_path} has all {total:,} predictions already. To make them again, remove it")
            return
        model = LoadedModel(source.load_trained(dtype), source.stops, source.trust_remote_code)
        if model.positions and len(longest.ids or ()) >= model.positions:
            raise DataError(
                f"{longest.place}: the prompt has {len(longest.ids or ()):,} tokens, which leaves none of the model's "
                f"{model.positions:,} positions for an answer. Shorten it."
            )
        if done:
            console.notice(f"continuing after the {done:,} predictions that {output_path} has")
        rows, cut = islice(enumerate(prompts.rows(Tally())), done, None), 0
        with showing_progress("answering", total, done) as advance:
            while part := list(islice(rows, _ROWS_AT_ONCE)):
                asked = {number: row.ids for number, row in part if row.ids}
                answers = model.answer(list(asked.values()), most_tokens, randomness, list(asked))
                texts = dict(zip(asked, map(source.tokenizer.decode, answers), strict=True))
                output.append([(row, texts.get(number)) for number, row in part])
                rooms = (model.room_after(ids, most_tokens) for ids in asked.values())
                cut += sum(len(answer) == room for answer, room in zip(answers, rooms, strict=True))
                advance(len(part))
    if cut:
        console.notice(f"{cut:,} answers were cut off, by --max-new-tokens {most_tokens} or the model's positions")
    console.say(f"Wrote {total:,} predictions to {output_path}")


def _check(prompts: PromptFile, name: str) -> tuple[int, PromptRow]:
    """Reads the whole file before the model loads. Returns the number of rows, and the longest."""
    tally, total, longest = Tally(), 0, None
    for row in prompts.rows(tally):
        total += 1
        if longest is None or len(row.ids or ()) > len(longest.ids or ()):
            longest = row
        if COLUMN in row.columns:
            tally.note(f"the output replaces the column '{COLUMN}'", row.place)
    for notice in tally.notices():
        console.notice(notice)
    if longest is None:
        raise DataError(f"--input: {name} has no rows.")
    return total, longest


def _dataset_keys(source: ModelSource, path: str, overrides: Sequence[str]) -> Dataset:
    """The file is read as the training data was."""
    if stray := next((own for own in overrides if not (own.startswith(f"{KEY}.") and "=" in own)), None):
        raise RecipeError(
            f"'{stray:.80}' cannot go with --input, which holds the prompts. What may follow SOURCE is how to read "
            f"that file, as in {KEY}.columns.prompt=question."
        )
    keys = format_keys(source.recipe_keys) | yaml_parsing.literal(prompt_keys(source.prompt_format, source.recipe_keys))
    keys = {
        name: value
        for name, value in keys.items()
        if name in ("columns", "sample_by", "chat", "system", "chat_template_kwargs")
    }
    keys |= {"path": yaml_parsing.literal(path)}
    function = written_sections(source.recipe_keys)[0].get("preprocessing_fn")
    if isinstance(function, dict) or (function and source.is_the_users_word):
        keys["preprocessing_fn"] = function
    elif function and not any(own.startswith(f"{KEY}.preprocessing_fn=") for own in overrides):
        console.notice(  # a checkpoint may come from anyone
            f"training's preprocessing_fn is not imported on a checkpoint's word. If these rows need it, add "
            f"{TRUST_FLAG} or {KEY}.preprocessing_fn={function}"
        )
    return dataset_from_keys(source.recipe_keys | {KEY: keys}, overrides)
