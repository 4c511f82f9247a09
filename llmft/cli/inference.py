"""`llmft eval` and `llmft generate`: their flags are checked before torch is imported."""

import json
import math
import os
import secrets
import signal
import sys
from contextlib import nullcontext, redirect_stdout

from llmft import console
from llmft.errors import Interrupted, RecipeError, StorageError


def show_evaluation(
    source: str,
    overrides: list[str],
    *,
    best: bool,
    as_json: bool,
    output: str | None,
    max_new_tokens: int,
    precision: str | None,
) -> None:
    if output:
        _require_replaceable(output)
    from llmft import storage
    from llmft.inference.predictions_file import json_line
    from llmft.inference.scoring import compare_with_base

    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        report = compare_with_base(source, overrides, best, precision, max_new_tokens if output else None)
    console.say(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())
    if output:
        storage.write_bytes(storage.normalize(output), b"".join(map(json_line, report.examples())))
        if not as_json:
            console.say(f"Each example's result is in {output}, the worst first")


def _require_replaceable(path: str) -> None:
    """Only an earlier such file is, since a slip of the hand could name the data."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            start = file.read(200)
    except FileNotFoundError:
        if "://" in path or os.path.isdir(os.path.dirname(os.path.expanduser(path)) or "."):
            return
        raise StorageError(f"--output: the folder of {path} does not exist. Make it first.") from None
    except OSError as error:
        raise StorageError(f"--output: cannot use {path}: {error.strerror}.") from None
    if start and not (start.startswith(b'{"set": ') and b', "row": ' in start):
        raise StorageError(f"--output: {path} was not written by `llmft eval`. Remove it, or choose another name.")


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

    model, randomness = ModelSource.at(source, best=best), Randomness(temperature, top_p or 1.0, seed)
    if input_path is None or output_path is None:
        answer_or_chat(model, next(iter(arguments), None), max_new_tokens, randomness, precision)
        return
    try:
        answer_file(model, input_path, output_path, arguments, max_new_tokens, randomness, precision)
    except KeyboardInterrupt:
        raise Interrupted(f"run the same command again to continue {output_path}.", signal.SIGINT) from None
