"""`llmft eval` and `llmft generate`: checks their flags before torch is imported, and then runs them."""

import json
import math
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from llmft.errors import DataError, Interrupted, RecipeError
from llmft.inference.options import EvalOptions, GenerateOptions, Options
from llmft.io import console, storage
from llmft.launch.commands import function_named, is_under_torchrun, run_job


def show_evaluation(options: EvalOptions, nproc: int | None) -> dict[str, Any]:
    if options.output:
        from llmft.inference.predictions_file import require_replaceable

        require_replaceable(options.output)
    return _run("llmft.inference.comparison:evaluate", options, nproc)


def show_answers(
    common: Options,
    arguments: list[str],
    *,
    input_path: str | None,
    images: list[str],
    system: str | None,
    tools: str | Sequence[Any] | None,
    temperature: float | None,
    top_p: float | None,
    seed: int | None,
    nproc: int | None,
    is_from_python: bool = False,
) -> None:
    """Runs `llmft generate`. `arguments` holds the prompt or, with an input file, the overrides for reading it."""
    if (input_path is None) != (common.output is None):
        raise RecipeError("--input and --output go together: the file of prompts, and the file for their answers.")
    if input_path is None and len(arguments) > 1:
        raise RecipeError("there is more than one PROMPT. Put quotes around it.")
    if input_path and images:
        raise RecipeError("--image goes with a PROMPT. With --input, give each row its own in a column named images.")
    if temperature is not None and not 0 <= temperature < math.inf:
        raise RecipeError(f"--temperature must be 0, for greedy answers, or more; not {temperature:g}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise RecipeError(f"--top-p must be above 0 and at most 1, not {top_p:g}.")
    if temperature is None:
        temperature = 0.0 if top_p is None else 1.0
    for flag, value in (("--top-p", top_p), ("--seed", seed)):
        if value is not None and not temperature:
            console.notice(f"{flag} has no effect on greedy answers; sample with --temperature 1")
    if seed is None:  # A file's answers must come out the same when an interrupted command is continued.
        seed = 0 if input_path else secrets.randbits(32)
    options = GenerateOptions(**dict(common), input=input_path, temperature=temperature, top_p=top_p or 1.0, seed=seed)
    options.system = system
    options.tools = _read_tools(tools) if tools else []
    options.is_from_python = is_from_python
    if input_path is None:
        options.images = images
        options.prompt = _prompt(arguments)
        _run("llmft.inference.generate:answer_or_chat", options, nproc)
        return
    options.overrides = arguments
    try:
        _run("llmft.inference.generate:answer_file", options, nproc)
    except (KeyboardInterrupt, Interrupted):
        raise Interrupted(f"run the same command again to continue {options.output}.", signal.SIGINT) from None


def answers_to(prompts: Sequence[str | list[dict[str, Any]]], common: Options, **flags: Any) -> list[Any]:
    """Answers prompts in memory by way of a file, so that they are read, batched and seeded as a file's rows are."""
    if isinstance(prompts, str):
        raise RecipeError("prompts is one text. Give a list, as in [prompt].")
    if is_under_torchrun():
        raise RecipeError("llmft.generate starts its own ranks. Call it outside torchrun, with nproc.")
    if not prompts:
        return []
    from llmft.data.readers.stored_rows import write_lines

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        questions = Path(folder, "prompts.jsonl")
        answers = Path(folder, "answers.jsonl")
        rows = ({"prompt" if isinstance(prompt, str) else "messages": prompt} for prompt in prompts)
        write_lines(rows, questions, "prompts")
        options = common.model_copy(update={"output": str(answers)})
        as_they_are = ["dataset.preprocessing_fn=null"]  # training's function expects the columns of its own data
        show_answers(options, as_they_are, input_path=str(questions), images=[], is_from_python=True, **flags)
        return [row.get("prediction", row.get("score")) for row in map(json.loads, answers.read_bytes().splitlines())]


def _read_tools(tools: str | Sequence[Any]) -> list[dict[str, Any]]:
    """Takes the path of `--tools`, or the list that Python gives."""
    from llmft.data.chat.tools import read_tools
    from llmft.data.readers.rows import BadRow

    try:
        if isinstance(tools, str):
            return read_tools(json.loads(storage.read_bytes(storage.normalize(tools))), "the file")
        return read_tools(list(tools), "the list")
    except (BadRow, ValueError) as error:
        raise DataError(f"--tools: {tools}: {error}" if isinstance(tools, str) else f"tools: {error}") from None


def _prompt(arguments: list[str]) -> str | None:
    """Returns the prompt from the command line or standard input, or None for an interactive chat."""
    if not arguments and sys.stdin.isatty():
        return None
    prompt = arguments[0] if arguments else sys.stdin.read().removesuffix("\n")
    if not prompt.strip():
        raise DataError("the prompt is empty. Give it after SOURCE, or on standard input.")
    return prompt


def _run(function: str, options: Options, nproc: int | None) -> Any:
    from llmft.distributed.topology import Topology
    from llmft.inference.loaded_model import ranks_needed
    from llmft.launch.rank import advice_on_memory

    options.vouch_for_its_code()
    if "WORLD_SIZE" not in os.environ:
        nproc = ranks_needed(options) if nproc is None else nproc
        # Bypass `run_job`, since a chat on a terminal has no use for its handling of signals and output.
        if nproc == 1:
            topology = Topology.join(options.layout)
            with advice_on_memory(options, topology):
                return function_named(function)(options, topology)
    return run_job(function, options, nproc)
