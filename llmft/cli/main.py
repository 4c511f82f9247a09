"""The `llmft` command. Each subcommand imports what it needs only after its arguments and recipe are checked."""

import io
import os
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from llmft.cli.inference import show_answers, show_evaluation
from llmft.config.loader import check_paths, load_recipe
from llmft.errors import LlmftError
from llmft.inference.options import EvalOptions, Options
from llmft.io import console
from llmft.launch import output, startup
from llmft.launch.commands import run_training, run_verification
from llmft.version import VERSION

app = typer.Typer(
    help="Fine-tune Hugging Face causal language models from a YAML recipe.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# Arguments and options that several commands share.
RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A recipe, a run's save_folder or one checkpoint.")]
ModelSource = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A recipe, run folder, checkpoint or exported folder.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the recipe, such as max_duration=3ep.")
]
Ranks = Annotated[int | None, typer.Option("--nproc", metavar="N", help="Default: every GPU, or one CPU process.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, to standard output.")]
Best = Annotated[bool, typer.Option("--best", help="Take the run's best checkpoint, by `best_by`, not its newest.")]
TrustRemoteCode = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Run the Python code that the model or its run names."),
]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", metavar="N", min=1, help="The longest answer.")]


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


InferenceRanks = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Split the model over N ranks. Default: all GPUs if it does not fit on one."),
]
InferencePrecision = Annotated[
    Precision | None, typer.Option("--precision", help="Default: bf16 on GPUs that have it, else fp32.")
]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        console.say(f"llmft {VERSION}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def train(recipe: RecipePath, overrides: Overrides = None, nproc: Ranks = None) -> None:
    """Fine-tune a model. Under torchrun, this joins that job."""
    run_training(load_recipe(recipe, overrides or ()), nproc)


@app.command()
def data(recipe: RecipePath, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show what the model will be trained on. Needs no weights."""
    loaded = load_recipe(recipe, overrides or ())
    check_paths(loaded)
    from llmft.cli.data import show_data

    show_data(loaded, as_json)


@app.command("export-hf")
def export_hf(
    source: Source,
    out: Annotated[Path | None, typer.Argument(metavar="[OUT]", help="The folder to write.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a PEFT adapter, not merged weights.")] = False,
    best: Best = False,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: the base model's; float32 for an adapter.")] = None,
    push: Annotated[str | None, typer.Option(metavar="USER/REPO", help="Also upload to the Hugging Face Hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the new repository public.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export in OUT.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a folder that transformers or PEFT loads. With --push, SOURCE may be an export."""
    from llmft.export.exporter import export_hf

    with output.detached():
        export_hf(
            source,
            out,
            adapter=adapter,
            best=best,
            dtype=dtype and dtype.value,
            push=push,
            public=public,
            overwrite=overwrite,
            trust_remote_code=trust_remote_code,
        )


@app.command("export-gguf")
def export_gguf(
    source: ModelSource,
    out: Annotated[str, typer.Argument(metavar="OUT.gguf", help="The file to write, with a Modelfile beside it.")],
    file_type: Annotated[
        str, typer.Option("--type", help="f16, bf16, q8_0, q4_k_m, or another of llama.cpp's.")
    ] = "q8_0",
    llama_cpp: Annotated[
        str | None, typer.Option(metavar="DIR", envvar="LLAMA_CPP", help="A clone of llama.cpp.")
    ] = None,
    best: Best = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the files of an earlier export.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a GGUF file for llama.cpp and Ollama. It is checked against the checkpoint."""
    from llmft.inference.gguf import export_gguf

    export_gguf(
        EvalOptions(source=source, best=best, trust_remote_code=trust_remote_code), out, file_type, llama_cpp, overwrite
    )


@app.command()
def plan(
    recipe: RecipePath,
    overrides: Overrides = None,
    world_size: Annotated[int, typer.Option(metavar="N", min=1, help="The GPUs to plan for.")] = 1,
    memory: Annotated[float | None, typer.Option(metavar="GIB", min=0.001, help="Each GPU's memory.")] = None,
    host_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="A node's memory, for offloading. Default: 128 for each GPU.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a run fits. It estimates memory, traffic and steps from the model's config alone."""
    loaded = load_recipe(recipe, overrides or ())
    from llmft.cli.plan import show_plan

    show_plan(loaded, world_size, memory, host_memory, as_json)


@app.command()
def verify(
    recipe: RecipePath,
    overrides: Overrides = None,
    nproc: Annotated[
        int | None, typer.Option(metavar="N", help="Default: the fewest that exercise the layout.")
    ] = None,
) -> None:
    """Check the recipe's layout. It must match a plain transformers + PEFT loop, on a tiny copy of the model."""
    if not run_verification(load_recipe(recipe, overrides or ()), nproc):
        raise typer.Exit(1)


@app.command()
def doctor(
    nproc: Annotated[int | None, typer.Option(metavar="N", min=1, help="Default: every GPU, or two CPU ranks.")] = None,
) -> None:
    """Check that this machine is fit to train. It covers versions, devices, kernels, ranks and bf16, offline."""
    from llmft.cli.doctor import examine_machine

    if not examine_machine(nproc):
        raise typer.Exit(1)


@app.command("eval")
def evaluate(
    source: ModelSource,
    overrides: Overrides = None,
    best: Best = False,
    as_json: AsJson = False,
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each example's loss and answer, the worst first.")
    ] = None,
    scores_only: Annotated[
        bool, typer.Option("--scores-only", help="Generate nothing, and leave out the base. It suits a large file.")
    ] = False,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Also ask this OpenAI-compatible server.")] = None,
    server_model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: its only model.")] = None,
    max_new_tokens: MaxNewTokens = 512,
    precision: InferencePrecision = None,
    nproc: InferenceRanks = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Compare the trained model with its base on the eval set."""
    options = EvalOptions(
        source=source,
        overrides=overrides or [],
        best=best,
        as_json=as_json,
        scores_only=scores_only,
        server=server,
        server_model=server_model,
        output=output,
        max_new_tokens=max_new_tokens,
        precision=precision,
        trust_remote_code=trust_remote_code,
    )
    show_evaluation(options, nproc)


@app.command()
def generate(
    source: ModelSource,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="Default: standard input. With --input: dataset.KEY=VALUE ..."),
    ] = None,
    best: Best = False,
    input_path: Annotated[
        str | None, typer.Option("--input", metavar="FILE", help="Answer each row of a data file.")
    ] = None,
    output_path: Annotated[
        str | None, typer.Option("--output", metavar="FILE", help="JSON Lines for those answers. It is continued.")
    ] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Show the model an image. It may be given several times.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message, in place of training's.")
    ] = None,
    tools: Annotated[str | None, typer.Option(metavar="FILE", help="A JSON list of tools that it may call.")] = None,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Annotated[float | None, typer.Option(metavar="T", help="Sample. Default: greedy answers.")] = None,
    top_p: Annotated[float | None, typer.Option(metavar="P", help="Sample among the likeliest tokens only.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, help="Default: random, or 0 with --input.")] = None,
    precision: InferencePrecision = None,
    nproc: InferenceRanks = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Answer a prompt or a file of them, formatted as in training. With neither, chat on the terminal."""
    common = Options(
        source=source,
        best=best,
        output=output_path,
        max_new_tokens=max_new_tokens,
        precision=precision,
        trust_remote_code=trust_remote_code,
    )
    show_answers(
        common,
        arguments or [],
        input_path=input_path,
        images=image or [],
        system=system,
        tools=tools,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        nproc=nproc,
    )


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Recipes, or the folders of runs or of sweeps.")],
    output_path: Annotated[str, typer.Option("--output", metavar="FILE", help="The page to write.")] = "report.html",
    no_rows: Annotated[
        bool, typer.Option("--no-rows", help="Leave out the data's rows and the model's answers.")
    ] = False,
) -> None:
    """Write an HTML page about some runs. It has their curves, results and examples, and opens without a network."""
    from llmft.report.page import write_report

    write_report(runs, output_path, with_rows=not no_rows)


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The recipe to copy.")] = None,
    out: Annotated[Path | None, typer.Argument(metavar="[OUT]", help="Default: this folder.")] = None,
) -> None:
    """List the example recipes, or copy one out. There are also a notebook and a Slurm script."""
    from llmft.cli.recipes import copy_recipe, list_recipes

    if name is None:
        list_recipes()
    else:
        copy_recipe(name, out)


@app.command("import")
def import_config(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A config of axolotl, LLaMA-Factory or TRL.")],
    out: Annotated[Path | None, typer.Argument(metavar="[OUT]", help="Default: NAME-llmft.yaml.")] = None,
    gpus: Annotated[int, typer.Option(min=1, metavar="N", help="The GPUs that it ran on, which multiply a step.")] = 1,
) -> None:
    """Write the recipe that trains what another tool's config does."""
    from llmft.cli.importing import import_config

    import_config(config, out, gpus)


def main() -> None:
    startup.begin()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Generated text that the locale cannot encode must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="llmft")
    except LlmftError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            console.report(error)
        else:
            # Every rank has this error, but only the first prints it. Give it time to, because torchrun ends all
            # ranks as soon as one exits.
            time.sleep(2)
        sys.exit(error.exit_status)
    finally:
        output.abandon_if_broken()
