"""The `llmft` command. Each subcommand imports what it needs only after its arguments and recipe are checked."""

import os
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from llmft import console
from llmft.config.loading import load_recipe
from llmft.config.paths import check_paths
from llmft.errors import LlmftError
from llmft.launch.commands import run_training

app = typer.Typer(
    help="Fine-tune Hugging Face causal language models from a YAML recipe.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RecipePath = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML recipe.")]
Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A recipe, a run's save_folder or one checkpoint.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe.")]
Ranks = Annotated[int | None, typer.Option("--nproc", metavar="N", help="Default: every GPU, or one CPU process.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, to standard output.")]


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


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
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a PEFT adapter, not merged weights.")] = False,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: the base model's; float32 for an adapter.")] = None,
    push: Annotated[str | None, typer.Option(metavar="USER/REPO", help="Also upload to the Hugging Face Hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the new repository public.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export in OUT.")] = False,
) -> None:
    """Turn a checkpoint into a folder that transformers or PEFT loads."""
    from llmft.export.exporting import export_hf

    export_hf(source, out, adapter=adapter, dtype=dtype and dtype.value, push=push, public=public, overwrite=overwrite)


def main() -> None:
    try:
        app(prog_name="llmft")
    except LlmftError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            console.report(error)
        else:  # every rank has this error; torchrun would end the one that prints it as soon as another exits
            time.sleep(2)
        sys.exit(error.exit_status)
