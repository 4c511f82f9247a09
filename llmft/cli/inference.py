"""`llmft eval` and `llmft generate`: their flags are checked before torch is imported."""

import json
import math
import secrets
import signal
import sys
from contextlib import nullcontext, redirect_stdout

from llmft import console
from llmft.errors import Interrupted, RecipeError, StorageError
from llmft.user_code import trust_names_in

_EVAL_SETTINGS = {"the command": "eval"}


def show_evaluation(
    source: str,
    overrides: list[str],
    *,
    best: bool,
    as_json: bool,
    output: str | None,
    max_new_tokens: int,
    precision: str | None,
    trust_remote_code: bool,
) -> None:
    from llmft.logs import json_line
    from llmft.records import Record

    if output:
        _require_replaceable(output)
    from llmft.inference.model_source import ModelSource
    from llmft.inference.scoring import compare_with_base

    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        model = ModelSource.at(source, overrides, best, trust_remote_code)
        report = compare_with_base(model, source, overrides, precision, max_new_tokens if output else None, output)
    console.say(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())
    if output:
        _require_replaceable(output)  # once more, since much time may have passed
        record, name = Record.beside(output)
        record.write(name, b"".join(map(json_line, report.examples())), _EVAL_SETTINGS)
        if not as_json:
            console.say(f"Each example's result is in {output}, the worst first")


def _require_replaceable(path: str) -> None:
    """Only an earlier such file is, since a slip of the hand could name the data."""
    from llmft import storage
    from llmft.records import ForeignFile, Record

    record, name = Record.beside(path)
    if not storage.is_remote(path) and not storage.is_folder(record.folder or "."):
        raise StorageError(f"--output: the folder of {path} does not exist. Make it first.")
    if (entry := storage.stat(record.path_of(name))) is None:
        return
    try:
        record.require_replaceable(name)
        if entry.size and record.details(name).settings != _EVAL_SETTINGS:
            raise ForeignFile(f"{path} was not written by `llmft eval`.")
    except ForeignFile as error:
        raise StorageError(f"--output: {error} Remove it, or choose another name.") from None


def show_answers(
    source: str,
    arguments: list[str],
    *,
    best: bool,
    input_path: str | None,
    output_path: str | None,
    max_new_tokens: int,
    temperature: float | None,
    top_p: float | None,
    seed: int | None,
    precision: str | None,
    trust_remote_code: bool,
) -> None:
    """`arguments` are the prompt or, for a file, how to read it."""
    if (input_path is None) != (output_path is None):
        raise RecipeError("--input and --output go together: the file of prompts, and the file for their answers.")
    if input_path is None and len(arguments) > 1:
        raise RecipeError("there is more than one PROMPT. Put quotes around it.")
    if temperature is not None and not 0 <= temperature < math.inf:
        raise RecipeError(f"--temperature must be 0, for greedy answers, or more; not {temperature:g}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise RecipeError(f"--top-p must be above 0 and at most 1, not {top_p:g}.")
    if temperature is None:
        temperature = 0.0 if top_p is None else 1.0
    for flag, value in (("--top-p", top_p), ("--seed", seed)):
        if value is not None and not temperature:
            console.notice(f"{flag} has no effect on greedy answers; sample with --temperature 1")
    if seed is None:  # a file must come out the same when it is continued
        seed = 0 if input_path else secrets.randbits(32)
    from llmft.inference.chat import answer_or_chat
    from llmft.inference.model_source import ModelSource
    from llmft.inference.predictions import answer_file
    from llmft.inference.randomness import Randomness

    model = ModelSource.at(source, best=best, is_trusted=trust_remote_code)
    randomness = Randomness(temperature, top_p or 1.0, seed)
    if input_path is None or output_path is None:
        answer_or_chat(model, next(iter(arguments), None), max_new_tokens, randomness, precision)
        return
    trust_names_in(arguments)
    try:
        answer_file(model, input_path, output_path, arguments, max_new_tokens, randomness, precision)
    except KeyboardInterrupt:
        raise Interrupted(f"run the same command again to continue {output_path}.", signal.SIGINT) from None
